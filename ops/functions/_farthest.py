"""Farthest point sampling."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks, native
from .._runtime.checks import Lengths
from .._runtime.operator import Op
from . import _clouds

_OP = "farthest_points"


class Options(NamedTuple):
    points: int  # how many to take
    start: int  # unless a tensor gives one for each sample


def _allocate(x: Tensor, lengths: Tensor | None, starts: Tensor | None, options: Options) -> Tensor:
    _clouds.check_cloud(_OP, "x", x, any_dims=True)
    for name, values in ("lengths", lengths), ("start", starts):
        if values is not None:
            checks.integers(_OP, name, values, "x", x, x.shape[:1])
    checks.within(_OP, "count", options.points, 0, checks.MAX_SIZE)
    if options.start and type(size := x.shape[1]) is int and size:
        checks.within(_OP, "start", options.start, 0, size - 1)
    return x.new_empty((x.shape[0], options.points), dtype=torch.int64)


def _check_starts(x: Tensor, lengths: Tensor | None, starts: Tensor | None, start: int) -> None:
    """As far as the host can see them. An empty cloud takes any start."""
    if starts is not None and not starts.is_cpu:
        return
    ends = lengths.tolist() if lengths is not None and lengths.is_cpu else [x.shape[1]] * len(x)
    for first, end in zip(
        [start] * len(x) if starts is None else starts.tolist(), ends, strict=True
    ):
        if end:
            checks.within(_OP, "start", first, 0, end - 1)


def _compute(
    index: Tensor, x: Tensor, lengths: Tensor | None, starts: Tensor | None, options: Options
) -> native.Launch | None:
    lengths = _clouds.readable_lengths(_OP, "lengths", x, lengths)
    starts = None if starts is None else starts.long().contiguous()
    on_host = [values is not None and values.is_cpu for values in (lengths, starts)]
    if any(on_host):
        _check_starts(x, lengths, starts, options.start)
    if not index.numel():
        return None
    launch = native.run(_OP, x, (x, lengths, starts, index), (*on_host, *options))
    return None if any(on_host) else launch  # as those are checked in every call


def _plain(x: Tensor, lengths: Tensor | None, starts: Tensor | None, options: Options) -> Tensor:
    start = options.start if starts is None else starts
    return reference.farthest_points(x, options.points, start=start, lengths=lengths)


_FARTHEST = Op(
    f"{_OP}(Tensor x, Tensor? lengths, Tensor? starts, int count, int start) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
)


def farthest_points(
    x: Tensor, count: int, *, start: int | Lengths = 0, lengths: Lengths = None
) -> Tensor:
    """Take ``count`` points that spread over a cloud: first ``start``, and then always the one that
    is farthest from all those taken. Ties go to the lowest index, and no point is taken twice.

    Past a sample's length come -1, and a sample with a point that is not finite has only those.

    Args:
        x: ``[B, N, D]``.
        count: How many points to take from each sample.
        start: The index of the first, or a list or an integer tensor ``[B]`` of them.
        lengths: How many points of each sample count, as a list or an integer tensor. A length or a
            start out of range raises, or in a tensor on the GPU leaves its sample with -1.

    Returns:
        ``[B, count]``, in int64 and in the order in which the points were taken.

    Example:
        >>> matchops.farthest_points(torch.arange(5.0).view(1, 5, 1), 3)
        tensor([[0, 4, 2]])
    """
    checks.tensor(_OP, "x", x)
    count = checks.count(_OP, "count", count, least=0)
    parsed = _clouds.parse_lengths(_OP, "lengths", lengths, x)
    if isinstance(start, (Tensor, torch.fx.Proxy, list, tuple)):
        starts = _clouds.parse_lengths(_OP, "start", start, x)
        return _FARTHEST(x, parsed, starts, Options(count, 0))
    return _FARTHEST(x, parsed, None, Options(count, checks.count(_OP, "start", start, least=0)))
