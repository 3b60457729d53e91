"""Replaces ``forward_warp.py`` of DSR-Net."""

from torch import Tensor

from .. import _checks
from ..functions._splat import splat as _splat

__all__ = ["Forward_Warp_Cupy"]


class Forward_Warp_Cupy:
    @staticmethod
    def apply(feature: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
        """The mean of what lands on each voxel of ``[B, C, W, H, D]``, weighted by ``mask``.

        ``mask`` is ``[B, W, H, D]``, and channel ``i`` of ``flow`` moves along spatial axis ``i``.
        """
        _checks.tensor("Forward_Warp_Cupy", "mask", mask)
        _checks.features("Forward_Warp_Cupy", "mask", mask, "BWHD")
        out = _splat(feature, flow, mask.unsqueeze(1), mode="mean", eps=1e-3, indexing="ij")
        return out.contiguous()
