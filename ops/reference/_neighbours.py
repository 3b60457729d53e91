"""The searches of one cloud in another, from a table of all pairs."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.checks import Lengths
from .._runtime.tracing import exporting_to_onnx
from ._clouds import cleaned, counted, distance, safe_scale, with_rows

_MAX_PAIRS = 2**24  # that a search compares at a time


def search(
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    k: int,
    choose: Callable[[Tensor, Tensor], Tensor],
    manhattan: bool = False,
) -> Tensor:
    """``[B, N, k]`` indices, or -1 where there is no such point.

    ``choose(squares, scale)`` picks them from the table of some queries against ``y`` and ``k``
    more points, in which all that do not count are infinitely far. The table is that of the clouds
    times ``scale`` ``[B, 1, 1]``.
    """
    ours, theirs = counted(x, x_lengths), counted(y, y_lengths)
    x, y, bad = cleaned(x.detach(), y.detach(), x_lengths, y_lengths)
    scale = safe_scale(torch.cat([x, y], 1))
    x, y = x * scale, with_rows(y * scale, k)
    penalty = (1 - with_rows(theirs[..., None].to(y.dtype), k)).transpose(1, 2)
    penalty = penalty.masked_fill(penalty > 0, torch.inf)

    def among_all(points: Tensor) -> Tensor:
        squares = penalty
        for along_x, along_y in zip(points.unbind(2), y.unbind(2), strict=True):
            apart = along_x[:, :, None] - along_y[:, None]
            squares = squares + (apart.abs() if manhattan else apart * apart)
        return choose(squares, scale)

    pairs = x.shape[0] * x.shape[1] * y.shape[1]
    parts = x.chunk(pairs // _MAX_PAIRS + 1, 1) if type(pairs) is int else [x]
    index = torch.cat([among_all(part) for part in parts], 1)
    found = (ours & ~bad[:, None])[..., None] & (index < theirs.sum(1)[:, None, None])
    return index.where(found, -1)


def neighbour_distances(
    index: Tensor,
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    squared: bool,
    manhattan: bool = False,
    unmatched: float = torch.inf,
) -> Tensor:
    """``[B, N, k]``: from each point of ``x`` to the points of ``y`` that ``index`` names. It is 0
    for padding, NaN in a bad sample, and otherwise ``unmatched`` where the index is -1."""
    ours = counted(x, x_lengths)
    x, y, bad = cleaned(x, y, x_lengths, y_lengths)
    places = index.clamp_min(0).flatten(1)[..., None].expand(-1, -1, y.shape[2])
    apart = x[:, :, None] - with_rows(y, 1).gather(1, places).reshape(*index.shape, y.shape[2])
    if manhattan or squared:
        each = apart.abs().sum(3) if manhattan else distance(apart, True)
    else:  # whose square could underflow or overflow
        unit = apart.detach().abs().amax(3)
        unit = unit.masked_fill(unit == 0, 1)
        each = distance(apart / unit[..., None], False) * unit
    return each.masked_fill((index < 0) & ~bad[:, None, None], unmatched).where(ours[..., None], 0)


def nearest_k(
    x: Tensor,
    y: Tensor,
    x_lengths: Lengths,
    y_lengths: Lengths,
    k: int,
    squared: bool,
    manhattan: bool = False,
) -> tuple[Tensor, Tensor]:
    def least(squares: Tensor, _: Tensor) -> Tensor:
        if exporting_to_onnx():  # whose TopK, unlike torch's, gives ties to the lowest index
            return squares.topk(k, 2, largest=False).indices
        return squares.sort(dim=2, stable=True).indices[..., :k].clone()

    index = search(x, y, x_lengths, y_lengths, k, least, manhattan)
    return neighbour_distances(index, x, y, x_lengths, y_lengths, squared, manhattan), index


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> tuple[Tensor, Tensor]:
    """The definition of :func:`matchops.knn`."""
    return nearest_k(x, y, x_lengths, y_lengths, k, squared)


def ball_query(
    x: Tensor,
    y: Tensor,
    radius: float,
    k: int,
    *,
    min_radius: float = 0.0,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """The definition of :func:`matchops.ball_query`."""

    def first(squares: Tensor, scale: Tensor) -> Tensor:
        inside = (squares < (radius * scale) ** 2) | ((squares == 0) & (radius > 0 * scale))
        inside = inside & ((squares >= (min_radius * scale) ** 2) | (squares == 0))
        numbers = torch.arange(squares.shape[2], device=squares.device)
        return numbers.where(inside, squares.shape[2]).topk(k, 2, largest=False).values

    return search(x, y, x_lengths, y_lengths, k, first)
