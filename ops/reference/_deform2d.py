from itertools import product

import torch
from torch import Tensor

from .._checks import Size2, pair
from .._dtypes import promoted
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
    taps = [(j, i) for i, j in product(range(kernel[1]), range(kernel[0]))]
    if remove_center:
        del taps[len(taps) // 2]

    def coordinate(axis: int) -> Coordinate:
        centre = steps[axis] * (kernel[axis] - 1) // 2
        border = centre if padding is None else pair(op, "padding", padding)[axis]
        cells = torch.arange(offset.shape[1 + axis], device=offset.device)
        anchor = cells * pair(op, "stride", stride)[axis] - border + centre
        moved = offset[..., 1 - axis].to(promoted(offset.dtype))
        grid = moved.new_tensor([tap[axis] * steps[axis] - centre for tap in taps])
        return anchor.view(-1, *[1] * (3 - axis)), offset_scale * (grid + moved)

    batch, height, width, channels = value.shape
    groups = weight.shape[3]
    images = value.reshape(batch, height, width, groups, channels // max(groups, 1))
    weight = weight.softmax(-1) if softmax else weight
    return weighted_sum(images, coordinate(0), coordinate(1), weight).flatten(3).to(value.dtype)
