"""Correlation around given coordinates, and what a pyramid's lookups share with it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _checks, _native
from .._layout import empty_in_layout_of, evenly_spaced
from .._native import Launch
from .._operator import Grads, Operator, empty_gradients, only_needed, zero
from ._levels import MAX_COUNT, MAX_LEVELS

Shape: TypeAlias = tuple[int, int, int, int]

_SINGLE = "Tensor first, Tensor second, Tensor coords, int radius, Scalar scale"
GRADIENTS = "bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
_MAX_RADIUS = 2**10


def check_maps(op: str, first: Tensor, second: Tensor, dims: str = "BCHW") -> None:
    _checks.features(op, "first", first, "BCHW")
    _checks.features(op, "second", second, dims)
    _checks.like(op, "second", second, "first", first, (*first.shape[:2], *second.shape[2:]))


def check_limits(op: str, first: Tensor, size: Sequence[int], levels: int, radius: int) -> None:
    _checks.within(op, "levels", levels, 1, MAX_LEVELS)
    _checks.within(op, "radius", radius, 0, _MAX_RADIUS)
    if torch.compiler.is_dynamo_compiling():  # where a symbol passes for an int
        return
    _, channels, height, width = first.shape
    counts = channels, height * width, (size[0] + 2 * radius + 2) * (size[1] + 2 * radius + 2)
    # Not while tracing with symbols, where each comparison would become a guard.
    if type(sum(counts)) is int and max(counts) > MAX_COUNT:
        raise ValueError(
            f"{op}: C, H * W and the cells of second with a border of radius + 1 must be at most "
            f"{MAX_COUNT}, got {counts[0]}, {counts[1]} and {counts[2]}"
        )


def volume_shape(op: str, first: Tensor, coords: Tensor, levels: int, radius: int) -> Shape:
    batch, _, height, width = first.shape
    _checks.positions(op, "coords", coords, "first", first)
    _checks.shape(op, "coords", coords, (batch, 2, height, width))
    return batch, levels * (2 * radius + 1) ** 2, height, width


def _check_single(op: str, first: Tensor, second: Tensor, coords: Tensor, radius: int) -> Shape:
    check_maps(op, first, second)
    check_limits(op, first, second.shape[2:], 1, radius)
    return volume_shape(op, first, coords, 1, radius)


def allocate_gradients(
    op: str, grad: Tensor, inputs: Sequence[Tensor], shape: Shape, mask: Sequence[bool]
) -> tuple[Tensor, ...]:
    _checks.like(op, "grad", grad, "first", inputs[0], shape)
    return empty_gradients(op, inputs, mask, in_layout=True)


def run(
    volume: Tensor,
    inputs: Sequence[Tensor],
    grads: Grads,
    options: Sequence[Any],
    add: Sequence[bool] = (False, False),
) -> Launch | None:
    """Fill ``grads`` from ``volume``, or ``volume`` if there are none. ``add`` says of each map's
    gradient whether to add to it instead."""
    first, second, coords = inputs
    results = [grad for grad in grads if grad is not None] if grads else [volume]
    if not (results and first.numel() and second.numel()):
        return zero(*results)
    if not evenly_spaced(second.shape[2:], second.stride()[2:], None):
        second = empty_in_layout_of(second, second.shape).copy_(second)
    tensors = volume, first, second, coords, *(grads or (None, None, None))
    return _native.run("lookup", first, tensors, (*options, *add))


def _as_one_level(second: Tensor, radius: int, scale: float) -> Sequence[Any]:
    return second.shape[2:], 1, radius, scale, False


class _Lookup(Operator):
    schema = f"correlation_lookup({_SINGLE}) -> Tensor"
    autocast = 0, 1

    @staticmethod
    def allocate(first: Tensor, *rest: Any) -> Tensor:
        return empty_in_layout_of(first, _check_single("correlation_lookup", first, *rest[:3]))

    @staticmethod
    def compute(volume: Tensor, *args: Any) -> Launch | None:
        return run(volume, args[:3], (), _as_one_level(args[1], *args[3:]))

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return only_needed(_LookupBackward.call(grads[0], *args, needed), needed)


class _LookupBackward(Operator):
    schema = f"correlation_lookup_backward(Tensor grad, {_SINGLE}, {GRADIENTS}"

    @staticmethod
    def allocate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        op = "correlation_lookup_backward"
        return allocate_gradients(op, grad, args[:3], _check_single(op, *args[:4]), args[-1])

    @staticmethod
    def compute(outputs: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
        options = _as_one_level(args[1], *args[3:5])
        return run(grad, args[:3], only_needed(outputs, args[-1]), options)


_lookup_op = _Lookup.call


def correlation_lookup(
    first: Tensor, second: Tensor, coords: Tensor, radius: int = 4, *, scale: float = 1.0
) -> Tensor:
    """Compare each pixel of ``first`` with a window of ``second`` around a position of its own.

    With ``r = radius``, and samples that are bilinear and zero outside::

        out[b, i * (2 * r + 1) + j] =
            scale * sum_c first[b, c] * sample(second[b, c], x + j - r, y + i - r)

    All three tensors get gradients, but no second derivatives. At an integer position the
    derivative is the one from the right. A position that is NaN or infinite is outside.

    Args:
        first: ``[B, C, H, W]``.
        second: ``[B, C, H2, W2]``, of any size.
        coords: ``[B, 2, H, W]``: ``(x, y)`` in pixels of ``second``. It has the maps' dtype, or
            float32 if that is a half type.
        radius: Pixels from the middle of the window to its edge.
        scale: A factor, applied before the result is rounded.

    Returns:
        ``[B, (2 * radius + 1) ** 2, H, W]``, channels-last if ``first`` is.

    Example:
        >>> second = torch.tensor([[[[2.0, 4.0, 8.0]]]])
        >>> coords = torch.tensor([1.5, 0.0]).view(1, 2, 1, 1)
        >>> matchops.correlation_lookup(torch.ones(1, 1, 1, 1), second, coords, 1).view(3, 3)[1]
        tensor([3., 6., 4.])
    """
    op = "correlation_lookup"
    _checks.tensor(op, "first", first)
    _checks.tensor(op, "second", second)
    _checks.tensor(op, "coords", coords)
    radius = _checks.count(op, "radius", radius, least=0)
    return _lookup_op(first, second, coords, radius, _checks.number(op, "scale", scale))
