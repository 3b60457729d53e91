"""``pytorch3d.loss.chamfer_distance``."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from .._runtime import checks
from ..functions._gather import gather_points
from ._pytorch3d_search import search

_OP = "chamfer_distance"


class _Cloud(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    normals: Tensor | None


def _cloud(name: str, points: Any, lengths: Tensor | None, normals: Tensor | None) -> _Cloud:
    if hasattr(points, "points_padded"):  # pytorch3d's Pointclouds
        return _Cloud(
            points.points_padded(), points.num_points_per_cloud(), points.normals_padded()
        )
    if not isinstance(points, Tensor):
        kind = type(points).__name__
        raise ValueError(f"{_OP}: {name} must be a tensor or Pointclouds, got {kind}")
    checks.features(_OP, name, points, "NPD")
    if normals is not None:
        checks.features(_OP, f"{name}_normals", normals, "NPD")
    return _Cloud(points, lengths, normals)


def _one_way(ours: _Cloud, theirs: _Cloud, norm: int, abs_cosine: bool) -> list[Tensor]:
    """``[N, P]`` distances, and if both clouds have normals, how far those differ. Padding is 0."""
    dists, idx = search(ours.points, theirs.points, ours.lengths, theirs.lengths, norm, 1)
    if ours.normals is None or theirs.normals is None:
        return [dists[..., 0]]
    padding = torch.zeros_like(idx, dtype=torch.bool)
    if ours.lengths is not None:
        numbers = torch.arange(idx.shape[1], device=idx.device)[:, None]
        padding = numbers >= ours.lengths.to(idx.device)[:, None, None]
    nearest_normals = gather_points(theirs.normals, idx[..., 0])
    cosine = cosine_similarity(ours.normals.masked_fill(padding, 0), nearest_normals, 2, eps=1e-6)
    mismatch = 1 - (cosine.abs() if abs_cosine else cosine)
    return [dists[..., 0], mismatch.masked_fill(padding[..., 0], 0)]


def _over_points(each: Tensor, lengths: Tensor | None, reduction: str | None) -> Tensor:
    if reduction is None or reduction == "max":
        return each if reduction is None else each.max(1).values
    if reduction == "sum":
        return each.sum(1)
    if lengths is None:
        return each.mean(1) if each.shape[1] else each.sum(1)
    return each.sum(1) / lengths.to(each.device).clamp_min(1)


def _over_batch(each: Tensor, weights: Tensor | None, reduction: str | None) -> Tensor:
    if reduction != "mean":
        return each if reduction is None else each.sum()
    if weights is None:
        return each.mean() if each.shape[0] else each.sum()
    total = weights.sum()
    return each.sum() / total.masked_fill(total == 0, 1)


def chamfer_distance(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Any, Any]:
    """The loss of the points, and that of the normals or None.

    Distances are squared, or L1 for ``norm=1``, and the two directions are added. A point's normal
    costs ``1 - |cos|`` against that of its nearest, or ``1 - cos``. ``point_reduction="max"`` takes
    the larger direction, and None gives both directions' ``[N, P]`` as a pair.
    """
    if batch_reduction is not None:
        checks.choice(_OP, "batch_reduction", batch_reduction, ("mean", "sum"))
    if point_reduction is not None:
        checks.choice(_OP, "point_reduction", point_reduction, ("mean", "sum", "max"))
    elif batch_reduction is not None:
        raise ValueError(f"{_OP}: batch_reduction must be None if point_reduction is")
    clouds = _cloud("x", x, x_lengths, x_normals), _cloud("y", y, y_lengths, y_normals)
    if point_reduction == "max" and (x_normals is not None or y_normals is not None):
        raise ValueError(f"{_OP}: normals must be None for point_reduction='max'")
    if weights is not None:
        checks.shape(_OP, "weights", weights, clouds[0].points.shape[:1])
        if (weights < 0).any():
            raise ValueError(f"{_OP}: weights must not be negative, got {weights.min().item()}")

    ways = []
    for ours, theirs in [clouds] if single_directional else [clouds, clouds[::-1]]:
        terms = _one_way(ours, theirs, norm, abs_cosine)
        weighted = terms if weights is None else [term * weights[:, None] for term in terms]
        ways.append([_over_points(term, ours.lengths, point_reduction) for term in weighted])

    losses: list[Any] = []
    for first, *second in zip(*ways, strict=True):
        if point_reduction is None:
            losses.append((first, *second) if second else first)
            continue
        join = torch.maximum if point_reduction == "max" else torch.add
        losses.append(
            _over_batch(join(first, *second) if second else first, weights, batch_reduction)
        )
    return losses[0], losses[1] if len(losses) > 1 else None
