"""A pyramid as RAFT builds it, which without kernels is far faster than sampling the features."""

import torch
from torch import Tensor

from .._runtime.dtypes import widened, without_autocast
from ._lookup import halvings, sample_taps


class AllPairs:
    """Each pixel's products with every cell of every level, in float32 or better."""

    def __init__(self, first: Tensor, second: Tensor, levels: int, scale: float) -> None:
        pixels = (scale * widened(first)).flatten(2).transpose(1, 2)
        count = pixels.shape[0] * pixels.shape[1]
        self._levels = [
            without_autocast(torch.bmm, pixels, level.flatten(2)).reshape(count, *level.shape[2:])
            for level in halvings(widened(second), levels)
        ]

    def look_up(self, coords: Tensor, radius: int, x_major: bool) -> Tensor:
        """``[B, levels * taps, H, W]``. ``x_major`` is whether dx is the slow index of the taps."""
        x, y = widened(coords).unbind(1)
        taps = torch.arange(-radius, radius + 1, device=coords.device)
        volumes = [
            sample_taps(products, y / 2**level, x / 2**level, taps, x_major)
            for level, products in enumerate(self._levels)
        ]
        return torch.cat(volumes, 3).permute(0, 3, 1, 2)
