"""The backward pass of the point-cloud operators that match each point with a single other one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime import checks
from .._runtime.derivatives import BackwardOp, empty_gradients, only_needed, plain_tangent
from .._runtime.dtypes import widened
from .._runtime.function import Tensors
from .._runtime.native import Launch
from ..reference._nearest import matched_distances, mean_both_ways
from . import _clouds, _knn


class MatchOptions(NamedTuple):
    squared: bool
    both: bool = False  # whether the points of y have matches too


def distances(index: Tensor, clouds: Sequence[Any], options: MatchOptions, total: bool) -> Tensor:
    """The forward pass for a given matching, in plain PyTorch and in O(N + M) memory."""
    if options.both:
        return mean_both_ways(index, *clouds, squared=options.squared)
    each = matched_distances(index, *clouds, squared=options.squared)
    return each.sum(1) if total else each


def tangent(
    index: Tensor, clouds: Tensors, tangents: Tensors, options: MatchOptions, total: bool = False
) -> Tensor:
    return plain_tangent(lambda *at: distances(index, at, options, total), clouds, tangents)


def both_ways(clouds: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The clouds and their lengths, once from x to y and once from y to x."""
    x, y, x_lengths, y_lengths = clouds
    return clouds, (y, x, y_lengths, x_lengths)


def matched(index: Tensor) -> Tensor:
    """``[B]``: what a sum over the matches is divided by for their mean."""
    return (index >= 0).sum(1).clamp_min(1)


class _MatchGradient(BackwardOp):
    """``index`` is ``[B, N]``, and ``grad`` that of those distances or of their total. With
    ``both`` it is ``[B, N + M]``, and ``grad`` is that of the sum of the two clouds' means."""

    def primal(self, leading: Sequence[Any], inputs: Tensors, options: MatchOptions) -> Tensor:
        grad, index = leading
        return distances(index, inputs, options, grad.ndim == 1)

    def tangent(
        self, leading: Sequence[Any], inputs: Tensors, tangents: Tensors, options: MatchOptions
    ) -> Tensor:
        grad, index = leading
        return tangent(index, inputs, tangents, options, grad.ndim == 1)


def _allocate(grad: Tensor, index: Tensor, *args: Any) -> Sequence[Tensor]:
    op, (x, y, x_lengths, y_lengths, options, mask) = "match_gradient", args
    _clouds.check(op, x, y, x_lengths, y_lengths, any_dims=True)
    batch, size, _ = x.shape
    each = grad.ndim > 1 and not options.both
    checks.wide(op, "grad", grad, "x", x, (batch, size) if each else (batch,))
    checks.indices(op, "index", index, "x", x)
    checks.shape(op, "index", index, (batch, size + y.shape[1] if options.both else size))
    return empty_gradients(op, (x, y), mask)


def _compute(grads: Sequence[Tensor], grad: Tensor, index: Tensor, *args: Any) -> Launch | None:
    *clouds, options, mask = args
    if clouds[0].shape[2] > 3:
        _compute_as_neighbours(only_needed(grads, mask), grad, index, clouds, options)
        return None
    others = grad, index.contiguous(), *only_needed(grads, mask)
    return _clouds.run("match_gradient", "match_gradient", clouds, others, options)


def _compute_as_neighbours(
    grads: Tensors, grad: Tensor, index: Tensor, clouds: Sequence[Any], options: MatchOptions
) -> None:
    """In more than three dimensions a match is a point's one nearest neighbour."""
    op, one = "match_gradient", _knn.Options(1, options.squared)

    def run(results: Tensors, upstream: Tensor, matches: Tensor, way: Sequence[Any]) -> None:
        each = (upstream if upstream.ndim > 1 else upstream[:, None]).expand(matches.shape)
        _knn.find_gradients(op, results, each[..., None], matches[..., None], way, one)

    if not options.both:
        return run(grads, grad, index, clouds)
    there, back = both_ways([*map(widened, clouds[:2]), *clouds[2:]])
    parts = [None if g is None else grad.new_empty(2, *g.shape) for g in grads]
    ours, theirs = index.split([there[0].shape[1], back[0].shape[1]], 1)
    run([None if p is None else p[0] for p in parts], grad / matched(ours), ours, there)
    run([None if p is None else p[1] for p in parts[::-1]], grad / matched(theirs), theirs, back)
    for result, both in zip(grads, parts, strict=True):
        if result is not None and both is not None:
            result.copy_(both.sum(0))


MATCH_GRADIENT = _MatchGradient(
    f"match_gradient(Tensor grad, Tensor index, {_clouds.SCHEMA}, bool squared, bool both, "
    "bool[2] output_mask) -> (Tensor, Tensor)",
    MatchOptions,
    _allocate,
    _compute,
    saved=1,
)
