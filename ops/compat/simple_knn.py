"""Replaces ``simple_knn._C``, with which Gaussian splatting chooses its first scales."""

import torch
from torch import Tensor

from ..functions._knn import knn as _knn

__all__ = ["distCUDA2"]


def distCUDA2(points: Tensor) -> Tensor:
    """``[P]``: the mean squared distance from each of ``[P, 3]`` points to its three nearest
    others. A neighbour that is missing counts as the largest float32."""
    cloud = points.detach()[None]
    # The nearest is the point itself, or a duplicate that leaves the same distances.
    squares = _knn(cloud, cloud, 4)[0][0, :, 1:]
    return squares.clamp_max(torch.finfo(torch.float32).max).sum(1) / 3
