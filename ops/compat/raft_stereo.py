"""The correlation blocks of RAFT-Stereo (Lipson, Teed and Deng, 2021).

Call a block with ``[B, 2, H, W]`` coordinates. The result is ``[B, levels * (2r + 1), H, W]``,
divided by the root of the number of channels.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from ..functions._lookup import correlation_lookup as _correlation_lookup
from ..functions._row_lookup import ROW_LOOKUP as _ROW_LOOKUP
from ..functions._row_lookup import Options as _Options
from ..functions._stereo_pyramids import StereoPyramid as _StereoPyramid
from ..reference._stereo import row_products as _row_products
from ._function import DropInFunction as _DropInFunction

__all__ = [
    "AlternateCorrBlock",
    "CorrBlock1D",
    "CorrBlockFast1D",
    "CorrSampler",
    "PytorchAlternateCorrBlock1D",
]


def _column(op: str, coords: Tensor) -> Tensor:
    _checks.channels(op, "coords", coords)
    return _dtypes.widened(coords.narrow(1, 0, 1))


class CorrSampler(_DropInFunction):
    @staticmethod
    def compute(volume: Tensor, coords: Tensor, radius: int) -> Tensor:
        """One level, ``[B, H, W, W2]``. ``coords`` gets no gradient."""
        _checks.channels("CorrSampler", "volume", volume)
        options = _Options(1, _checks.count("CorrSampler", "radius", radius, least=0))
        x = _column("CorrSampler", coords).detach().to(_dtypes.promoted(volume.dtype))
        return _ROW_LOOKUP(volume.unsqueeze(3), x, options)


class CorrBlock1D:
    """Only x is read, and the result is float32. Autocast casts the maps when the block is made."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        scale = _checks.channels(type(self).__name__, "fmap1", fmap1) ** -0.5
        self._pyramid = _StereoPyramid(fmap1, fmap2, num_levels, radius, scale=scale)

    def __call__(self, coords: Tensor) -> Tensor:
        return self._pyramid(_column("CorrBlock1D", coords)).float().contiguous()

    @staticmethod
    def corr(fmap1: Tensor, fmap2: Tensor) -> Tensor:
        """``[B, H, W, 1, W2]``: the finest level."""
        return _row_products(fmap1, fmap2) * _checks.channels("corr", "fmap1", fmap1) ** -0.5


class CorrBlockFast1D(CorrBlock1D):
    """The same, but the result has the maps' dtype, and ``coords`` gets no gradient."""

    def __call__(self, coords: Tensor) -> Tensor:
        return self._pyramid(_column("CorrBlockFast1D", coords).detach()).contiguous()


class PytorchAlternateCorrBlock1D:
    """It stores no products, and also reads y. It computes in float32 or better."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius, self.fmap1, self.fmap2 = num_levels, radius, fmap1, fmap2
        self._scale = _checks.channels(type(self).__name__, "fmap1", fmap1) ** -0.5

    def __call__(self, coords: Tensor) -> Tensor:
        first, second, at = map(_dtypes.widened, (self.fmap1, self.fmap2, coords))
        across, rows = 2 * self.radius + 1, []
        for level in range(self.num_levels):
            if level:
                second = (second[..., :-1:2] + second[..., 1::2]) / 2
                at = torch.stack([at.select(1, 0) / 2, at.select(1, 1)], 1)
            window = _dtypes.without_autocast(
                _correlation_lookup, first, second, at, self.radius, scale=self._scale
            )
            rows.append(window.narrow(1, self.radius * across, across))
        return torch.cat(rows, 1).float().contiguous()


class AlternateCorrBlock:
    """RAFT-Stereo's cannot be made either."""

    def __new__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("AlternateCorrBlock is disabled in RAFT-Stereo. Use CorrBlock1D")
