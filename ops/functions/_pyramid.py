"""Many lookups in all levels of one pair of maps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks, dtypes, native, plain_form, private
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.grad_accumulator import accumulating, defer
from .._runtime.layout import channels_last_copy, empty_in_layout, is_channels_last
from .._runtime.native import Launch
from .._runtime.operator import Op
from ..reference._all_pairs import AllPairs
from ..reference._lookup import halvings, look_up_levels
from ._border import with_margin, within_margin
from ._levels import check_cells, flattened_levels, unflattened_levels
from ._lookup import (
    PyramidOptions,
    Shape,
    check_limits,
    check_maps,
    is_border,
    run_backward,
    run_forward,
    volume_shape,
)

_NAME = "CorrelationPyramid"


class CorrelationPyramidFunction(OpFunction):
    """One lookup in a :class:`matchops.CorrelationPyramid` as a Function. ``forward`` gets the
    levels of ``second`` as ``cells``, ``[B, C, S]``, flattened one after another."""

    @classmethod
    def apply(
        cls,
        first: Tensor,
        second: Tensor,
        coords: Tensor,
        levels: int = 4,
        radius: int = 4,
        scale: float = 1.0,
        padding_mode: str = "zeros",
    ) -> Tensor:
        first, second, options = _parse(first, second, levels, radius, scale)
        checks.tensor(_NAME, "coords", coords)
        if is_border(_NAME, padding_mode):
            return _look_up_with_margins(
                first, _with_margins(second, options), coords, options, cls.run
            )
        return cls.run(first, flattened_levels(second, options.levels), coords, options)

    @staticmethod
    def forward(first: Tensor, cells: Tensor, coords: Tensor, options: PyramidOptions) -> Tensor:
        return PYRAMID.forward(first, cells, coords, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, cells, coords, ctx.options = inputs
        save(ctx, first, cells, coords)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        inputs = ctx.saved_tensors
        needed = defer(_add_up, grad, inputs, ctx.options, ctx.needs_input_grad[:3])
        return *PYRAMID_BACKWARD.gradients(grad, *inputs, ctx.options, needed), None

    @staticmethod
    def jvp(
        ctx: Any, d_first: Tensor | None, d_cells: Tensor | None, d_coords: Tensor | None, _: Any
    ) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(PYRAMID, inputs, (d_first, d_cells, d_coords), ctx.options)

    vmap = classmethod(fold_into_batch)


def _parse(
    first: Tensor, second: Tensor, levels: int, radius: int, scale: float
) -> tuple[Tensor, Tensor, PyramidOptions]:
    checks.tensor(_NAME, "first", first)
    checks.tensor(_NAME, "second", second)
    levels = checks.count(_NAME, "levels", levels)
    radius = checks.count(_NAME, "radius", radius, least=0)
    first, second = dtypes.autocast((first, second), (0, 1))
    check_maps(_NAME, first, second)
    size, scale = (second.shape[2], second.shape[3]), checks.number(_NAME, "scale", scale)
    check_limits(_NAME, first, size, levels, radius)
    return (
        first,
        second,
        PyramidOptions(size, levels, radius, scale, False, is_channels_last(first)),
    )


def _check(op: str, first: Tensor, cells: Tensor, coords: Tensor, options: PyramidOptions) -> Shape:
    """Return the shape of the volume."""
    check_maps(op, first, cells, "BCS")
    checks.size(op, "size", options.size, least=0)
    check_limits(op, first, options.size, options.levels, options.radius)
    check_cells(op, "second", cells, options.size, options.levels)
    return volume_shape(op, first, coords, options.levels, options.radius)


def _allocate(first: Tensor, cells: Tensor, coords: Tensor, options: PyramidOptions) -> Tensor:
    shape = _check(_NAME, first, cells, coords, options)
    return empty_in_layout(first, shape, options.channels_last)


def _compute(
    volume: Tensor, first: Tensor, cells: Tensor, coords: Tensor, options: PyramidOptions
) -> Launch | None:
    return run_forward(volume, (first, cells, coords), options)


def _plain(first: Tensor, cells: Tensor, coords: Tensor, options: PyramidOptions) -> Tensor:
    levels = unflattened_levels(cells, options.size, options.levels)
    return look_up_levels(first, levels, coords, options.radius, options.scale, options.x_major)


def _allocate_backward(
    grad: Tensor,
    first: Tensor,
    cells: Tensor,
    coords: Tensor,
    options: PyramidOptions,
    mask: Sequence[bool],
) -> Sequence[Tensor]:
    op = "correlation_pyramid_backward"
    checks.like(op, "grad", grad, "first", first, _check(op, first, cells, coords, options))
    return empty_gradients(op, (first, cells, coords), mask, in_layout=True)


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    first: Tensor,
    cells: Tensor,
    coords: Tensor,
    options: PyramidOptions,
    mask: Sequence[bool],
) -> Launch | None:
    return run_backward(only_needed(grads, mask), grad, (first, cells, coords), options)


_ARGUMENTS = (
    "Tensor first, Tensor second, Tensor coords, SymInt[2] size, int levels, int radius, "
    "Scalar scale, bool x_major, bool channels_last"
)
PYRAMID = Op(
    f"correlation_pyramid({_ARGUMENTS}) -> Tensor",
    PyramidOptions,
    _allocate,
    _compute,
    _plain,
    CorrelationPyramidFunction,
    autocast=(0, 1),
    linear=lambda _: (0, 1),
)
PYRAMID_BACKWARD = BackwardOp(
    f"correlation_pyramid_backward(Tensor grad, {_ARGUMENTS}, bool[3] output_mask) "
    "-> (Tensor, Tensor, Tensor)",
    PyramidOptions,
    _allocate_backward,
    _compute_backward,
    PYRAMID,
)


def _add_up(
    maps: list[Tensor],
    sums: list[Tensor | None],
    lookups: list[Tensor],
    options: PyramidOptions,
    add: bool,
) -> None:
    native.run("lookup_sum", maps[0], (*maps, *sums, *lookups), (*options[:5], add), len(lookups))


def _copy_channels_last(first: Tensor) -> Tensor:
    """On a GPU a planar map goes through our tiled transpose, as torch's copy has no tiles."""
    copy = empty_in_layout(first, first.shape, True)
    in_vectors = first.itemsize < 8 and first.shape[1] * first.itemsize % 16 == 0
    if native.card_of(first) and in_vectors and 0 < first.numel() < 2**31 and first.stride(3) == 1:
        native.run("copy_channels_last", first, (first, copy), ())
        return copy
    return copy.copy_(first)


def _with_margins(second: Tensor, options: PyramidOptions) -> list[Tensor]:
    """Each level for ``padding_mode="border"``, channels-last."""
    levels = halvings(dtypes.widened(second), options.levels)
    padded = (with_margin(level, options.radius).to(second.dtype) for level in levels)
    return list(map(channels_last_copy, padded))


def _look_up_with_margins(
    first: Tensor,
    levels: Sequence[Tensor],
    coords: Tensor,
    options: PyramidOptions,
    run: Callable[..., Tensor],
) -> Tensor:
    """Each level is a pyramid of its own, as each limits the coordinates differently."""
    volume_shape(_NAME, first, coords, options.levels, options.radius)
    volumes = []
    for index, level in enumerate(levels):
        at = within_margin(dtypes.widened(coords) / 2**index, level, options.radius)
        alone = options._replace(size=(level.shape[2], level.shape[3]), levels=1)
        volumes.append(run(first, level.flatten(2), at, alone))
    return torch.cat(volumes, 1)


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

    _all_pairs: AllPairs | None = None  # in place of the cells, where the kernels cannot run
    _with_margins: list[Tensor] | None = None  # in their place for "border"

    def __init__(
        self,
        first: Tensor,
        second: Tensor,
        levels: int = 4,
        radius: int = 4,
        *,
        scale: float = 1.0,
        padding_mode: str = "zeros",
    ) -> None:
        first, second, options = _parse(first, second, levels, radius, scale)
        self._options = options.size, options.levels, options.radius, options.scale
        self._channels_last = options.channels_last
        if is_border(_NAME, padding_mode):
            self._first = channels_last_copy(first)
            self._with_margins = _with_margins(second, options)
        elif not torch.compiler.is_dynamo_compiling() and private.is_plain((first, second)):
            self._first = accumulating(first, _copy_channels_last)
            self._cells = accumulating(flattened_levels(second, options.levels))
        elif plain_form.is_needed(first):
            plain_form.announce(first)
            self._first = first
            self._all_pairs = AllPairs(first, second, options.levels, options.scale)
        else:
            self._first = channels_last_copy(first)
            self._cells = flattened_levels(second, options.levels)

    def __call__(self, coords: Tensor) -> Tensor:
        return look_up(self, coords, False, self._channels_last)


def look_up(
    pyramid: CorrelationPyramid, coords: Tensor, x_major: bool, channels_last: bool
) -> Tensor:
    """``x_major`` is whether dx is the slow index of the taps."""
    checks.tensor(_NAME, "coords", coords)
    first, options = pyramid._first, PyramidOptions(*pyramid._options, x_major, channels_last)
    if pyramid._with_margins is not None:
        return _look_up_with_margins(first, pyramid._with_margins, coords, options, PYRAMID)
    if pyramid._all_pairs is None:
        return PYRAMID(first, pyramid._cells, coords, options)
    volume_shape(_NAME, first, coords, options.levels, options.radius)
    volume = pyramid._all_pairs.look_up(coords, options.radius, x_major)
    return plain_form.in_layout(volume.to(first.dtype), channels_last)
