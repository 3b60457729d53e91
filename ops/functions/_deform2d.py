"""Deformable sampling, with the offsets and weights apart or packed into one tensor."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _checks, _native
from .._checks import Size2
from .._geometry import output_size
from .._layout import evenly_spaced
from .._native import Launch
from .._operator import Grads, Operator, empty_gradients, only_needed, zero

_Options: TypeAlias = Sequence[Any]  # as _OPTIONS declares them
_Shape: TypeAlias = tuple[int, int, int, int]

_OPTIONS = (
    "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, Scalar offset_scale, "
    "bool softmax, bool remove_center"
)

# The kernels count within a sample in 32 bits.
_MAX_LENGTH, _MAX_COUNT = 2**27, 2**28


def count_points(op: str, kernel_size: Sequence[int], remove_center: bool) -> int:
    """``K``, the number of points that each output pixel samples for each group."""
    taps = kernel_size[0] * kernel_size[1]
    if remove_center and (taps % 2 == 0 or taps == 1):
        raise ValueError(
            f"{op}: kernel_size must be odd and more than 1 for remove_center, "
            f"got {tuple(kernel_size)}"
        )
    return taps - 1 if remove_center else taps


def _check_limits(op: str, shape: Sequence[int], options: _Options, sampled: int) -> None:
    _, height, width, channels = shape
    (kh, kw), _, (pad_h, pad_w), (dh, dw) = options[:4]
    if (
        max(height, width, channels, abs(pad_h), abs(pad_w), dh * (kh - 1), dw * (kw - 1))
        > _MAX_LENGTH
    ):
        raise ValueError(
            f"{op}: H, W, C, padding and the dilated kernel must be at most {_MAX_LENGTH}, got "
            f"{(height, width, channels)}, {(pad_h, pad_w)} and {(dh * (kh - 1), dw * (kw - 1))}"
        )
    if max(height * width, sampled) > _MAX_COUNT:
        raise ValueError(
            f"{op}: H * W and Ho * Wo * K must be at most {_MAX_COUNT}, got "
            f"{height * width} and {sampled}"
        )


def _check_value(op: str, value: Tensor, options: _Options) -> tuple[_Shape, int]:
    """The shape of the output, and ``K``."""
    kernel_size, stride, padding, dilation, offset_scale, _, remove_center = options
    _checks.features(op, "value", value, "BHWC")
    batch, height, width, channels = shape = value.shape
    rows, columns = output_size(op, height, width, kernel_size, stride, padding, dilation)
    points = count_points(op, kernel_size, remove_center)
    # Not while tracing with symbols, where each comparison would become a guard.
    if type(rows * columns * channels) is int:
        _check_limits(op, shape, options, rows * columns * points)
    if type(offset_scale) is float and not math.isfinite(offset_scale):
        raise ValueError(f"{op}: offset_scale must be finite, got {offset_scale}")
    return (batch, rows, columns, channels), points


def _check_groups(op: str, channels: int, groups: int) -> None:
    if channels % groups if groups > 0 else channels or groups:
        raise ValueError(
            f"{op}: value must have channels that divide into {groups} groups, got {channels}"
        )


def _check_width(op: str, name: str, numbers: int) -> None:
    if type(numbers) is int and numbers > _MAX_LENGTH:
        raise ValueError(
            f"{op}: {name} must have at most {_MAX_LENGTH} numbers a pixel, got {numbers}"
        )


def _check_apart(
    op: str, value: Tensor, offset: Tensor, weight: Tensor, options: _Options
) -> _Shape:
    shape, points = _check_value(op, value, options)
    _checks.positions(op, "offset", offset, "value", value)
    _checks.positions(op, "weight", weight, "value", value)
    groups: Any = offset.shape[3] if offset.ndim == 6 else "G"
    each = *shape[:3], groups, points
    _checks.shape(op, "offset", offset, (*each, 2))
    _checks.shape(op, "weight", weight, each)
    _check_groups(op, shape[3], groups)
    _check_width(op, "offset", 2 * groups * points)
    return shape


def _check_packed(
    op: str, value: Tensor, offset_mask: Tensor, groups: int, options: _Options
) -> _Shape:
    shape, points = _check_value(op, value, options)
    _checks.positions(op, "offset_mask", offset_mask, "value", value)
    _check_groups(op, shape[3], groups)
    given, least = tuple(offset_mask.shape), 3 * groups * points
    if len(given) != 4 or given[:3] != shape[:3] or given[3] < least:
        raise ValueError(
            f"{op}: offset_mask must have shape ({shape[0]}, {shape[1]}, {shape[2]}, "
            f"{least} or more), got {given}"
        )
    _check_width(op, "offset_mask", given[3])
    return shape


def _allocate_gradients(
    op: str, grad: Tensor, inputs: Sequence[Tensor], shape: _Shape, mask: Sequence[bool]
) -> tuple[Tensor, ...]:
    _checks.like(op, "grad", grad, "value", inputs[0], shape)
    return empty_gradients(op, inputs, mask)


def _readable(points: Tensor) -> Tensor:
    """Offsets or weights as the kernels take them: any stride between pixels and between groups."""
    if points.is_contiguous():
        return points
    shape, strides, inner = points.shape, points.stride(), min(points.ndim - 1, 4)
    readable = (
        evenly_spaced(shape[:3], strides[:3], None)
        and evenly_spaced(shape[inner:], strides[inner:], 1)
        and all(
            stride <= _MAX_LENGTH for size, stride in zip(shape, strides, strict=True) if size > 1
        )
    )
    return points if readable else points.contiguous()


def _run(
    out: Tensor,
    value: Tensor,
    offset: Tensor,
    weight: Tensor | None,
    grads: Grads,
    groups: int,
    options: _Options,
) -> Launch | None:
    """Fill ``grads`` from ``out``, or ``out`` if they are all None. No weight means packed."""
    if weight is not None:
        if weight.dtype != offset.dtype:
            wide = [None if grad is None else grad.float() for grad in grads[1:]]
            _run(out, value, offset.float(), weight.float(), (grads[0], *wide), groups, options)
            for grad, result in zip(grads[1:], wide, strict=True):
                if grad is not None and result is not None:
                    grad.copy_(result)
            return None
        weight = _readable(weight)
    tensors = out, value.contiguous(), _readable(offset), weight, *grads
    deterministic = grads[0] is not None and torch.are_deterministic_algorithms_enabled()
    return _native.run("deform2d", value, tensors, (groups, *options, deterministic))


def _forward(
    out: Tensor,
    value: Tensor,
    offset: Tensor,
    weight: Tensor | None,
    groups: int,
    options: _Options,
) -> Launch | None:
    if not (value.numel() and out.numel()):
        return zero(out)
    return _run(out, value, offset, weight, (None, None, None), groups, options)


def _backward(
    outputs: Sequence[Tensor],
    grad: Tensor,
    value: Tensor,
    offset: Tensor,
    weight: Tensor | None,
    groups: int,
    rest: _Options,
) -> Launch | None:
    if not (value.numel() and grad.numel() and any(rest[-1])):
        return zero(*outputs)
    grads = *only_needed(outputs, rest[-1]), None
    return _run(grad.contiguous(), value, offset, weight, grads[:3], groups, rest[:-1])


class _Deform2d(Operator):
    schema = f"deform2d(Tensor value, Tensor offset, Tensor weight, {_OPTIONS}) -> Tensor"
    autocast = (0,)

    @staticmethod
    def allocate(value: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> Tensor:
        shape = _check_apart("deform2d", value, offset, weight, options)
        return value.new_empty(shape)

    @staticmethod
    def compute(
        out: Tensor, value: Tensor, offset: Tensor, weight: Tensor, *options: Any
    ) -> Launch | None:
        return _forward(out, value, offset, weight, weight.shape[3], options)

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return only_needed(_Deform2dBackward.call(grads[0], *args, needed), needed)


class _Deform2dBackward(Operator):
    schema = (
        f"deform2d_backward(Tensor grad, Tensor value, Tensor offset, Tensor weight, {_OPTIONS}, "
        "bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def allocate(
        grad: Tensor, value: Tensor, offset: Tensor, weight: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        op = "deform2d_backward"
        shape = _check_apart(op, value, offset, weight, rest[:-1])
        return _allocate_gradients(op, grad, (value, offset, weight), shape, rest[-1])

    @staticmethod
    def compute(
        outputs: Sequence[Tensor],
        grad: Tensor,
        value: Tensor,
        offset: Tensor,
        weight: Tensor,
        *rest: Any,
    ) -> Launch | None:
        return _backward(outputs, grad, value, offset, weight, weight.shape[3], rest)


class _Packed(Operator):
    schema = f"deform2d_packed(Tensor value, Tensor offset_mask, int groups, {_OPTIONS}) -> Tensor"
    autocast = (0,)

    @staticmethod
    def allocate(value: Tensor, offset_mask: Tensor, groups: int, *options: Any) -> Tensor:
        shape = _check_packed("deform2d", value, offset_mask, groups, options)
        return value.new_empty(shape)

    @staticmethod
    def compute(
        out: Tensor, value: Tensor, offset_mask: Tensor, groups: int, *options: Any
    ) -> Launch | None:
        return _forward(out, value, offset_mask, None, groups, options)

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return only_needed(_PackedBackward.call(grads[0], *args, needed), needed)


class _PackedBackward(Operator):
    schema = (
        "deform2d_packed_backward(Tensor grad, Tensor value, Tensor offset_mask, int groups, "
        f"{_OPTIONS}, bool[2] output_mask) -> (Tensor, Tensor)"
    )

    @staticmethod
    def allocate(
        grad: Tensor, value: Tensor, offset_mask: Tensor, groups: int, *rest: Any
    ) -> tuple[Tensor, ...]:
        op = "deform2d_backward"
        shape = _check_packed(op, value, offset_mask, groups, rest[:-1])
        return _allocate_gradients(op, grad, (value, offset_mask), shape, rest[-1])

    @staticmethod
    def compute(
        outputs: Sequence[Tensor],
        grad: Tensor,
        value: Tensor,
        offset_mask: Tensor,
        groups: int,
        *rest: Any,
    ) -> Launch | None:
        return _backward(outputs, grad, value, offset_mask, None, groups, rest)


_apart_op, _packed_op = _Deform2d.call, _Packed.call


def parse_options(
    kernel_size: Size2,
    stride: Size2,
    padding: Size2 | None,
    dilation: Size2,
    offset_scale: float,
    softmax: bool,
    remove_center: bool,
) -> _Options:
    """The arguments of :func:`deform2d` as its ops take them."""
    op, pair = "deform2d", _checks.pair
    (kh, kw), (dh, dw) = pair(op, "kernel_size", kernel_size), pair(op, "dilation", dilation)
    return (
        (kh, kw),
        pair(op, "stride", stride),
        (dh * (kh - 1) // 2, dw * (kw - 1) // 2)
        if padding is None
        else pair(op, "padding", padding),
        (dh, dw),
        _checks.number(op, "offset_scale", offset_scale),
        _checks.flag(op, "softmax", softmax),
        _checks.flag(op, "remove_center", remove_center),
    )


def deform2d_packed(value: Tensor, offset_mask: Tensor, groups: int, options: _Options) -> Tensor:
    """:func:`deform2d` with ``offset_mask`` ``[B, Ho, Wo, >= 3 * G * K]``, read where it lies.

    Each group has its ``2 * K`` offsets and then its ``K`` weights. What follows the last group is
    ignored, and gets a gradient of zero.
    """
    _checks.tensor("deform2d", "value", value)
    _checks.tensor("deform2d", "offset_mask", offset_mask)
    return _packed_op(value, offset_mask, _checks.count("deform2d", "groups", groups), *options)


def deform2d(
    value: Tensor,
    offset: Tensor,
    weight: Tensor,
    kernel_size: Size2 = 3,
    *,
    stride: Size2 = 1,
    padding: Size2 | None = None,
    dilation: Size2 = 1,
    offset_scale: float = 1.0,
    softmax: bool = False,
    remove_center: bool = False,
) -> Tensor:
    """Sum bilinear samples around each pixel, at offsets and with weights of its own.

    Point ``k = i * kernel_h + j`` starts from column ``i`` and row ``j`` of the kernel, so x varies
    slowly. With ``c = dilation * (kernel_w - 1) // 2``, and likewise ``Y`` from ``y`` and ``j``::

        X = x * stride - padding + c + offset_scale * (i * dilation - c + offset[b, y, x, g, k, 0])
        out[b, y, x, group g] = sum_k weight[b, y, x, g, k] * sample(value[b, :, :, group g], X, Y)

    Pixel centres are at integers, and ``value`` is zero outside the image, which is also where a
    NaN or infinite position counts. All three tensors get gradients, but no second derivatives. At
    an integer position the derivative is the one from the right. Every size is an int or
    ``(height, width)``.

    Args:
        value: ``[B, H, W, C]`` features, in ``G`` groups of adjacent channels.
        offset: ``[B, Ho, Wo, G, K, 2]``, as ``(x, y)`` in pixels. ``Ho`` and ``Wo`` are those of a
            convolution. It has the dtype of ``value``, or float32 if that is a half type.
        weight: ``[B, Ho, Wo, G, K]``, with the same choice of dtypes.
        kernel_size: The grid of points; ``K`` is its area, less one with ``remove_center``.
        stride: Pixels between outputs.
        padding: As a convolution's. The default is ``c``, which keeps the size for odd kernels.
        dilation: Pixels between the points of the grid.
        offset_scale: Stretches both the grid and the offsets.
        softmax: Whether to take the softmax of ``weight`` over ``K`` first.
        remove_center: Whether to leave out the middle point of an odd kernel.

    Returns:
        ``[B, Ho, Wo, C]``, contiguous and in the dtype of ``value``.

    Example:
        >>> row = torch.tensor([1.0, 2.0, 4.0]).view(1, 1, 3, 1)
        >>> right = torch.tensor([0.5, 0.0]).expand(1, 1, 3, 1, 1, 2)
        >>> matchops.deform2d(row, right, torch.ones(1, 1, 3, 1, 1), 1).flatten().tolist()
        [1.5, 3.0, 2.0]
    """
    _checks.tensor("deform2d", "value", value)
    _checks.tensor("deform2d", "offset", offset)
    _checks.tensor("deform2d", "weight", weight)
    options = kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center
    return _apart_op(value, offset, weight, *parse_options(*options))
