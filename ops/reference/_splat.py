import math
from itertools import product

import torch
from torch import Tensor

from .._runtime.dtypes import promoted

_FAR = 2.0**30  # outside every image

# A source with no share in a cell may outweigh all that have one. In the flow's gradient its
# exponent exceeds the cell's largest by at most this much. The modes after "softmax" are those of
# softsplat's drop-in, which differ in their divisor.
_LARGEST_EXCESS = {"softmax": 0, "exp_plus_eps": 60, "exp_at_least_eps": 60, "exp_or_sum": 60}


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


def _divided(sums: Tensor, total: Tensor, mode: str, eps: Tensor) -> Tensor:
    if mode.endswith("plus_eps"):
        total = total + eps
    elif mode in ("mean", "exp_at_least_eps"):
        total = total.where(~(total < eps), eps)
    quotient = sums / total.where(total != 0, 1)
    return quotient if mode == "mean_or_sum" else quotient.where(total != 0, 0)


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

    # Whether anything lands on each cell, and for exponentials the largest weight that does.
    exponential, total = mode in _LARGEST_EXCESS, flow.new_zeros(batch, 1, cells + 1)
    top, mass = total - math.inf, total
    for cell, share in corners if mode != "sum" else ():
        if exponential:
            top = top.scatter_reduce(2, cell, weights.detach().where(share > 0, -math.inf), "amax")
        else:
            mass = mass.scatter_add(2, cell, (share * weights).detach().abs().where(share > 0, 0))
    reached = top > -math.inf if exponential else mass > 0

    sums = flow.new_zeros(batch, channels, cells + 1)
    for cell, share in corners:
        counts, part = cell < cells, weights
        if mode != "sum":
            counts = counts & ((share > 0) | reached.gather(2, cell))
        if exponential:
            counts = counts & (weights != -math.inf)
            excess = (weights - top.gather(2, cell)).where(counts, 0)
            part = excess.masked_fill(excess > _LARGEST_EXCESS[mode], _LARGEST_EXCESS[mode]).exp()
        part = share.where(counts, 0) * part.where(counts, 0)
        sums = sums.scatter_add(2, cell.expand_as(values), part * values.where(counts, 0))
        total = total.scatter_add(2, cell, part)
    if mode != "sum":
        # Exponential totals are relative to the cell's largest weight, so eps must be too.
        sums = _divided(sums, total, mode, eps * (-top.where(top > -math.inf, 0)).exp())
    return sums[..., :cells].reshape(value.shape).to(value.dtype)
