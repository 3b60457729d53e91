"""The correlation blocks of RAFT (Teed and Deng, 2020) and its descendants."""

from torch import Tensor

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from ..functions._pyramid import CorrelationPyramid, look_up
from . import _precision

__all__ = ["AlternateCorrBlock", "CorrBlock"]


class CorrBlock:
    """Call it with ``[B, 2, H, W]`` coordinates. As in RAFT the result is float32, it is divided by
    the root of the number of channels, and within a level dx is the slow index.

    Autocast casts the maps when the block is made, as it does for RAFT's product of all pairs. It
    leaves the lookups alone.
    """

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        scale = _checks.channels("CorrBlock", "fmap1", fmap1) ** -0.5
        self._pyramid = self._build(fmap1, fmap2, scale)

    def _build(self, fmap1: Tensor, fmap2: Tensor, scale: float) -> CorrelationPyramid:
        return CorrelationPyramid(fmap1, fmap2, self.num_levels, self.radius, scale=scale)

    def __call__(self, coords: Tensor) -> Tensor:
        coords = _dtypes.widened(coords)
        return _dtypes.without_autocast(self._look_up, coords).float()

    def _look_up(self, coords: Tensor) -> Tensor:
        return look_up(self._pyramid, coords, x_major=True, channels_last=False)

    @staticmethod
    def corr(fmap1: Tensor, fmap2: Tensor) -> Tensor:
        """``[B, H, W, 1, H2, W2]``: the volume of all pairs, which the block itself never makes."""
        scale = _checks.channels("CorrBlock", "fmap1", fmap1) ** -0.5
        volume = (scale * fmap1).flatten(2).mT @ fmap2.flatten(2)
        return volume.view(fmap1.shape[0], *fmap1.shape[2:], 1, *fmap2.shape[2:])


class AlternateCorrBlock(CorrBlock):
    """The same, but like RAFT's compiled block it ignores autocast."""

    def _build(self, fmap1: Tensor, fmap2: Tensor, scale: float) -> CorrelationPyramid:
        return _dtypes.without_autocast(super()._build, *_precision.alike(fmap1, fmap2), scale)
