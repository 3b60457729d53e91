"""The point operators. ``compat/_mmcv_points.py`` has their conventions."""

from torch import Tensor

from ..._runtime.dtypes import widened
from ...functions._gather import features_gradient
from .. import _chamfer_extension, _pointnet2_extension
from .. import _mmcv_points as points
from .writing import write


def ball_query_forward(
    new_xyz: Tensor,
    xyz: Tensor,
    idx: Tensor,
    *,
    min_radius: float,
    max_radius: float,
    nsample: int,
    **sizes: int,
) -> None:
    write([idx], [points.BallQuery.compute(min_radius, max_radius, nsample, xyz, new_xyz)])


def stack_ball_query_forward(
    new_xyz: Tensor,
    new_xyz_batch_cnt: Tensor,
    xyz: Tensor,
    xyz_batch_cnt: Tensor,
    idx: Tensor,
    max_radius: float,
    nsample: int,
) -> None:
    clouds = xyz, new_xyz, xyz_batch_cnt, new_xyz_batch_cnt
    write([idx], [points.stacked_ball_query(max_radius, nsample, *clouds)])


def knn_forward(xyz: Tensor, new_xyz: Tensor, idx: Tensor, dist2: Tensor, **sizes: int) -> None:
    write([dist2, idx], points.nearest_points(idx.shape[2], xyz, new_xyz))


def three_nn_forward(
    unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor, **sizes: int
) -> None:
    write([dist2, idx], points.nearest_points(3, known, unknown))


def furthest_point_sampling_forward(xyz: Tensor, temp: Tensor, idx: Tensor, **sizes: int) -> None:
    write([idx], [points.FurthestPointSampling.compute(xyz, idx.shape[1])])


def furthest_point_sampling_with_dist_forward(
    table: Tensor, temp: Tensor, idx: Tensor, **sizes: int
) -> None:
    write([idx], [points.FurthestPointSamplingWithDist.compute(table, idx.shape[1])])


def chamfer_distance_forward(
    xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor
) -> None:
    write([dist1, dist2, idx1, idx2], _chamfer_extension.forward(xyz1, xyz2))


def chamfer_distance_backward(
    xyz1: Tensor,
    xyz2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
    graddist1: Tensor,
    graddist2: Tensor,
    gradxyz1: Tensor,
    gradxyz2: Tensor,
) -> None:
    grads = _chamfer_extension.backward(
        xyz1, xyz2, idx1, idx2, widened(graddist1), widened(graddist2)
    )
    write([gradxyz1, gradxyz2], grads)


def gather_points_forward(features: Tensor, idx: Tensor, out: Tensor, **sizes: int) -> None:
    write([out], [_pointnet2_extension.gather_points(features, idx)])


def gather_points_backward(grad_out: Tensor, idx: Tensor, grad: Tensor, **sizes: int) -> None:
    write([grad], [_pointnet2_extension.gather_points_grad(grad_out, idx, grad.shape[2])])


group_points_forward, group_points_backward = gather_points_forward, gather_points_backward


def three_interpolate_forward(
    features: Tensor, idx: Tensor, weight: Tensor, out: Tensor, **sizes: int
) -> None:
    write([out], [_pointnet2_extension.three_interpolate(features, idx, weight)])


def three_interpolate_backward(
    grad_out: Tensor, idx: Tensor, weight: Tensor, grad: Tensor, **sizes: int
) -> None:
    size = grad.shape[2]
    write([grad], [_pointnet2_extension.three_interpolate_grad(grad_out, idx, weight, size)])


def stack_group_points_forward(
    features: Tensor, counts: Tensor, idx: Tensor, idx_counts: Tensor, out: Tensor, **sizes: int
) -> None:
    write([out], [points.GroupingOperation.compute(features, idx, counts, idx_counts)])


def stack_group_points_backward(
    grad_out: Tensor, idx: Tensor, idx_counts: Tensor, counts: Tensor, grad: Tensor, **sizes: int
) -> None:
    rows = points.stacked_rows(idx, counts, idx_counts)
    write([grad], [features_gradient(grad_out.transpose(1, 2)[None], grad[None], rows, None)])
