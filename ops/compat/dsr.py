"""Replaces ``forward_warp.py`` of DSR-Net."""

from torch import Tensor

from .._runtime import checks as _checks
from ..functions._splat import splat as _splat
from ._function import DropInFunction as _DropInFunction
from ._precision import beside as _beside
from ._warping import editable as _editable

__all__ = ["Forward_Warp_Cupy"]


class Forward_Warp_Cupy(_DropInFunction):
    @staticmethod
    def compute(feature: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
        """The mean of what lands on each voxel of ``[B, C, W, H, D]``, weighted by ``mask``.

        ``mask`` is ``[B, W, H, D]``, and channel ``i`` of ``flow`` moves along spatial axis ``i``.
        """
        _checks.tensor("Forward_Warp_Cupy", "mask", mask)
        _checks.features("Forward_Warp_Cupy", "mask", mask, "BWHD")
        flow, weight = _beside(feature, flow), _beside(feature, mask).unsqueeze(1)
        return _editable(_splat(feature, flow, weight, mode="mean", eps=1e-3, indexing="ij"))
