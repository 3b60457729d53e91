"""The levels of a pyramid: a map and its halvings, flattened one after another.

They are linear in the map, so this op and its transpose are each other's backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks, native
from .._runtime.derivatives import forward_mode, pull_back
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.layout import empty_in_layout
from .._runtime.native import Launch
from .._runtime.operator import Op
from ..reference._lookup import halvings

MAX_LEVELS, MAX_COUNT = 16, 2**26  # the kernels count within a sample in 32 bits


class Options(NamedTuple):
    levels: int


class BackwardOptions(NamedTuple):
    size: tuple[int, int]  # of the finest level
    levels: int


class _LinearFunction(OpFunction):
    @classmethod
    def forward(cls, tensor: Tensor, options: Any) -> Tensor:
        return cls.op.forward(tensor, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensor, ctx.options = inputs
        ctx.shape = tensor.shape
        save(ctx)

    @classmethod
    def jvp(cls, ctx: Any, d_tensor: Tensor, _: Any) -> Tensor:
        with forward_mode(ctx):
            return cls.op(d_tensor, ctx.options)

    vmap = classmethod(fold_into_batch)


class _LevelsFunction(_LinearFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        options = BackwardOptions((ctx.shape[2], ctx.shape[3]), ctx.options.levels)
        return None if grad is None else _BACKWARD(grad, options), None


class _LevelsBackwardFunction(_LinearFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        return None if grad is None else flattened_levels(grad, ctx.options.levels), None


def _sizes(size: Sequence[int], levels: int) -> list[tuple[int, int]]:
    return [(size[0] // 2**level, size[1] // 2**level) for level in range(levels)]


def _count_cells(size: Sequence[int], levels: int) -> int:
    return sum(height * width for height, width in _sizes(size, levels))


def check_cells(op: str, name: str, cells: Tensor, size: Sequence[int], levels: int) -> None:
    count = _count_cells(size, levels)
    # Symbols for the two would be equal, but in ways that a compiler cannot prove.
    if type(count) is int and cells.shape[2] != count:
        raise ValueError(f"{op}: {name} must have {count} cells, got {cells.shape[2]}")


def _check_limits(op: str, channels: int, size: Sequence[int], levels: int) -> None:
    checks.within(op, "levels", levels, 1, MAX_LEVELS)
    counts = channels, size[0] * size[1]
    if type(sum(counts)) is int and max(counts) > MAX_COUNT:
        raise ValueError(
            f"{op}: C and H * W must be at most {MAX_COUNT}, got {counts[0]} and {counts[1]}"
        )


def _run(kernel: str, finest: Tensor, cells: Tensor, levels: int) -> Launch | None:
    if not finest.numel():
        return None
    return native.run(kernel, finest, (finest, cells), (levels,))


def _allocate(second: Tensor, options: Options) -> Tensor:
    checks.features("pyramid_levels", "second", second, "BCHW")
    batch, channels, *size = second.shape
    _check_limits("pyramid_levels", channels, size, options.levels)
    return empty_in_layout(second, (batch, channels, _count_cells(size, options.levels)), True)


def _compute(cells: Tensor, second: Tensor, options: Options) -> Launch | None:
    return _run("lookup_pool", second, cells, options.levels)


def _plain(second: Tensor, options: Options) -> Tensor:
    return torch.cat([level.flatten(2) for level in halvings(second, options.levels)], 2)


def _allocate_backward(grad: Tensor, options: BackwardOptions) -> Tensor:
    op, (size, levels) = "pyramid_levels_backward", options
    checks.features(op, "grad", grad, "BCS")
    checks.size(op, "size", size, least=0)
    _check_limits(op, grad.shape[1], size, levels)
    check_cells(op, "grad", grad, size, levels)
    return empty_in_layout(grad, (*grad.shape[:2], *size), True)


def _compute_backward(out: Tensor, grad: Tensor, options: BackwardOptions) -> Launch | None:
    return _run("lookup_pool_backward", out, grad, options.levels)


def _plain_backward(grad: Tensor, options: BackwardOptions) -> Tensor:
    inputs = grad.new_zeros(*grad.shape[:2], *options.size), Options(options.levels)
    return pull_back(_plain, inputs, [0])[1](grad)[0]


_LEVELS = Op(
    "pyramid_levels(Tensor second, int levels) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    _LevelsFunction,
)
_BACKWARD = Op(
    "pyramid_levels_backward(Tensor grad, SymInt[2] size, int levels) -> Tensor",
    BackwardOptions,
    _allocate_backward,
    _compute_backward,
    _plain_backward,
    _LevelsBackwardFunction,
)


def flattened_levels(second: Tensor, levels: int) -> Tensor:
    """``[B, C, S]``, with the channels side by side in memory."""
    return _LEVELS(second, Options(levels))


def unflattened_levels(cells: Tensor, size: Sequence[int], levels: int) -> list[Tensor]:
    """Each level of those cells as ``[B, C, H, W]``."""
    sizes = _sizes(size, levels)
    parts = cells.split([height * width for height, width in sizes], 2)
    return [part.reshape(*cells.shape[:2], *size) for part, size in zip(parts, sizes, strict=True)]
