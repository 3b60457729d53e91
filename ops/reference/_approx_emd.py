import torch
from torch import Tensor

from .._runtime.checks import Lengths
from ._clouds import cleaned, counted, distance

_TAUS = [4.0**power for power in range(7, -2, -1)] + [0.0]
LEVELS = len(_TAUS)


def _scale(points: Tensor, counts: Tensor) -> Tensor:
    """``[B, 1, 1, 1]``: the power of two by which each sample of ``[B, N + M, D]`` is scaled."""

    def mean(values: Tensor) -> Tensor:
        return values.where(counts, 0).sum(1, keepdim=True) / counts.sum(1, keepdim=True)

    radius = mean((points - mean(points)).square()).sum(2, keepdim=True).sqrt()[..., None]
    outside = ((radius > 0) & (radius < 0.1)) | (radius > 8)
    return torch.exp2(-1 - radius.log2().floor()).where(outside, 1)


def plan_of(
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    classic: bool,
    levels: int = LEVELS,
) -> Tensor:
    """``classic`` rounds the masses down to whole numbers and scales nothing, like Fan's code."""
    ours, theirs = counted(x, x_lengths)[:, :, None], counted(y, y_lengths)[:, None]
    x, y, bad = cleaned(x.detach(), y.detach(), x_lengths, y_lengths)
    scale = 1 if classic else _scale(torch.cat([x, y], 1), torch.cat([ours, theirs.mT], 1))
    squares = ((x[:, :, None] - y[:, None]) * scale).square().sum(3)

    n, m = (t.sum((1, 2), keepdim=True).clamp_min(1).to(x.dtype) for t in (ours, theirs))
    rounding = "floor" if classic else None
    left = ours * n.maximum(m).div(n, rounding_mode=rounding)
    room = theirs * n.maximum(m).div(m, rounding_mode=rounding)
    plan = torch.zeros_like(squares)
    for tau in _TAUS[:levels]:
        e = torch.exp(-tau * squares)
        u = left / (1e-9 + (e * room).sum(2, keepdim=True))
        offered = room * (u * e).sum(1, keepdim=True)
        moved = u * e * (room * (room / (offered + 1e-9)).clamp_max(1))
        plan = plan + moved
        left, room = (left - moved.sum(2, keepdim=True)).clamp_min(0), (room - offered).clamp_min(0)
    return plan.masked_fill(bad[:, None, None], torch.nan).where(ours & theirs, 0)


def cost(
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    *,
    squared: bool,
    classic: bool,
    levels: int = LEVELS,
) -> Tensor:
    plan = plan_of(x, y, x_lengths, y_lengths, classic, levels)
    alike = counted(x, x_lengths).any(1) == counted(y, y_lengths).any(1)
    x, y, _ = cleaned(x, y, x_lengths, y_lengths)
    total = (plan * distance(x[:, :, None] - y[:, None], squared)).sum((1, 2))
    return total.where(alike, torch.inf)


def approx_emd(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = False,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """The definition of :func:`matchops.approx_emd`."""
    return cost(x, y, x_lengths, y_lengths, squared=squared, classic=False)


def approx_match(
    x: Tensor, y: Tensor, *, x_lengths: Lengths = None, y_lengths: Lengths = None
) -> Tensor:
    """The definition of :func:`matchops.approx_match`."""
    return plan_of(x, y, x_lengths, y_lengths, classic=False)
