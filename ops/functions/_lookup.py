"""Correlation around given coordinates, in one map or in a pyramid."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from .. import _checks, _native
from .._dtypes import promoted
from .._layout import empty_in_layout, empty_in_layout_of, evenly_spaced, is_channels_last
from .._native import Launch
from .._operator import Grads, Operator, autocast_features, empty_gradients, only_needed, zero

_Shape: TypeAlias = tuple[int, int, int, int]

_SINGLE = "Tensor first, Tensor second, Tensor coords, int radius, Scalar scale"
# `second` is [B, C, S], the levels flattened one after another, and `size` is that of the first.
_PYRAMID = (
    "Tensor first, Tensor second, Tensor coords, SymInt[2] size, int levels, int radius, "
    "Scalar scale, bool x_major, bool channels_last"
)
_GRADIENTS = "bool[3] output_mask) -> (Tensor, Tensor, Tensor)"

# The kernels count within a sample in 32 bits.
_MAX_LEVELS, _MAX_RADIUS, _MAX_COUNT = 16, 2**10, 2**26


def _check_maps(op: str, first: Tensor, second: Tensor, dims: str = "BCHW") -> None:
    _checks.features(op, "first", first, "BCHW")
    _checks.features(op, "second", second, dims)
    _checks.like(op, "second", second, "first", first, (*first.shape[:2], *second.shape[2:]))


def _check_limits(op: str, first: Tensor, size: Sequence[int], levels: int, radius: int) -> None:
    _checks.within(op, "levels", levels, 1, _MAX_LEVELS)
    _checks.within(op, "radius", radius, 0, _MAX_RADIUS)
    if torch.compiler.is_dynamo_compiling():  # where a symbol passes for an int
        return
    _, channels, height, width = first.shape
    counts = channels, height * width, (size[0] + 2 * radius + 2) * (size[1] + 2 * radius + 2)
    # Not while tracing with symbols, where each comparison would become a guard.
    if type(sum(counts)) is int and max(counts) > _MAX_COUNT:
        raise ValueError(
            f"{op}: C, H * W and the cells of second with a border of radius + 1 must be at most "
            f"{_MAX_COUNT}, got {counts[0]}, {counts[1]} and {counts[2]}"
        )


def _volume_shape(op: str, first: Tensor, coords: Tensor, levels: int, radius: int) -> _Shape:
    batch, _, height, width = first.shape
    _checks.positions(op, "coords", coords, "first", first)
    _checks.shape(op, "coords", coords, (batch, 2, height, width))
    return batch, levels * (2 * radius + 1) ** 2, height, width


def _check_single(op: str, first: Tensor, second: Tensor, coords: Tensor, radius: int) -> _Shape:
    _check_maps(op, first, second)
    _check_limits(op, first, second.shape[2:], 1, radius)
    return _volume_shape(op, first, coords, 1, radius)


def _check_pyramid(op: str, first: Tensor, second: Tensor, coords: Tensor, *options: Any) -> _Shape:
    size, levels, radius = options[:3]
    _check_maps(op, first, second, "BCS")
    _checks.size(op, "size", size, least=0)
    _check_limits(op, first, size, levels, radius)
    cells = sum((size[0] // 2**level) * (size[1] // 2**level) for level in range(levels))
    # Symbols for the two would be equal, but in ways that a compiler cannot prove.
    if type(cells) is int and second.shape[2] != cells:
        raise ValueError(f"{op}: second must have {cells} cells, got {second.shape[2]}")
    return _volume_shape(op, first, coords, levels, radius)


def _allocate_gradients(
    op: str, grad: Tensor, inputs: Sequence[Tensor], shape: _Shape, mask: Sequence[bool]
) -> tuple[Tensor, ...]:
    _checks.like(op, "grad", grad, "first", inputs[0], shape)
    return empty_gradients(op, inputs, mask, in_layout=True)


def _run(
    volume: Tensor, inputs: Sequence[Tensor], grads: Grads, options: Sequence[Any]
) -> Launch | None:
    """Fill ``grads`` from ``volume``, or ``volume`` if there are none."""
    first, second, coords = inputs
    results = [grad for grad in grads if grad is not None] if grads else [volume]
    if not (results and first.numel() and second.numel()):
        return zero(*results)
    if not evenly_spaced(second.shape[2:], second.stride()[2:], None):
        second = empty_in_layout_of(second, second.shape).copy_(second)
    tensors = volume, first, second, coords, *(grads or (None, None, None))
    return _native.run("lookup", first, tensors, options)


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
        return _run(volume, args[:3], (), _as_one_level(args[1], *args[3:]))

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return only_needed(_LookupBackward.call(grads[0], *args, needed), needed)


class _LookupBackward(Operator):
    schema = f"correlation_lookup_backward(Tensor grad, {_SINGLE}, {_GRADIENTS}"

    @staticmethod
    def allocate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        op = "correlation_lookup_backward"
        return _allocate_gradients(op, grad, args[:3], _check_single(op, *args[:4]), args[-1])

    @staticmethod
    def compute(outputs: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
        options = _as_one_level(args[1], *args[3:5])
        return _run(grad, args[:3], only_needed(outputs, args[-1]), options)


class _Pyramid(Operator):
    schema = f"correlation_pyramid({_PYRAMID}) -> Tensor"
    autocast = 0, 1

    @staticmethod
    def allocate(first: Tensor, *rest: Any) -> Tensor:
        return empty_in_layout(first, _check_pyramid("CorrelationPyramid", first, *rest), rest[-1])

    @staticmethod
    def compute(volume: Tensor, *args: Any) -> Launch | None:
        return _run(volume, args[:3], (), args[3:-1])

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return only_needed(_PyramidBackward.call(grads[0], *args, needed), needed)


class _PyramidBackward(Operator):
    schema = f"correlation_pyramid_backward(Tensor grad, {_PYRAMID}, {_GRADIENTS}"

    @staticmethod
    def allocate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        op = "correlation_pyramid_backward"
        return _allocate_gradients(op, grad, args[:3], _check_pyramid(op, *args), args[-1])

    @staticmethod
    def compute(outputs: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
        return _run(grad, args[:3], only_needed(outputs, args[-1]), args[3:-2])


_lookup_op, pyramid_op, pyramid_backward_op = _Lookup.call, _Pyramid.call, _PyramidBackward.call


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


def _halved(level: Tensor) -> Tensor:
    # avg_pool2d refuses a map without channels, and is compiled again for each parity of its sizes.
    if not torch.compiler.is_compiling() and level.shape[1]:
        return avg_pool2d(level, 2)
    cut = torch.ops.aten.slice  # in torch 2.6, indexing guards on the parity too
    for dim in 2, 3:
        end = level.shape[dim] // 2 * 2
        level = cut(level, dim, 0, end, 2) + cut(level, dim, 1, end, 2)
    return level / 4


def _pooled_cells(second: Tensor, levels: int) -> Tensor:
    """``[B, C, S]`` with the channels side by side. Half types are rounded once a level."""
    cells = [second.flatten(2).mT]
    level = second.to(promoted(second.dtype))
    while len(cells) < levels and level.shape[2] > 1 and level.shape[3] > 1:
        level = _halved(level)
        cells.append(level.flatten(2).mT.to(second.dtype))
    return torch.cat(cells, 1).mT


class CorrelationPyramid:
    """:func:`correlation_lookup` at several scales, for maps that are looked up many times.

    Level ``l`` is ``second`` mean-pooled 2 x 2 ``l`` times, without its odd rows and columns, and
    is looked up at ``coords / 2 ** l``. A level that has no pixels gives zeros. Memory is a copy of
    the maps and a third of ``second``, where an all-pairs volume would take ``(H * W) ** 2``.

    Make one for each pair of maps, and call it with ``coords``. That returns
    ``[B, levels * (2 * radius + 1) ** 2, H, W]``, channels-last if ``first`` is.

    Example:
        >>> first, second = torch.randn(2, 1, 64, 24, 32)
        >>> pyramid = matchops.CorrelationPyramid(first, second, scale=64**-0.5)
        >>> pyramid(24 * torch.rand(1, 2, 24, 32)).shape
        torch.Size([1, 324, 24, 32])
    """

    def __init__(
        self,
        first: Tensor,
        second: Tensor,
        levels: int = 4,
        radius: int = 4,
        *,
        scale: float = 1.0,
    ) -> None:
        op = "CorrelationPyramid"
        _checks.tensor(op, "first", first)
        _checks.tensor(op, "second", second)
        levels = _checks.count(op, "levels", levels)
        radius = _checks.count(op, "radius", radius, least=0)
        first, second = autocast_features(first, second)
        _check_maps(op, first, second)
        size = second.shape[2], second.shape[3]
        _check_limits(op, first, size, levels, radius)
        self._options = size, levels, radius, _checks.number(op, "scale", scale)
        self._channels_last = is_channels_last(first)
        self._first = first.contiguous(memory_format=torch.channels_last)
        self._cells = _pooled_cells(second.contiguous(memory_format=torch.channels_last), levels)

    def __call__(self, coords: Tensor) -> Tensor:
        return look_up(self, coords, False, self._channels_last)


def look_up(pyramid: CorrelationPyramid, coords: Tensor, *layout: bool) -> Tensor:
    """``layout`` is whether dx is the slow index of the taps, and whether channels come last."""
    _checks.tensor("CorrelationPyramid", "coords", coords)
    return pyramid_op(pyramid._first, pyramid._cells, coords, *pyramid._options, *layout)
