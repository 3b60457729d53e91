"""The compiled module ``chamfer`` of GRNet and PoinTr."""

from torch import Tensor

from ..functions._matches import MATCH_GRADIENT, MatchOptions
from .chamfer import chamfer_3DFunction

__all__ = ["backward", "forward"]


def forward(xyz1: Tensor, xyz2: Tensor) -> list[Tensor]:
    """``dist1, dist2, idx1, idx2``"""
    return list(chamfer_3DFunction.compute(xyz1.detach(), xyz2.detach()))


def backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, grad_dist1: Tensor, grad_dist2: Tensor
) -> list[Tensor]:
    """The gradients of both clouds."""
    rest = None, None, MatchOptions(squared=True), (True, True)
    there = MATCH_GRADIENT(grad_dist1, idx1.long(), xyz1, xyz2, *rest)
    back = MATCH_GRADIENT(grad_dist2, idx2.long(), xyz2, xyz1, *rest)
    return [there[0] + back[1], there[1] + back[0]]
