"""Deformable sampling with the offsets and weights in one tensor, as a layer predicts them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from .._runtime import checks
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.native import Launch
from .._runtime.operator import Op
from . import _deform2d_launch as launch
from ._deform2d_launch import OPTIONS_SCHEMA, Options, Shape


class PackedOptions(NamedTuple):
    groups: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    offset_scale: float
    softmax: bool
    remove_center: bool

    def without_groups(self) -> Options:
        _, *others = self
        return Options._make(others)


class _Deform2dPackedFunction(OpFunction):
    @staticmethod
    def forward(value: Tensor, offset_mask: Tensor, options: PackedOptions) -> Tensor:
        return _PACKED.forward(value, offset_mask, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        value, offset_mask, ctx.options = inputs
        save(ctx, value, offset_mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad[:2]
        return *_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed), None

    @staticmethod
    def jvp(ctx: Any, d_value: Tensor | None, d_offset_mask: Tensor | None, _: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_PACKED, inputs, (d_value, d_offset_mask), ctx.options)

    vmap = classmethod(fold_into_batch)


def _check(op: str, value: Tensor, offset_mask: Tensor, options: PackedOptions) -> Shape:
    """Return the shape of the output."""
    shape, points = launch.check_value(op, value, options.without_groups())
    checks.positions(op, "offset_mask", offset_mask, "value", value)
    launch.check_groups(op, shape[3], options.groups)
    given, least = tuple(offset_mask.shape), 3 * options.groups * points
    if len(given) != 4 or given[:3] != shape[:3] or given[3] < least:
        raise ValueError(
            f"{op}: offset_mask must have shape ({shape[0]}, {shape[1]}, {shape[2]}, "
            f"{least} or more), got {given}"
        )
    launch.check_width(op, "offset_mask", given[3])
    return shape


def _allocate(value: Tensor, offset_mask: Tensor, options: PackedOptions) -> Tensor:
    return value.new_empty(_check("deform2d", value, offset_mask, options))


def _compute(
    out: Tensor, value: Tensor, offset_mask: Tensor, options: PackedOptions
) -> Launch | None:
    others = options.without_groups()
    return launch.run_forward(out, value, offset_mask, None, options.groups, others)


def _plain(value: Tensor, offset_mask: Tensor, options: PackedOptions) -> Tensor:
    each = *offset_mask.shape[:3], options.groups
    points = launch.count_points("deform2d", options.kernel_size, options.remove_center)
    used = offset_mask[..., : options.groups * 3 * points].reshape(*each, 3 * points)
    offset, weight = used[..., : 2 * points].reshape(*each, points, 2), used[..., 2 * points :]
    return reference.deform2d(value, offset, weight, **options.without_groups()._asdict())


def _allocate_backward(
    grad: Tensor, value: Tensor, offset_mask: Tensor, options: PackedOptions, mask: Sequence[bool]
) -> Sequence[Tensor]:
    op = "deform2d_backward"
    checks.like(op, "grad", grad, "value", value, _check(op, value, offset_mask, options))
    return empty_gradients(op, (value, offset_mask), mask)


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    value: Tensor,
    offset_mask: Tensor,
    options: PackedOptions,
    mask: Sequence[bool],
) -> Launch | None:
    others = options.without_groups()
    return launch.run_backward(grads, grad, value, offset_mask, None, options.groups, others, mask)


_ARGUMENTS = f"Tensor value, Tensor offset_mask, int groups, {OPTIONS_SCHEMA}"
_PACKED = Op(
    f"deform2d_packed({_ARGUMENTS}) -> Tensor",
    PackedOptions,
    _allocate,
    _compute,
    _plain,
    _Deform2dPackedFunction,
    autocast=(0,),
    linear=lambda _: (0,),
)
_BACKWARD = BackwardOp(
    f"deform2d_packed_backward(Tensor grad, {_ARGUMENTS}, bool[2] output_mask) -> (Tensor, Tensor)",
    PackedOptions,
    _allocate_backward,
    _compute_backward,
    _PACKED,
)


def deform2d_packed(value: Tensor, offset_mask: Tensor, groups: int, options: Options) -> Tensor:
    """:func:`matchops.deform2d` with ``offset_mask`` ``[B, Ho, Wo, >= 3 * G * K]``, without a copy.

    Each group has its ``2 * K`` offsets and then its ``K`` weights. What follows the last group is
    ignored, and gets a gradient of zero.
    """
    checks.tensor("deform2d", "value", value)
    checks.tensor("deform2d", "offset_mask", offset_mask)
    groups = checks.count("deform2d", "groups", groups)
    return _PACKED(value, offset_mask, PackedOptions(groups, *options))
