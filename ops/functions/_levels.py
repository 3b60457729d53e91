"""The levels of a pyramid: a map and its halvings, flattened one after another."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _checks, _native
from .._layout import empty_in_layout
from .._native import Launch
from .._operator import Grads, Operator

MAX_LEVELS, MAX_COUNT = 16, 2**26  # the kernels count within a sample in 32 bits


def _count_cells(size: Sequence[int], levels: int) -> int:
    return sum((size[0] // 2**level) * (size[1] // 2**level) for level in range(levels))


def check_cells(op: str, name: str, cells: Tensor, size: Sequence[int], levels: int) -> None:
    count = _count_cells(size, levels)
    # Symbols for the two would be equal, but in ways that a compiler cannot prove.
    if type(count) is int and cells.shape[2] != count:
        raise ValueError(f"{op}: {name} must have {count} cells, got {cells.shape[2]}")


def _check_limits(op: str, channels: int, size: Sequence[int], levels: int) -> None:
    _checks.within(op, "levels", levels, 1, MAX_LEVELS)
    counts = channels, size[0] * size[1]
    if type(sum(counts)) is int and max(counts) > MAX_COUNT:
        raise ValueError(
            f"{op}: C and H * W must be at most {MAX_COUNT}, got {counts[0]} and {counts[1]}"
        )


def _run(finest: Tensor, cells: Tensor, levels: int, backward: bool) -> Launch | None:
    if not finest.numel():
        return None
    return _native.run("lookup_pool", finest, (finest, cells), (levels, backward))


class _Levels(Operator):
    """``[B, C, S]`` with the channels side by side."""

    schema = "pyramid_levels(Tensor second, int levels) -> Tensor"
    linear = True

    @staticmethod
    def allocate(second: Tensor, levels: int) -> Tensor:
        _checks.features("pyramid_levels", "second", second, "BCHW")
        batch, channels, *size = second.shape
        _check_limits("pyramid_levels", channels, size, levels)
        return empty_in_layout(second, (batch, channels, _count_cells(size, levels)), True)

    @staticmethod
    def compute(cells: Tensor, second: Tensor, levels: int) -> Launch | None:
        return _run(second, cells, levels, False)

    @staticmethod
    def gradients(needed: Any, grads: tuple[Tensor], shape: Sequence[int], levels: int) -> Grads:
        return (_LevelsBackward.call(grads[0], (shape[2], shape[3]), levels),)


class _LevelsBackward(Operator):
    schema = "pyramid_levels_backward(Tensor grad, SymInt[2] size, int levels) -> Tensor"

    @staticmethod
    def allocate(grad: Tensor, size: Sequence[int], levels: int) -> Tensor:
        op = "pyramid_levels_backward"
        _checks.features(op, "grad", grad, "BCS")
        _checks.size(op, "size", size, least=0)
        _check_limits(op, grad.shape[1], size, levels)
        check_cells(op, "grad", grad, size, levels)
        return empty_in_layout(grad, (*grad.shape[:2], *size), True)

    @staticmethod
    def compute(out: Tensor, grad: Tensor, size: Sequence[int], levels: int) -> Launch | None:
        return _run(out, grad, levels, True)


levels_op = _Levels.call
