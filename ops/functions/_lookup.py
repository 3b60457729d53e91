"""Correlation around given coordinates, and what a pyramid's lookups share with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks, dtypes, native
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.layout import empty_in_layout_of, evenly_spaced
from .._runtime.native import Launch
from .._runtime.operator import Op
from ._border import with_margin, within_margin
from ._levels import MAX_COUNT, MAX_LEVELS

Shape: TypeAlias = tuple[int, int, int, int]

MAX_RADIUS = 2**10


class Options(NamedTuple):
    radius: int
    scale: float


class PyramidOptions(NamedTuple):
    size: tuple[int, int]  # of the finest level
    levels: int
    radius: int
    scale: float
    x_major: bool = False  # whether dx is the slow index of the taps
    channels_last: bool = False  # the layout of the result


class CorrelationLookupFunction(OpFunction):
    """:func:`matchops.correlation_lookup` as a Function."""

    @classmethod
    def apply(
        cls,
        first: Tensor,
        second: Tensor,
        coords: Tensor,
        radius: int = 4,
        scale: float = 1.0,
        padding_mode: str = "zeros",
    ) -> Tensor:
        return cls.run(*_parse(first, second, coords, radius, scale, padding_mode))

    @staticmethod
    def forward(first: Tensor, second: Tensor, coords: Tensor, options: Options) -> Tensor:
        return _LOOKUP.forward(first, second, coords, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, coords, ctx.options = inputs
        save(ctx, first, second, coords)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad[:3]
        return *_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed), None

    @staticmethod
    def jvp(
        ctx: Any, d_first: Tensor | None, d_second: Tensor | None, d_coords: Tensor | None, _: Any
    ) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_LOOKUP, inputs, (d_first, d_second, d_coords), ctx.options)

    vmap = classmethod(fold_into_batch)


def _parse(
    first: Tensor, second: Tensor, coords: Tensor, radius: int, scale: float, padding_mode: str
) -> tuple[Tensor, Tensor, Tensor, Options]:
    op = "correlation_lookup"
    checks.tensor(op, "first", first)
    checks.tensor(op, "second", second)
    checks.tensor(op, "coords", coords)
    radius = checks.count(op, "radius", radius, least=0)
    options = Options(radius, checks.number(op, "scale", scale))
    if is_border(op, padding_mode):
        first, second = dtypes.autocast((first, second), (0, 1))
        _check(op, first, second, coords, options)
        second = with_margin(second, radius)
        coords = within_margin(coords, second, radius)
    return first, second, coords, options


def is_border(op: str, padding_mode: str) -> bool:
    checks.choice(op, "padding_mode", padding_mode, ("zeros", "border"))
    return padding_mode == "border"


def check_maps(op: str, first: Tensor, second: Tensor, dims: str = "BCHW") -> None:
    checks.features(op, "first", first, "BCHW")
    checks.features(op, "second", second, dims)
    checks.like(op, "second", second, "first", first, (*first.shape[:2], *second.shape[2:]))


def check_limits(op: str, first: Tensor, size: Sequence[int], levels: int, radius: int) -> None:
    checks.within(op, "levels", levels, 1, MAX_LEVELS)
    checks.within(op, "radius", radius, 0, MAX_RADIUS)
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
    checks.positions(op, "coords", coords, "first", first)
    checks.shape(op, "coords", coords, (batch, 2, height, width))
    return batch, levels * (2 * radius + 1) ** 2, height, width


def _readable(second: Tensor) -> Tensor:
    """The map as the kernels take it: any strides, as long as the cells are evenly spaced."""
    if evenly_spaced(second.shape[2:], second.stride()[2:], None):
        return second
    return empty_in_layout_of(second, second.shape).copy_(second)


def run_forward(volume: Tensor, inputs: Sequence[Tensor], options: PyramidOptions) -> Launch | None:
    first, second, coords = inputs
    if not (first.numel() and second.numel()):
        return native.zero(volume)
    size, levels, radius, scale, x_major, _ = options
    tensors = first, _readable(second), coords, volume
    return native.run("lookup", first, tensors, (size, levels, radius, scale, x_major))


def run_backward(
    grads: Grads, grad: Tensor, inputs: Sequence[Tensor], options: PyramidOptions
) -> Launch | None:
    """Fill the ``grads`` that are not None."""
    first, second, coords = inputs
    results = [result for result in grads if result is not None]
    if not (results and first.numel() and second.numel()):
        return native.zero(*results)
    size, levels, radius, scale, x_major, _ = options
    tensors = first, _readable(second), coords, grad, *grads
    return native.run("lookup_backward", first, tensors, (size, levels, radius, scale, x_major))


def _check(op: str, first: Tensor, second: Tensor, coords: Tensor, options: Options) -> Shape:
    """Return the shape of the volume."""
    check_maps(op, first, second)
    check_limits(op, first, second.shape[2:], 1, options.radius)
    return volume_shape(op, first, coords, 1, options.radius)


def _as_one_level(second: Tensor, options: Options) -> PyramidOptions:
    return PyramidOptions((second.shape[2], second.shape[3]), 1, options.radius, options.scale)


def _allocate(first: Tensor, second: Tensor, coords: Tensor, options: Options) -> Tensor:
    return empty_in_layout_of(first, _check("correlation_lookup", first, second, coords, options))


def _compute(
    volume: Tensor, first: Tensor, second: Tensor, coords: Tensor, options: Options
) -> Launch | None:
    return run_forward(volume, (first, second, coords), _as_one_level(second, options))


def _plain(first: Tensor, second: Tensor, coords: Tensor, options: Options) -> Tensor:
    return reference.correlation_lookup(first, second, coords, **options._asdict())


def _allocate_backward(
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    coords: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Sequence[Tensor]:
    op = "correlation_lookup_backward"
    checks.like(op, "grad", grad, "first", first, _check(op, first, second, coords, options))
    return empty_gradients(op, (first, second, coords), mask, in_layout=True)


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    coords: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Launch | None:
    inputs = first, second, coords
    return run_backward(only_needed(grads, mask), grad, inputs, _as_one_level(second, options))


_ARGUMENTS = "Tensor first, Tensor second, Tensor coords, int radius, Scalar scale"
_LOOKUP = Op(
    f"correlation_lookup({_ARGUMENTS}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    CorrelationLookupFunction,
    autocast=(0, 1),
    linear=lambda _: (0, 1),
)
_BACKWARD = BackwardOp(
    f"correlation_lookup_backward(Tensor grad, {_ARGUMENTS}, bool[3] output_mask) "
    "-> (Tensor, Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    _LOOKUP,
)


def correlation_lookup(
    first: Tensor,
    second: Tensor,
    coords: Tensor,
    radius: int = 4,
    *,
    scale: float = 1.0,
    padding_mode: str = "zeros",
) -> Tensor:
    """Compare each pixel of ``first`` with a window of ``second`` around a position of its own.

    With ``r = radius``, and samples that are bilinear and zero outside::

        out[b, i * (2 * r + 1) + j] =
            scale * sum_c first[b, c] * sample(second[b, c], x + j - r, y + i - r)

    All three tensors get gradients. At an integer position the derivative is the one from the
    right. A position that is NaN or infinite is outside.

    Args:
        first: ``[B, C, H, W]``.
        second: ``[B, C, H2, W2]``, of any size.
        coords: ``[B, 2, H, W]``: ``(x, y)`` in pixels of ``second``. It has the maps' dtype, or
            float32 if that is a half type.
        radius: Pixels from the middle of the window to its edge.
        scale: A factor, applied before the result is rounded.
        padding_mode: With ``"border"``, a sample outside the map is that at the nearest point of
            its edge, as in ``grid_sample``. Only a NaN position then gives zeros.

    Returns:
        ``[B, (2 * radius + 1) ** 2, H, W]``, channels-last if ``first`` is.

    Example:
        >>> second = torch.tensor([[[[2.0, 4.0, 8.0]]]])
        >>> coords = torch.tensor([1.5, 0.0]).view(1, 2, 1, 1)
        >>> matchops.correlation_lookup(torch.ones(1, 1, 1, 1), second, coords, 1).view(3, 3)[1]
        tensor([3., 6., 4.])
    """
    return _LOOKUP(*_parse(first, second, coords, radius, scale, padding_mode))
