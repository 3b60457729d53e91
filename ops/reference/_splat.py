import math
from itertools import product

import torch
from torch import Tensor

from .._dtypes import promoted

_FAR = 2.0**40


def _corners(flow: Tensor, nearest: bool) -> list[tuple[Tensor, Tensor]]:
    """For each corner, every source's cell and share as ``[B, 1, cells]``.

    ``flow`` has its channels in the order of the axes. A cell outside is one past the last.
    """
    size = flow.shape[2:]
    flow = flow.where(flow.abs() < _FAR, _FAR)
    sides = []
    for axis, moved in enumerate(flow.split(1, 1)):
        whole = moved.detach().floor()
        pixel = torch.arange(size[axis], device=flow.device).view(-1, *[1] * (len(size) - 1 - axis))
        cell = pixel + whole.long()
        if nearest:
            up = (moved > whole) & torch.where(cell < 0, moved > whole + 0.5, moved >= whole + 0.5)
            sides.append([(cell + up, 1 + 0 * moved)])
        else:
            sides.append([(cell, whole + 1 - moved), (cell + 1, moved - whole)])
    corners = []
    for corner in product(*sides):
        index, share = corner[0][0].new_zeros(()), flow.new_ones(())
        there = index == 0
        for (cell, part), length in zip(corner, size, strict=True):
            index, share = index * length + cell.clamp(0, length), share * part
            there = there & (cell >= 0) & (cell < length)
        corners.append((index.where(there, math.prod(size)).flatten(2), share.flatten(2)))
    return corners


def splat(
    value: Tensor,
    flow: Tensor,
    weight: Tensor | None = None,
    *,
    mode: str = "sum",
    interpolation: str = "linear",
    eps: float = 1e-7,
    indexing: str = "xy",
) -> Tensor:
    """The definition of :func:`matchops.splat`."""
    dtype = promoted(flow.dtype)
    flow = (flow if indexing == "ij" else flow.flip(1)).to(dtype)
    corners = _corners(flow, interpolation == "nearest")
    values = value.flatten(2)
    batch, channels, cells = values.shape
    weights = flow.new_ones(batch, 1, cells) if weight is None else weight.flatten(2).to(dtype)

    # Each cell's largest weight, or for a mean its largest part, among the sources that land on it.
    top = flow.new_full((batch, 1, cells + 1), -math.inf)
    for cell, share in corners:
        size = weights if mode == "softmax" else (share * weights).abs().log()
        top = top.scatter_reduce(2, cell, size.detach().where(share > 0, -math.inf), "amax")

    sums, total = flow.new_zeros(batch, channels, cells + 1), torch.zeros_like(top)
    for cell, share in corners:
        its_top, part = top.gather(2, cell), weights
        counts = cell < cells
        if mode != "sum":
            counts = counts & ((share > 0) | (its_top > -math.inf))
        if mode == "softmax":
            counts = counts & (weights != -math.inf)
            part = (weights - its_top).where(counts & ~(weights > its_top), 0).exp()
        part = share.where(counts, 0) * part.where(counts, 0)
        sums = sums.scatter_add(2, cell.expand_as(values), part * values.where(counts, 0))
        total = total.scatter_add(2, cell, part)
    if mode != "sum":
        divisor = total.clamp_min(eps) if mode == "mean" else total
        sums = (sums / divisor.where(divisor != 0, 1)).where(divisor != 0, 0)
    return sums[..., :cells].reshape(value.shape).to(value.dtype)
