"""The compiled module of PointNet++: ``pointnet2_ops._ext``, and ``pointnet2._ext`` in the copy
that VoteNet and GraspNet carry."""

from torch import Tensor

from ..functions._gather import features_gradient
from ..functions._knn import knn
from ._pointnet2_functions import BallQuery, FurthestPointSampling, gather_channels
from ._precision import beside

__all__ = [
    "ball_query",
    "furthest_point_sampling",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
]

furthest_point_sampling = FurthestPointSampling.compute


def ball_query(new_xyz: Tensor, xyz: Tensor, radius: float, nsample: int) -> Tensor:
    return BallQuery.compute(radius, nsample, xyz, new_xyz)


def three_nn(unknowns: Tensor, knows: Tensor) -> list[Tensor]:
    """These distances are squared."""
    squares, index = knn(unknowns.detach(), knows.detach(), 3)
    return [squares, index.int().clamp_min(0)]


def _not_a_view(result: Tensor) -> Tensor:
    """Callers change results in place, which autograd refuses if a Function returned a view."""
    return result.detach()


def gather_points(points: Tensor, idx: Tensor) -> Tensor:
    return _not_a_view(gather_channels(points, idx))


def three_interpolate(points: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    return _not_a_view(gather_channels(points, idx, beside(points, weight)))


def three_interpolate_grad(grad_out: Tensor, idx: Tensor, weight: Tensor | None, m: int) -> Tensor:
    like = grad_out.new_empty(*grad_out.shape[:2], m).transpose(1, 2)
    grad = features_gradient(grad_out.movedim(1, -1), like, idx, beside(grad_out, weight))
    return grad.transpose(1, 2).contiguous()


def gather_points_grad(grad_out: Tensor, idx: Tensor, n: int) -> Tensor:
    return three_interpolate_grad(grad_out, idx, None, n)


group_points, group_points_grad = gather_points, gather_points_grad
