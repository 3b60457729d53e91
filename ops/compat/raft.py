"""The correlation blocks of RAFT (Teed and Deng, 2020) and its descendants."""

from torch import Tensor

from ..functions._pyramid import CorrelationPyramid, look_up
from ._features import channels

__all__ = ["AlternateCorrBlock", "CorrBlock"]


class CorrBlock:
    """Call it with ``[B, 2, H, W]`` coordinates. As in RAFT the result is float32, it is divided by
    the root of the number of channels, and within a level dx is the slow index."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        scale = channels("CorrBlock", "fmap1", fmap1) ** -0.5
        self._pyramid = CorrelationPyramid(fmap1, fmap2, num_levels, radius, scale=scale)

    def __call__(self, coords: Tensor) -> Tensor:
        return look_up(self._pyramid, coords, True, False).float()


class AlternateCorrBlock(CorrBlock):
    """The same: RAFT has one block that is fast and one that is small."""
