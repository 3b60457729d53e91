"""What the two forms of deformable sampling share: their options, checks and launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._runtime import checks, native
from .._runtime.checks import Size2, pair
from .._runtime.derivatives import only_needed
from .._runtime.geometry import output_size
from .._runtime.layout import evenly_spaced
from .._runtime.native import Launch

Shape: TypeAlias = tuple[int, int, int, int]

OPTIONS_SCHEMA = (
    "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, Scalar offset_scale, "
    "bool softmax, bool remove_center"
)

# The kernels count within a sample in 32 bits.
_MAX_LENGTH, _MAX_COUNT = 2**27, 2**28


class Options(NamedTuple):
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    offset_scale: float
    softmax: bool
    remove_center: bool


def parse_options(
    kernel_size: Size2,
    stride: Size2,
    padding: Size2 | None,
    dilation: Size2,
    offset_scale: float,
    softmax: bool,
    remove_center: bool,
) -> Options:
    """The arguments of :func:`matchops.deform2d` as its ops take them."""
    op = "deform2d"
    (kh, kw), (dh, dw) = pair(op, "kernel_size", kernel_size), pair(op, "dilation", dilation)
    return Options(
        (kh, kw),
        pair(op, "stride", stride),
        (dh * (kh - 1) // 2, dw * (kw - 1) // 2)
        if padding is None
        else pair(op, "padding", padding),
        (dh, dw),
        checks.number(op, "offset_scale", offset_scale),
        checks.flag(op, "softmax", softmax),
        checks.flag(op, "remove_center", remove_center),
    )


def count_points(op: str, kernel_size: Sequence[int], remove_center: bool) -> int:
    """``K``, the number of points that each output pixel samples for each group."""
    taps = kernel_size[0] * kernel_size[1]
    if remove_center and (taps % 2 == 0 or taps == 1):
        raise ValueError(
            f"{op}: kernel_size must be odd and more than 1 for remove_center, "
            f"got {tuple(kernel_size)}"
        )
    return taps - 1 if remove_center else taps


def check_limits(
    op: str,
    size: Sequence[int],
    kernel_size: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    sampled: int,
) -> None:
    """``size`` is ``(H, W, C)``, and ``sampled`` is ``Ho * Wo * K``."""
    height, width, channels = size
    (kh, kw), (pad_h, pad_w), (dh, dw) = kernel_size, padding, dilation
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


def check_value(op: str, value: Tensor, options: Options) -> tuple[Shape, int]:
    """The shape of the output, and ``K``."""
    kernel_size, stride, padding, dilation, offset_scale, _, remove_center = options
    checks.features(op, "value", value, "BHWC")
    batch, height, width, channels = shape = value.shape
    rows, columns = output_size(op, height, width, kernel_size, stride, padding, dilation)
    points = count_points(op, kernel_size, remove_center)
    # Not while tracing with symbols, where each comparison would become a guard.
    if type(rows * columns * channels) is int:
        check_limits(op, shape[1:], kernel_size, padding, dilation, rows * columns * points)
    if type(offset_scale) is float and not math.isfinite(offset_scale):
        raise ValueError(f"{op}: offset_scale must be finite, got {offset_scale}")
    return (batch, rows, columns, channels), points


def check_groups(op: str, channels: int, groups: int) -> None:
    if channels % groups if groups > 0 else channels or groups:
        raise ValueError(
            f"{op}: value must have channels that divide into {groups} groups, got {channels}"
        )


def check_width(op: str, name: str, numbers: int) -> None:
    if type(numbers) is int and numbers > _MAX_LENGTH:
        raise ValueError(
            f"{op}: {name} must have at most {_MAX_LENGTH} numbers a pixel, got {numbers}"
        )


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


def _inputs(value: Tensor, offset: Tensor, weight: Tensor | None) -> Sequence[Tensor | None]:
    """As the kernels take them, with offsets and weights of one dtype. No weight means packed."""
    if weight is None:
        return value.contiguous(), _readable(offset), None
    if weight.dtype != offset.dtype:
        offset, weight = offset.float(), weight.float()
    return value.contiguous(), _readable(offset), _readable(weight)


def run_forward(
    out: Tensor, value: Tensor, offset: Tensor, weight: Tensor | None, groups: int, options: Options
) -> Launch | None:
    if not (value.numel() and out.numel()):
        return native.zero(out)
    return native.run("deform2d", value, (*_inputs(value, offset, weight), out), (groups, *options))


def run_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    value: Tensor,
    offset: Tensor,
    weight: Tensor | None,
    groups: int,
    options: Options,
    mask: Sequence[bool],
) -> Launch | None:
    if not (value.numel() and grad.numel() and any(mask)):
        return native.zero(*grads)
    grad_value, *of_points = only_needed(grads, mask) + (None,) * (weight is None)
    deterministic = grad_value is not None and torch.are_deterministic_algorithms_enabled()
    mixed = weight is not None and weight.dtype != offset.dtype
    written = [t.float() if mixed and t is not None else t for t in of_points]
    tensors = *_inputs(value, offset, weight), grad.contiguous(), grad_value, *written
    launch = native.run("deform2d_backward", value, tensors, (groups, *options, deterministic))
    if not mixed:
        return launch
    for result, wide in zip(of_points, written, strict=True):
        if result is not None and wide is not None:
            result.copy_(wide)
    return None
