"""Many lookups in all levels of one pair of maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _dispatch
from .._layout import empty_in_layout, is_channels_last
from .._native import Launch
from .._operator import Grads, Operator, autocast_features, only_needed
from .._replay import replaying
from .._totals import collecting, total_of
from ._levels import check_cells, levels_op
from ._lookup import (
    GRADIENTS,
    Shape,
    allocate_gradients,
    check_limits,
    check_maps,
    run,
    volume_shape,
)

# `second` is [B, C, S], the levels flattened one after another, and `size` is that of the first.
_PYRAMID = (
    "Tensor first, Tensor second, Tensor coords, SymInt[2] size, int levels, int radius, "
    "Scalar scale, bool x_major, bool channels_last"
)


def _check_pyramid(op: str, first: Tensor, second: Tensor, coords: Tensor, *options: Any) -> Shape:
    size, levels, radius = options[:3]
    check_maps(op, first, second, "BCS")
    _checks.size(op, "size", size, least=0)
    check_limits(op, first, size, levels, radius)
    check_cells(op, "second", second, size, levels)
    return volume_shape(op, first, coords, levels, radius)


class _Pyramid(Operator):
    schema = f"correlation_pyramid({_PYRAMID}) -> Tensor"
    autocast = 0, 1

    @staticmethod
    def allocate(first: Tensor, *rest: Any) -> Tensor:
        return empty_in_layout(first, _check_pyramid("CorrelationPyramid", first, *rest), rest[-1])

    @staticmethod
    def compute(volume: Tensor, *args: Any) -> Launch | None:
        return run(volume, args[:3], (), args[3:-1])

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return _gradients(needed, grads[0], *args)


class _PyramidBackward(Operator):
    schema = f"correlation_pyramid_backward(Tensor grad, {_PYRAMID}, {GRADIENTS}"

    @staticmethod
    def allocate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        op = "correlation_pyramid_backward"
        return allocate_gradients(op, grad, args[:3], _check_pyramid(op, *args), args[-1])

    @staticmethod
    def compute(outputs: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
        return run(grad, args[:3], only_needed(outputs, args[-1]), args[3:-2])


pyramid_op, pyramid_backward_op = _Pyramid.call, _PyramidBackward.call


def _allocate_rest(first_sum: Tensor | None, second_sum: Tensor | None, *args: Any) -> Grads:
    first, second, coords = args[-1]
    mask = first and first_sum is None, second and second_sum is None, coords
    return _PyramidBackward.allocate(*args[:-1], mask)


def _compute_onto(
    outputs: Sequence[Tensor],
    first_sum: Tensor | None,
    second_sum: Tensor | None,
    grad: Tensor,
    *args: Any,
) -> Launch | None:
    add = first_sum is not None, second_sum is not None
    first, second, coords = only_needed(outputs, args[-1])
    grads = first_sum if add[0] else first, second_sum if add[1] else second, coords
    return run(grad, args[:3], grads, args[3:-2], add)


# The backward op after two more tensors: where one is given, that map's gradient is added to it.
_backward_onto = replaying(_allocate_rest, _compute_onto, 6)


def _gradients(needed: Sequence[bool], grad: Tensor, *args: Any) -> Grads:
    """None for a map whose gradient went into its total."""
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or not _dispatch.is_plain((grad, *args[:3]))
    ):
        return only_needed(pyramid_backward_op(grad, *args, needed), needed)
    totals = total_of(args[0]), total_of(args[1])
    sums = [total.sum if total else None for total in totals]
    grads = list(only_needed(_backward_onto(*sums, grad, *args, needed), needed))
    for index, total in enumerate(totals):
        if total:
            if total.sum is None:
                total.sum = grads[index]
            grads[index] = None
    return tuple(grads)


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
        check_maps(op, first, second)
        size = second.shape[2], second.shape[3]
        check_limits(op, first, size, levels, radius)
        self._options = size, levels, radius, _checks.number(op, "scale", scale)
        self._channels_last = is_channels_last(first)
        self._first = collecting(first.clone(memory_format=torch.channels_last))
        self._cells = collecting(levels_op(second, levels))

    def __call__(self, coords: Tensor) -> Tensor:
        return look_up(self, coords, False, self._channels_last)


def look_up(
    pyramid: CorrelationPyramid, coords: Tensor, x_major: bool, channels_last: bool
) -> Tensor:
    """``x_major`` is whether dx is the slow index of the taps."""
    _checks.tensor("CorrelationPyramid", "coords", coords)
    return pyramid_op(
        pyramid._first, pyramid._cells, coords, *pyramid._options, x_major, channels_last
    )
