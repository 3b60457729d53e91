"""The op behind the stereo pyramids: samples around a position in each pixel's own rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks, native
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.grad_accumulator import accumulator_of, is_plain_backward
from .._runtime.layout import empty_in_layout
from .._runtime.native import Launch
from .._runtime.operator import Op
from .._runtime.replay import replaying
from ..reference._stereo import look_up_rows
from ._levels import MAX_COUNT, MAX_LEVELS
from ._lookup import MAX_RADIUS


class Options(NamedTuple):
    levels: int
    radius: int
    scale: float = 1.0
    channels_last: bool = False  # the layout of the result


class RowLookupFunction(OpFunction):
    """``rows`` is ``[B, H, W, C, D]``, and ``position`` is ``[B, 1, H, W]``."""

    @staticmethod
    def forward(rows: Tensor, position: Tensor, options: Options) -> Tensor:
        return ROW_LOOKUP.forward(rows, position, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows, position, ctx.options = inputs
        save(ctx, rows, position)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        tensors, needed = (grad, *ctx.saved_tensors), ctx.needs_input_grad[:2]
        accumulator = accumulator_of(tensors[1]) if is_plain_backward(tensors) else None
        if accumulator is None:
            return *ROW_LOOKUP_BACKWARD.gradients(*tensors, ctx.options, needed), None
        grads = _backward_onto_sum(accumulator.sum, *tensors, ctx.options, needed)
        if accumulator.sum is None:
            accumulator.sum = grads[0]
        return None, grads[1] if needed[1] else None, None

    @staticmethod
    def jvp(ctx: Any, d_rows: Tensor | None, d_position: Tensor | None, _: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(ROW_LOOKUP, inputs, (d_rows, d_position), ctx.options)

    vmap = classmethod(fold_into_batch)


def check_limits(op: str, entries: int, levels: int, radius: int) -> None:
    checks.within(op, "levels", levels, 1, MAX_LEVELS)
    checks.within(op, "radius", radius, 0, MAX_RADIUS)
    if not torch.compiler.is_dynamo_compiling() and type(entries) is int and entries > MAX_COUNT:
        raise ValueError(f"{op}: a row must have at most {MAX_COUNT} entries, got {entries}")


def _check(op: str, rows: Tensor, position: Tensor, options: Options) -> Sequence[int]:
    """Return the shape of the result."""
    checks.features(op, "rows", rows, "BHWCD")
    checks.sides(op, "rows", rows)
    batch, height, width, channels, entries = rows.shape
    check_limits(op, entries, options.levels, options.radius)
    checks.positions(op, "position", position, "rows", rows)
    checks.shape(op, "position", position, (batch, 1, height, width))
    return batch, options.levels * channels * (2 * options.radius + 1), height, width


def _allocate(rows: Tensor, position: Tensor, options: Options) -> Tensor:
    shape = _check("row_lookup", rows, position, options)
    return empty_in_layout(rows, shape, options.channels_last)


def _compute(out: Tensor, rows: Tensor, position: Tensor, options: Options) -> Launch | None:
    if not rows.numel():
        return native.zero(out)
    return native.run("row_lookup", rows, (rows, position, out), options[:3])


def _plain(rows: Tensor, position: Tensor, options: Options) -> Tensor:
    return look_up_rows(rows, position, *options[:3])


def _allocate_backward(
    grad: Tensor, rows: Tensor, position: Tensor, options: Options, mask: Sequence[bool]
) -> Sequence[Tensor]:
    op = "row_lookup_backward"
    checks.like(op, "grad", grad, "rows", rows, _check(op, rows, position, options))
    return empty_gradients(op, (rows, position), mask)


def _allocate_beside_sum(total: Tensor | None, *args: Any) -> Sequence[Tensor]:
    *others, (for_rows, for_position) = args
    return ROW_LOOKUP_BACKWARD.allocate(*others, (for_rows and total is None, for_position))


def _compute_onto_sum(grads: Sequence[Tensor], total: Tensor | None, *args: Any) -> Launch | None:
    grad, rows, position, options, mask = args
    for_rows, for_position = only_needed(grads, mask)
    if not (rows.numel() and any(mask)):
        return native.zero(*grads)
    add = total is not None
    tensors = rows, position, grad, total if add else for_rows, for_position
    return native.run("row_lookup_backward", rows, tensors, (*options[:3], add))


_ARGUMENTS = (
    "Tensor rows, Tensor position, int levels, int radius, Scalar scale, bool channels_last"
)
ROW_LOOKUP = Op(
    f"row_lookup({_ARGUMENTS}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    RowLookupFunction,
    linear=lambda _: (0,),
)
ROW_LOOKUP_BACKWARD = BackwardOp(
    f"row_lookup_backward(Tensor grad, {_ARGUMENTS}, bool[2] output_mask) -> (Tensor, Tensor)",
    Options,
    _allocate_backward,
    lambda grads, *args: _compute_onto_sum(grads, None, *args),
    ROW_LOOKUP,
)
# The backward op after one more tensor: if that is given, the rows' gradient is added to it.
_backward_onto_sum = replaying(_allocate_beside_sum, _compute_onto_sum, 4)
