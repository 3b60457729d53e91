import torch
from torch import Tensor

from .._runtime.checks import Size2, pair
from .._runtime.dtypes import promoted
from ._bilinear import Coordinate, weighted_sum


def deform2d(
    value: Tensor,
    offset: Tensor,
    weight: Tensor,
    kernel_size: Size2 = 3,
    *,
    stride: Size2 = 1,
    padding: Size2 | None = None,
    dilation: Size2 = 1,
    offset_scale: float = 1.0,
    softmax: bool = False,
    remove_center: bool = False,
) -> Tensor:
    """The definition of :func:`matchops.deform2d`."""
    op = "deform2d"
    kernel, steps = pair(op, "kernel_size", kernel_size), pair(op, "dilation", dilation)
    area = kernel[0] * kernel[1]
    points = torch.arange(area - remove_center, device=offset.device)
    if remove_center:
        points = points + (points >= area // 2).long()
    taps = points // kernel[0], points % kernel[0]  # each one's column and row in the kernel

    def coordinate(axis: int) -> Coordinate:
        centre = steps[axis] * (kernel[axis] - 1) // 2
        border = centre if padding is None else pair(op, "padding", padding)[axis]
        cells = torch.arange(offset.shape[1 + axis], device=offset.device)
        anchor = cells * pair(op, "stride", stride)[axis] - border + centre
        moved = offset[..., 1 - axis].to(promoted(offset.dtype))
        grid = taps[1 - axis] * steps[axis] - centre
        return anchor.view(-1, *[1] * (3 - axis)), offset_scale * (grid + moved)

    batch, height, width, channels = value.shape
    groups = weight.shape[3]
    images = value.reshape(batch, height, width, groups, channels // max(groups, 1))
    weight = weight.softmax(-1) if softmax else weight
    return weighted_sum(images, coordinate(0), coordinate(1), weight).flatten(3).to(value.dtype)
