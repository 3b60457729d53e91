from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from .._runtime.dtypes import promoted
from ._bilinear import pixel_reader, weighted_sum, whole_and_fraction


def sample_taps(products: Tensor, y: Tensor, x: Tensor, taps: Tensor, x_major: bool) -> Tensor:
    """``[B, H, W, taps ** 2]``: each pixel's own map of products, one of ``[B * H * W, H2, W2]``,
    sampled at its position ``[B, H, W]`` plus each pair of the integers ``taps``."""
    # Each pixel is a sample, and each tap a group of one point: [pixels, rows, columns, 1, 1].
    fast = taps[:, None, None]
    dy, dx = (fast, fast[:, None]) if x_major else (fast[:, None], fast)
    at_y, at_x = (axis.reshape(products.shape[0], 1, 1, 1, 1) for axis in (y, x))
    samples = weighted_sum(products[..., None, None], (dy, at_y), (dx, at_x))
    return samples.reshape(*x.shape, taps.shape[0] * taps.shape[0])


def _look_up(first: Tensor, second: Tensor, coords: Tensor, radius: int, x_major: bool) -> Tensor:
    """``[B, H, W, taps]``, not scaled.

    All taps of a window have the same fractions. So this multiplies a pixel with the whole cells
    under its window, and then interpolates those few products instead of the features.
    """
    whole, fraction = whole_and_fraction(coords.to(promoted(coords.dtype)))
    # The fraction of a tiny negative position rounds to 1, which would move the window by a cell.
    below_one = 1 - torch.finfo(fraction.dtype).eps / 2
    x, y = (fraction - (fraction - fraction.clamp_max(below_one)).detach()).unbind(1)
    column, row = whole[..., None, None].unbind(1)
    read = pixel_reader(second.permute(0, 2, 3, 1)[:, :, :, None])
    features = first.permute(0, 2, 3, 1)[:, :, :, None, None]
    side, steps = 2 * radius + 2, torch.arange(2 * radius + 2, device=coords.device)
    rows = [
        (features * read(row + (index - radius), column + (steps - radius))).sum(5)
        for index in range(side)
    ]
    products = torch.cat(rows, 3).flatten(0, 2)
    return sample_taps(products, y, x, steps[:-1], x_major)


def look_up_levels(
    first: Tensor,
    levels: Sequence[Tensor],
    coords: Tensor,
    radius: int,
    scale: float,
    x_major: bool = False,
) -> Tensor:
    """``x_major`` is whether dx is the slow index of the taps."""
    volumes = [
        _look_up(first, second, coords / 2**level, radius, x_major)
        for level, second in enumerate(levels)
    ]
    return (scale * torch.cat(volumes, 3)).permute(0, 3, 1, 2).to(first.dtype)


def halvings(second: Tensor, levels: int) -> list[Tensor]:
    """A map, and its means over 2 x 2 pixels again and again, without odd rows and columns."""
    found = [second]
    for _ in range(levels - 1):
        rows = second[:, :, :-1:2] + second[:, :, 1::2]
        second = (rows[..., :-1:2] + rows[..., 1::2]) / 4
        found.append(second)
    return found


def _look_up_to_borders(
    first: Tensor, levels: Sequence[Tensor], coords: Tensor, radius: int, scale: float
) -> Tensor:
    """One tap at a time, at the nearest point of its level."""
    steps, taps = range(-radius, radius + 1), []
    for index, second in enumerate(levels):
        (x, y), (height, width) = (coords / 2**index).unbind(1), second.shape[2:]
        for i, j in product(steps, steps):
            at = torch.stack([_clamped(x + j, width - 1), _clamped(y + i, height - 1)], 1)
            taps.append(look_up_levels(first, [second], at, 0, scale))
    return torch.cat(taps, 1)


def _clamped(position: Tensor, last: int) -> Tensor:
    """With the derivative from the right at both ends."""
    return position.masked_fill(position < 0, 0).masked_fill(position >= last, last)


_BY_PADDING: dict[str, Callable[..., Tensor]] = {
    "zeros": look_up_levels,
    "border": _look_up_to_borders,
}


def correlation_lookup(
    first: Tensor,
    second: Tensor,
    coords: Tensor,
    radius: int = 4,
    *,
    scale: float = 1.0,
    padding_mode: str = "zeros",
) -> Tensor:
    """The definition of :func:`matchops.correlation_lookup`."""
    return _BY_PADDING[padding_mode](first, [second], coords, radius, scale)


class CorrelationPyramid:
    """The definition of :class:`matchops.CorrelationPyramid`."""

    def __init__(
        self,
        first: Tensor,
        second: Tensor,
        levels: int = 4,
        radius: int = 4,
        *,
        scale: float = 1.0,
        padding_mode: str = "zeros",
    ) -> None:
        self._first, self._radius, self._scale = first, radius, scale
        self._levels, self._look_up = halvings(second, levels), _BY_PADDING[padding_mode]

    def __call__(self, coords: Tensor) -> Tensor:
        return self._look_up(self._first, self._levels, coords, self._radius, self._scale)
