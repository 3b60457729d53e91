"""The correlation blocks of RAFT (Teed and Deng, 2020) and its descendants."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from .._runtime import tracing as _tracing
from ..functions._pyramid import CorrelationPyramid, look_up
from . import _precision

__all__ = ["AlternateCorrBlock", "CorrBlock"]


def _can_read(tensor: Tensor) -> bool:
    """Whether the host may look at its values, which no tracer or CUDA graph allows."""
    if torch.compiler.is_compiling() or _tracing.jit_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class CorrBlock:
    """Call it with ``[B, 2, H, W]`` coordinates. As in RAFT the result is float32, it is divided by
    the root of the number of channels, and within a level dx is the slow index.

    Autocast casts the maps when the block is made, as it does for RAFT's product of all pairs. It
    leaves the lookups alone.

    As in SEA-RAFT, the third argument may be an object with ``corr_levels`` and ``corr_radius``,
    and a call may have a ``dilation``, which must be 1 everywhere.
    """

    _checked: Tensor | None = None  # the last dilation

    def __init__(
        self, fmap1: Tensor, fmap2: Tensor, num_levels: Any = 4, radius: int = 4, args: Any = None
    ) -> None:
        self.args = num_levels if hasattr(num_levels, "corr_levels") else args
        if self.args is not None:
            num_levels, radius = self.args.corr_levels, self.args.corr_radius
        self.num_levels, self.radius = num_levels, radius
        scale = _checks.channels("CorrBlock", "fmap1", fmap1) ** -0.5
        self._pyramid = self._build(fmap1, fmap2, scale)

    def _build(self, fmap1: Tensor, fmap2: Tensor, scale: float) -> CorrelationPyramid:
        return CorrelationPyramid(fmap1, fmap2, self.num_levels, self.radius, scale=scale)

    def __call__(self, coords: Tensor, dilation: Tensor | None = None) -> Tensor:
        volume = _dtypes.without_autocast(self._look_up, _dtypes.widened(coords)).float()
        if dilation is None:
            return volume
        if not _can_read(dilation):
            return volume.where(dilation.reshape(coords[:, :1].shape) == 1, torch.nan)
        # Reading it waits for the GPU, so a block does that once for each tensor.
        if dilation is not self._checked and not dilation.eq(1).all():
            raise NotImplementedError("CorrBlock: dilation must be 1 everywhere, as in SEA-RAFT")
        self._checked = dilation
        return volume

    def _look_up(self, coords: Tensor) -> Tensor:
        return look_up(self._pyramid, coords, x_major=True, channels_last=False)

    @staticmethod
    def corr(fmap1: Tensor, fmap2: Tensor, num_head: int = 1) -> Tensor:
        """``[B, H, W, num_head, H2, W2]``: all pairs, which the block itself never makes."""
        scale = _checks.channels("CorrBlock", "fmap1", fmap1) ** -0.5
        first, second = (m.flatten(2).unflatten(1, (num_head, -1)) for m in (scale * fmap1, fmap2))
        volume = (first.mT @ second).transpose(1, 2)
        return volume.reshape(fmap1.shape[0], *fmap1.shape[2:], num_head, *fmap2.shape[2:])


class AlternateCorrBlock(CorrBlock):
    """The same, but like RAFT's compiled block it ignores autocast."""

    def _build(self, fmap1: Tensor, fmap2: Tensor, scale: float) -> CorrelationPyramid:
        return _dtypes.without_autocast(super()._build, *_precision.alike(fmap1, fmap2), scale)
