import torch
from torch import Tensor

from .._clouds import Lengths
from ._clouds import counted, differences

_TAUS = [4.0**power for power in range(7, -2, -1)] + [0.0]


def _scale(points: Tensor, counts: Tensor) -> Tensor:
    """``[B, 1, 1, 1]``: the power of two by which each sample of ``[B, N + M, D]`` is scaled."""

    def mean(values: Tensor) -> Tensor:
        return values.where(counts, 0).sum(1, keepdim=True) / counts.sum(1, keepdim=True)

    radius = mean((points - mean(points)).square()).sum(2, keepdim=True).sqrt()[..., None]
    outside = ((radius > 0) & (radius < 0.1)) | (radius > 8)
    return torch.exp2(-1 - radius.log2().floor()).where(outside, 1)


def _match(x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths) -> tuple[Tensor, Tensor]:
    """The differences ``[B, N, M, D]``, which are zero for padding, and the plan."""
    apart, pairs = differences(x, y, x_lengths, y_lengths)
    ours, theirs = counted(x, x_lengths)[:, :, None], counted(y, y_lengths)[:, None]
    points = torch.cat([x.detach().to(apart.dtype), y.detach().to(apart.dtype)], 1)
    squares = (apart.detach() * _scale(points, torch.cat([ours, theirs.mT], 1))).square().sum(3)

    n, m = (t.sum((1, 2), keepdim=True).clamp_min(1).to(apart.dtype) for t in (ours, theirs))
    left, room = ours * (n.maximum(m) / n), theirs * (n.maximum(m) / m)
    plan = torch.zeros_like(squares)
    for tau in _TAUS:
        e = torch.exp(-tau * squares)
        u = left / (1e-9 + (e * room).sum(2, keepdim=True))
        offered = room * (u * e).sum(1, keepdim=True)
        moved = u * e * (room * (room / (offered + 1e-9)).clamp_max(1))
        plan += moved
        left, room = (left - moved.sum(2, keepdim=True)).clamp_min(0), (room - offered).clamp_min(0)
    finite = squares.isfinite().flatten(1).all(1)[:, None, None]
    return apart, plan.where(finite, torch.nan).where(pairs, 0)


def approx_emd(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = False,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """The definition of :func:`matchops.approx_emd`."""
    apart, plan = _match(x, y, x_lengths, y_lengths)
    total = (plan * (apart.square().sum(3) if squared else apart.norm(dim=3))).sum((1, 2))
    return total.where(counted(x, x_lengths).any(1) == counted(y, y_lengths).any(1), torch.inf)


def approx_match(
    x: Tensor, y: Tensor, *, x_lengths: Lengths = None, y_lengths: Lengths = None
) -> Tensor:
    """The definition of :func:`matchops.approx_match`."""
    return _match(x, y, x_lengths, y_lengths)[1]
