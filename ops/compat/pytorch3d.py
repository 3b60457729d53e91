"""Replaces the neighbourhood functions of ``pytorch3d.ops``, and ``pytorch3d.loss``'s Chamfer
distance (Ravi et al., 2020)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.dtypes import widened
from ..functions._ball_query import ball_query as _ball_query
from ..functions._farthest import farthest_points as _farthest_points
from ..functions._gather import gather_points as _gather_points
from ._pytorch3d_chamfer import chamfer_distance
from ._pytorch3d_search import search as _search

__all__ = [
    "_KNN",
    "ball_query",
    "chamfer_distance",
    "knn_gather",
    "knn_points",
    "sample_farthest_points",
]


class _KNN(NamedTuple):
    dists: Tensor
    idx: Tensor
    knn: Tensor | None


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> _KNN:
    """Squared distances, or L1 distances for ``norm=1``, and indices, each ``[B, P1, K]`` and zero
    where there is no neighbour. They are always sorted, and ``version`` is ignored."""
    dists, idx = _search(p1, p2, lengths1, lengths2, norm, K)
    idx = idx.clamp_min(0)
    return _KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """``[B, L, K, U]``: the rows of ``x`` ``[B, M, U]``, and zeros in slots past ``lengths``."""
    ends = x.shape[1] if lengths is None else lengths.to(idx.device)[:, None, None]
    idx = idx.masked_fill(torch.arange(idx.shape[2], device=idx.device) >= ends, -1)
    if x.is_floating_point():
        return _gather_points(x.contiguous(), idx)
    labels = x[torch.arange(x.shape[0], device=x.device)[:, None, None], idx]
    return labels.masked_fill(idx[..., None] < 0, 0)


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> _KNN:
    """The first ``K`` points of ``p2`` within ``radius`` of each of ``p1``. A spare slot has the
    index -1, and zeros for its squared distance and its point."""
    idx = _ball_query(p1, p2, radius, K, x_lengths=lengths1, y_lengths=lengths2)
    points = _gather_points(p2.contiguous(), idx)
    apart = (widened(p1).unsqueeze(2) - points).masked_fill(idx[..., None] < 0, 0)
    return _KNN((apart * apart).sum(3), idx, points if return_nn else None)


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | Sequence[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """The points ``[B, max K, D]`` in float32 and their indices. Past a sample's ``K`` or its
    length they are 0 and -1."""
    points, start = points.float().contiguous(), None
    batch, size, _ = points.shape
    if random_start_point and lengths is None:
        start = torch.randint(size, (batch,), device=points.device)
    elif random_start_point and lengths is not None:
        start = (lengths * torch.rand(batch, device=lengths.device)).long().minimum(lengths - 1)
    counts = torch.as_tensor(K) if isinstance(K, (Tensor, list, tuple)) else None
    if counts is not None and counts.shape != (batch,):
        raise ValueError(
            f"sample_farthest_points: K must have shape ({batch},), got {tuple(counts.shape)}"
        )
    most = K if counts is None else int(counts.max())
    idx = _farthest_points(points, most, start=0 if start is None else start, lengths=lengths)  # type: ignore[arg-type]
    if counts is not None:
        slots = torch.arange(idx.shape[1], device=idx.device)
        idx = idx.masked_fill(slots >= counts.to(idx.device)[:, None], -1)
    return _gather_points(points, idx), idx
