"""The compiled module ``chamfer_3D`` of ChamferDistancePytorch, which writes into its arguments."""

import torch
from torch import Tensor

from . import _chamfer_extension

__all__ = ["backward", "forward"]

_SUCCESS = 1


@torch.no_grad()
def forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> int:
    results = _chamfer_extension.forward(xyz1, xyz2)
    for target, result in zip((dist1, dist2, idx1, idx2), results, strict=True):
        target.copy_(result)
    return _SUCCESS


@torch.no_grad()
def backward(
    xyz1: Tensor,
    xyz2: Tensor,
    gradxyz1: Tensor,
    gradxyz2: Tensor,
    graddist1: Tensor,
    graddist2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
) -> int:
    """Adds to ``gradxyz1`` and ``gradxyz2``."""
    first, second = _chamfer_extension.backward(xyz1, xyz2, idx1, idx2, graddist1, graddist2)
    gradxyz1 += first
    gradxyz2 += second
    return _SUCCESS
