"""mmcv's point operators, where they differ from those of PointNet++ that they began as.

Clouds are ``[B, N, 3]`` and indices int32. *Stacked* clouds are ``[N, 3]``, one sample after
another, and come with a tensor of each sample's count.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._runtime import checks
from .._runtime.dtypes import widened
from ..functions._ball_query import ball_query
from ..functions._farthest import farthest_points
from ..functions._gather import gather_points
from ..functions._knn import knn
from ._function import DropInFunction
from ._pointnet2_functions import gather_channels, repeat_first
from .chamfer import chamfer_3DFunction


class FurthestPointSampling(DropInFunction):
    @staticmethod
    def compute(points_xyz: Tensor, num_points: int) -> Tensor:
        """``[B, num_points]``, from point 0 on. Once all have been taken the index is 0."""
        return farthest_points(points_xyz, num_points).int().clamp_min(0)


class FurthestPointSamplingWithDist(DropInFunction):
    @staticmethod
    def compute(points_dist: Tensor, num_points: int) -> Tensor:
        """The same from a ``[B, N, N]`` table of distances. It has no kernel: this is a loop in
        PyTorch."""
        op = "furthest_point_sample_with_dist"
        checks.tensor(op, "points_dist", points_dist)
        checks.features(op, "points_dist", points_dist, "BNN")
        table = widened(points_dist.detach())
        clearance = torch.full_like(table[:, :1], torch.inf)
        taken = [torch.zeros_like(table[:, :1, :1], dtype=torch.int64)]
        for _ in range(checks.count(op, "num_points", num_points) - 1):
            clearance = clearance.minimum(table.gather(1, taken[-1].expand_as(clearance)))
            taken.append(clearance.argmax(2, keepdim=True))
        return torch.cat(taken, 1)[..., 0].int()


def stacked_ball_query(
    radius: float, count: int, xyz: Tensor, centres: Tensor, counts: Tensor, centre_counts: Tensor
) -> Tensor:
    """``[M, count]``, numbered within each sample. An empty ball has -1 and then zeros."""
    y_lengths, x_lengths = counts.tolist(), centre_counts.tolist()
    x = pad_sequence(list(centres.detach().split(x_lengths)), batch_first=True)
    y = pad_sequence(list(xyz.detach().split(y_lengths)), batch_first=True)
    found = ball_query(x, y, radius, count, x_lengths=centre_counts, y_lengths=counts).int()
    index = torch.cat([rows[:length] for rows, length in zip(found, x_lengths, strict=True)])
    return torch.cat([index[:, :1], repeat_first(index)[:, 1:]], 1)


class BallQuery(DropInFunction):
    @staticmethod
    def compute(
        min_radius: float,
        max_radius: float,
        sample_num: int,
        xyz: Tensor,
        center_xyz: Tensor,
        xyz_batch_cnt: Tensor | None = None,
        center_xyz_batch_cnt: Tensor | None = None,
    ) -> Tensor:
        """``[B, M, sample_num]``: the first points from ``min_radius`` to under ``max_radius``
        away, or on the centre. Spare slots repeat the first, or are 0. Stacked clouds have no
        ``min_radius``."""
        if xyz_batch_cnt is not None and center_xyz_batch_cnt is not None:
            clouds = xyz, center_xyz, xyz_batch_cnt, center_xyz_batch_cnt
            return stacked_ball_query(max_radius, sample_num, *clouds)
        index = ball_query(center_xyz, xyz, max_radius, sample_num, min_radius=min_radius)
        return repeat_first(index.int())


def nearest_points(k: int, xyz: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances and indices, each ``[B, M, k]``. A missing neighbour has index 0."""
    squares, index = knn(centres.detach(), xyz.detach(), k)
    return squares, index.int().clamp_min(0)


class KNN(DropInFunction):
    @staticmethod
    def compute(
        k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False
    ) -> Tensor:
        """``[B, k, M]`` indices, nearest first. With ``transposed`` clouds are ``[B, 3, N]``."""
        clouds = xyz, xyz if center_xyz is None else center_xyz
        points, centres = (cloud.transpose(1, 2) if transposed else cloud for cloud in clouds)
        return nearest_points(k, points, centres)[1].transpose(1, 2).contiguous()


class ThreeNN(DropInFunction):
    @staticmethod
    def compute(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Distances that are not squared and have no gradient, and indices, each ``[B, n, 3]``."""
        squares, index = nearest_points(3, source, target)
        return squares.sqrt().to(target.dtype), index


class ChamferDistanceFunction(DropInFunction):
    @staticmethod
    def compute(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """``dist1, dist2, idx1, idx2``. The distances are squared, and have the clouds' dtypes."""
        dist1, dist2, idx1, idx2 = chamfer_3DFunction.compute(xyz1, xyz2)
        return dist1.to(xyz1.dtype), dist2.to(xyz2.dtype), idx1, idx2


def stacked_rows(indices: Tensor, counts: Tensor, index_counts: Tensor) -> Tensor:
    """``[1, M, S]``: the rows of stacked features that ``[M, S]`` indices within samples name, or
    -1 for one that is out of its sample."""
    samples = torch.repeat_interleave(index_counts, output_size=indices.shape[0])[:, None]
    there = (indices >= 0) & (indices < counts[samples])
    return (indices + (counts.cumsum(0) - counts)[samples]).where(there, -1)[None]


class GroupingOperation(DropInFunction):
    @staticmethod
    def compute(
        features: Tensor,
        indices: Tensor,
        features_batch_cnt: Tensor | None = None,
        indices_batch_cnt: Tensor | None = None,
    ) -> Tensor:
        """``[B, C, M, S]`` from ``[B, C, N]``, or ``[M, C, S]`` from stacked ``[N, C]``."""
        if features_batch_cnt is None or indices_batch_cnt is None:
            return gather_channels(features, indices)
        rows = stacked_rows(indices, features_batch_cnt, indices_batch_cnt)
        return gather_points(features[None], rows)[0].transpose(1, 2).contiguous()
