import torch
from torch import Tensor

from .._runtime.checks import Size2, pair
from .._runtime.dtypes import promoted
from ._bilinear import Coordinate, weighted_sum


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2 = 1,
    padding: Size2 = 0,
    dilation: Size2 = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """The definition of :func:`matchops.deform_conv2d`."""
    op = "deform_conv2d"
    batch, channels, height, width = input.shape
    outputs, group_channels, kernel_h, kernel_w = weight.shape
    _, numbers, rows, columns = offset.shape
    area = kernel_h * kernel_w
    offset_groups, groups = numbers // (2 * area), channels // group_channels if channels else 1
    taps = torch.arange(area, device=offset.device)

    def by_point(tensor: Tensor, last: int) -> Tensor:
        """``[B, Ho, Wo, K, G, last]``"""
        points = tensor.reshape(batch, offset_groups, area, last, rows, columns)
        return points.permute(0, 4, 5, 2, 1, 3)

    def coordinate(axis: int, tap: Tensor) -> Coordinate:
        cells = torch.arange(offset.shape[2 + axis], device=offset.device)
        first = cells * pair(op, "stride", stride)[axis] - pair(op, "padding", padding)[axis]
        within = tap * pair(op, "dilation", dilation)[axis]
        moved = by_point(offset, 2)[..., axis : axis + 1].to(promoted(offset.dtype))
        return first.view(-1, *[1] * (4 - axis)) + within.view(-1, 1, 1), moved

    y, x = coordinate(0, taps // kernel_w), coordinate(1, taps % kernel_w)
    images = input.permute(0, 2, 3, 1).reshape(
        batch, height, width, offset_groups, channels // offset_groups
    )
    samples = weighted_sum(images, y, x, None if mask is None else by_point(mask, 1))
    samples = samples.reshape(batch, rows * columns, area, groups, group_channels)
    samples = samples.permute(0, 3, 4, 2, 1).flatten(2, 3)
    filters = weight.reshape(groups, outputs // groups, group_channels * area).to(samples.dtype)
    out = (filters @ samples).reshape(batch, outputs, rows, columns)
    return (out if bias is None else out + bias[:, None, None]).to(input.dtype)
