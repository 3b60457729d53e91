import math

import torch
from torch import Tensor

from .._runtime.checks import Lengths
from ._clouds import cleaned, counted, distance

_MOST_PAIRS = 2**24  # that a search compares at a time


def _search(x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths) -> Tensor:
    """``[B, N]``: the index of each point's nearest, or -1."""
    ours, theirs = counted(x, x_lengths), counted(y, y_lengths)
    x, y, bad = cleaned(x.detach(), y.detach(), x_lengths, y_lengths)
    # With one more point, which does not count, there is one to choose even from an empty cloud.
    y = _with_zero_row(y)
    penalty = (1 - _with_zero_row(theirs[..., None].to(y.dtype))).transpose(1, 2)
    penalty = penalty.masked_fill(penalty > 0, math.inf)

    def among_all(points: Tensor) -> Tensor:
        squares = penalty
        for ours, theirs in zip(points.unbind(2), y.unbind(2), strict=True):
            squares = squares + (ours[:, :, None] - theirs[:, None]) ** 2
        return squares.argmin(2)

    pairs = x.shape[0] * x.shape[1] * y.shape[1]
    parts = x.chunk(pairs // _MOST_PAIRS + 1, 1) if type(pairs) is int else [x]
    index = torch.cat([among_all(part) for part in parts], 1)
    return index.where(ours & ((theirs.sum(1) > 0) & ~bad)[:, None], -1)


def _with_zero_row(cloud: Tensor) -> Tensor:
    return torch.cat([cloud, cloud.new_zeros(cloud.shape[0], 1, cloud.shape[2])], 1)


def matched_distances(
    index: Tensor,
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    *,
    squared: bool,
    unmatched: float = math.inf,
) -> Tensor:
    """``[B, N]``: from each point of ``x`` to the point of ``y`` that ``index`` names. It is 0 for
    padding, NaN in a bad sample, and otherwise ``unmatched`` where the index is -1."""
    ours = counted(x, x_lengths)
    x, y, bad = cleaned(x, y, x_lengths, y_lengths)
    partners = _with_zero_row(y).gather(1, index.clamp_min(0)[..., None].expand(x.shape))
    each = distance(x - partners, squared)
    return each.masked_fill((index < 0) & ~bad[:, None], unmatched).where(ours, 0)


def mean_both_ways(
    index: Tensor, x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths, *, squared: bool
) -> Tensor:
    """The Chamfer distance for ``[B, N + M]`` indices: those for ``x``, then those for ``y``."""
    there, back = (
        matched_distances(part, a, b, ours, theirs, squared=squared).sum(1)
        / counted(a, ours).sum(1).clamp_min(1)
        for part, a, b, ours, theirs in (
            (index[:, : x.shape[1]], x, y, x_lengths, y_lengths),
            (index[:, x.shape[1] :], y, x, y_lengths, x_lengths),
        )
    )
    return there + back


def chamfer_and_index(
    x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths, *, squared: bool
) -> tuple[Tensor, Tensor]:
    both = _search(x, y, x_lengths, y_lengths), _search(y, x, y_lengths, x_lengths)
    index = torch.cat(both, 1)
    return mean_both_ways(index, x, y, x_lengths, y_lengths, squared=squared), index


def nearest(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> tuple[Tensor, Tensor]:
    """The definition of :func:`matchops.nearest`."""
    index = _search(x, y, x_lengths, y_lengths)
    return matched_distances(index, x, y, x_lengths, y_lengths, squared=squared), index


def chamfer(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """The definition of :func:`matchops.chamfer`."""
    return chamfer_and_index(x, y, x_lengths, y_lengths, squared=squared)[0]
