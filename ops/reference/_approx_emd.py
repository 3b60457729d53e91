import torch
from torch import Tensor

from .._clouds import Lengths
from ._clouds import counted, differences

_TAUS = [4.0**power for power in range(7, -2, -1)] + [0.0]


def _match(x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths) -> tuple[Tensor, Tensor]:
    """The differences ``[B, N, M, D]``, which are zero for padding, and the plan."""
    apart, pairs = differences(x, y, x_lengths, y_lengths)
    ours, theirs, dtype = (
        counted(x, x_lengths)[:, :, None],
        counted(y, y_lengths)[:, None],
        apart.dtype,
    )
    squares = apart.detach().square().sum(3)

    n, m = (counts.sum((1, 2), keepdim=True).clamp_min(1) for counts in (ours, theirs))
    left, room = (ours * (n.maximum(m) // n)).to(dtype), (theirs * (n.maximum(m) // m)).to(dtype)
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
    return (plan * (apart.square().sum(3) if squared else apart.norm(dim=3))).sum((1, 2))


def approx_match(
    x: Tensor, y: Tensor, *, x_lengths: Lengths = None, y_lengths: Lengths = None
) -> Tensor:
    """The definition of :func:`matchops.approx_match`."""
    return _match(x, y, x_lengths, y_lengths)[1]
