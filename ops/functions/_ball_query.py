"""The first k points within a radius."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks
from .._runtime.checks import Lengths
from .._runtime.native import Launch
from .._runtime.operator import Op
from . import _clouds


class Options(NamedTuple):
    radius: float
    k: int
    min_radius: float = 0


def _allocate(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> Tensor:
    op, (radius, k, min_radius) = "ball_query", options
    _clouds.check(op, x, y, x_lengths, y_lengths, any_dims=True)
    _clouds.check_k(op, x, k)
    for name, length in ("radius", radius), ("min_radius", min_radius):
        if type(length) in (float, int) and not length >= 0:
            raise ValueError(f"{op}: {name} must be 0 or more, got {length}")
    return x.new_empty((*x.shape[:2], k), dtype=torch.int64)


def _compute(index: Tensor, *args: Any) -> Launch | None:
    *clouds, options = args
    if not index.numel():
        return None
    return _clouds.run("ball_query", "ball_query", clouds, (index,), options)


def _plain(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> Tensor:
    radius, k, min_radius = options
    return reference.ball_query(
        x, y, radius, k, min_radius=min_radius, x_lengths=x_lengths, y_lengths=y_lengths
    )


_BALL_QUERY = Op(
    f"ball_query({_clouds.SCHEMA}, Scalar radius, int k, Scalar min_radius=0) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
)


def ball_query(
    x: Tensor,
    y: Tensor,
    radius: float,
    k: int,
    *,
    min_radius: float = 0.0,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """For each point of ``x``, the ``k`` lowest indices of the points of ``y`` that are less than
    ``radius`` away, in ascending order and then -1. These are not the nearest: see :func:`knn`.

    A padded query, and a sample with a point that is not finite, have only -1.

    Args:
        x: ``[B, N, D]``, the centres.
        y: ``[B, M, D]``. Either both clouds are float64 or neither is.
        radius: A point at exactly this distance is outside.
        k: From 1 to 4,096.
        min_radius: Points that are nearer than this are left out, unless they lie on the centre,
            as in 3DSSD's dilated groups.
        x_lengths: How many points of each ``x`` count, as in :func:`nearest`.
        y_lengths: The same for ``y``.

    Returns:
        ``[B, N, k]``, in int64.

    Example:
        >>> y = torch.tensor([[[0.5, 0.0], [3.0, 4.0], [0.0, 0.1]]])
        >>> matchops.ball_query(torch.zeros(1, 1, 2), y, 1.0, 3)
        tensor([[[ 0,  2, -1]]])
    """
    op = "ball_query"
    clouds = _clouds.parse(op, x, y, x_lengths, y_lengths)
    k = checks.count(op, "k", k, most=_clouds.MAX_K)
    radius = checks.number(op, "radius", radius)
    return _BALL_QUERY(*clouds, Options(radius, k, checks.number(op, "min_radius", min_radius)))
