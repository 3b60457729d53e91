"""The Functions of ``pointnet2_ops.pointnet2_utils``.

Clouds are ``[B, N, 3]``, features ``[B, C, N]`` and indices int32.
"""

import torch
from torch import Tensor

from .._runtime import checks
from .._runtime.dtypes import widened
from ..functions._ball_query import ball_query
from ..functions._farthest import farthest_points
from ..functions._gather import gather_points
from ..functions._knn import knn
from ._function import DropInFunction
from ._precision import beside

_ORIGIN = 1e-3  # the squared radius around the origin in which the original takes no point


def gather_channels(features: Tensor, idx: Tensor, weight: Tensor | None = None) -> Tensor:
    """:func:`matchops.gather_points` with the channels first."""
    checks.tensor("gather_points", "features", features)
    checks.features("gather_points", "features", features, "BCN")
    out = gather_points(features.contiguous().transpose(1, 2), idx, weight)
    return out.permute(0, out.ndim - 1, *range(1, out.ndim - 1)).contiguous()


def repeat_first(index: Tensor) -> Tensor:
    """A ball's indices with its first in the spare slots, or 0 if it is empty."""
    return torch.maximum(index, index[..., :1].clamp_min(0))


class FurthestPointSampling(DropInFunction):
    @staticmethod
    def compute(xyz: Tensor, npoint: int) -> Tensor:
        """``[B, npoint]``, from point 0 on. Points at the origin are taken for padding and never
        chosen, and once all others have been, the index is 0."""
        xyz = widened(xyz.detach())
        padding = (xyz * xyz).sum(2) <= _ORIGIN
        # As copies of the start they come last.
        index = farthest_points(xyz[..., :1, :].where(padding[..., None], xyz), npoint).clamp_min(0)
        return index.int().masked_fill(padding.gather(1, index), 0)


class GatherOperation(DropInFunction):
    @staticmethod
    def compute(features: Tensor, idx: Tensor) -> Tensor:
        """``[B, C, M]`` for ``[B, M]`` indices."""
        return gather_channels(features, idx)


class GroupingOperation(DropInFunction):
    @staticmethod
    def compute(features: Tensor, idx: Tensor) -> Tensor:
        """``[B, C, M, S]`` for ``[B, M, S]`` indices."""
        return gather_channels(features, idx)


class BallQuery(DropInFunction):
    @staticmethod
    def compute(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
        """``[B, M, nsample]`` around ``new_xyz``. Spare slots repeat the first point, or are 0."""
        return repeat_first(ball_query(new_xyz, xyz, radius, nsample).int())


class ThreeNN(DropInFunction):
    @staticmethod
    def compute(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """Distances that are not squared and have no gradient, and indices, each ``[B, n, 3]``."""
        distance, index = knn(unknown.detach(), known.detach(), 3, squared=False)
        return distance, index.int().clamp_min(0)


class ThreeInterpolate(DropInFunction):
    @staticmethod
    def compute(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
        """``[B, C, n]``. The gradient of ``weight`` is zero, as in the original."""
        if weight.requires_grad:
            weight = weight.where(torch.zeros_like(weight, dtype=torch.bool), weight.detach())
        return gather_channels(features, idx, beside(features, weight))
