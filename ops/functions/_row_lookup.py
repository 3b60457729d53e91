"""The op behind the stereo pyramids: samples around a position in each pixel's own rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks, native
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.grad_accumulator import defer
from .._runtime.layout import empty_in_layout
from .._runtime.native import Launch
from .._runtime.operator import Op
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
        inputs = ctx.saved_tensors
        needed = defer(_add_up, grad, inputs, ctx.options, ctx.needs_input_grad[:2])
        return *ROW_LOOKUP_BACKWARD.gradients(grad, *inputs, ctx.options, needed), None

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


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    rows: Tensor,
    position: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Launch | None:
    if not (rows.numel() and any(mask)):
        return native.zero(*grads)
    tensors = rows, position, grad, *only_needed(grads, mask)
    return native.run("row_lookup_backward", rows, tensors, options[:3])


def _add_up(
    maps: list[Tensor],
    sums: list[Tensor | None],
    lookups: list[Tensor],
    options: Options,
    add: bool,
) -> None:
    native.run("row_lookup_sum", maps[0], (*sums, *lookups), (*options[:3], add), len(lookups))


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
    _compute_backward,
    ROW_LOOKUP,
)
