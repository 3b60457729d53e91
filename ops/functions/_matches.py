"""The backward pass of the point-cloud operators that match each point with a single other one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks
from .._runtime.derivatives import BackwardOp, empty_gradients, only_needed, plain_tangent
from .._runtime.function import Tensors
from .._runtime.native import Launch
from ..reference._nearest import matched_distances, mean_both_ways
from . import _clouds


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
    _clouds.check(op, x, y, x_lengths, y_lengths)
    batch, size, _ = x.shape
    each = grad.ndim > 1 and not options.both
    checks.wide(op, "grad", grad, "x", x, (batch, size) if each else (batch,))
    if index.dtype != torch.int64:
        raise TypeError(f"{op}: index must be torch.int64, got {index.dtype}")
    checks.beside(op, "index", index, "x", x)
    checks.shape(op, "index", index, (batch, size + y.shape[1] if options.both else size))
    return empty_gradients(op, (x, y), mask)


def _compute(grads: Sequence[Tensor], grad: Tensor, index: Tensor, *args: Any) -> Launch | None:
    *clouds, options, mask = args
    others = grad, index.contiguous(), *only_needed(grads, mask)
    return _clouds.run("match_gradient", "match_gradient", clouds, others, options)


MATCH_GRADIENT = _MatchGradient(
    f"match_gradient(Tensor grad, Tensor index, {_clouds.SCHEMA}, bool squared, bool both, "
    "bool[2] output_mask) -> (Tensor, Tensor)",
    MatchOptions,
    _allocate,
    _compute,
    saved=1,
)
