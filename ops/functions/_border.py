"""``padding_mode="border"`` for the 2-D lookups, as a lookup in a map whose edges are repeated."""

import torch
from torch import Tensor

from .._runtime.dtypes import widened


def _margin(radius: int) -> int:
    """A window whose middle is ``radius`` outside the map has only edge pixels, as all beyond."""
    return 2 * radius + 1


def with_margin(second: Tensor, radius: int) -> Tensor:
    """``[B, C, H, W]`` with its edges repeated. Torch's padding has no repeatable gradient."""
    count = _margin(radius)
    top, bottom = (
        edge.repeat(1, 1, count, 1) for edge in (second[..., :1, :], second[..., -1:, :])
    )
    second = torch.cat([top, second, bottom], 2)
    left, right = (edge.repeat(1, 1, 1, count) for edge in (second[..., :1], second[..., -1:]))
    return torch.cat([left, second, right], 3)


def within_margin(coords: Tensor, padded: Tensor, radius: int) -> Tensor:
    """The coordinates in such a map that give the same window."""
    x, y = (widened(coords) + _margin(radius)).clamp_min(radius + 1).unbind(1)
    height, width = padded.shape[2:]
    return torch.stack([x.clamp_max(width - radius - 2), y.clamp_max(height - radius - 2)], 1)
