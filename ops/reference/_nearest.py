import torch
from torch import Tensor

from .._runtime.checks import Lengths
from ._clouds import counted
from ._neighbours import neighbour_distances, search


def _search(x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths) -> Tensor:
    """``[B, N]``: the index of each point's nearest, or -1."""

    def least(squares: Tensor, _: Tensor) -> Tensor:
        return squares.argmin(2, keepdim=True)

    return search(x, y, x_lengths, y_lengths, 1, least)[..., 0]


def matched_distances(
    index: Tensor,
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    *,
    squared: bool,
    unmatched: float = torch.inf,
) -> Tensor:
    """``[B, N]``: from each point of ``x`` to the point of ``y`` that ``index`` names. It is 0 for
    padding, NaN in a bad sample, and otherwise ``unmatched`` where the index is -1."""
    clouds = x, y, x_lengths, y_lengths
    return neighbour_distances(index[..., None], *clouds, squared, unmatched=unmatched)[..., 0]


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
