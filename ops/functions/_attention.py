"""Multi-scale deformable attention."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks, native
from .._runtime.checks import LevelShapes
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.layout import evenly_spaced
from .._runtime.native import Launch
from .._runtime.operator import Op
from ..reference._attention import levels_as_list

_NAME = "deform_attention"
# The kernels count within a sample in 32 bits, and a side must be exact in float32.
_MAX_SIDE, _MAX_COUNT = 2**22, 2**27
_MAX_UNEVEN_LEVELS = 8  # the kernels hold their numbers of points in their arguments


class Options(NamedTuple):
    level_sizes: tuple[int, ...]  # H, W, H, W, ...; empty if the levels' shapes are a tensor
    softmax: bool
    level_points: tuple[int, ...] = ()  # empty if the tensors have a dimension for the levels


class DeformAttentionFunction(OpFunction):
    """:func:`matchops.deform_attention` as a Function."""

    @classmethod
    def apply(
        cls,
        value: Tensor,
        level_shapes: LevelShapes,
        location: Tensor,
        weight: Tensor,
        softmax: bool = False,
        level_points: Sequence[int] | None = None,
    ) -> Tensor:
        return cls.run(*parse(_NAME, value, level_shapes, location, weight, softmax, level_points))

    @staticmethod
    def forward(
        value: Tensor, location: Tensor, weight: Tensor, shapes: Tensor | None, options: Options
    ) -> Tensor:
        return _ATTENTION.forward(value, location, weight, shapes, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        value, location, weight, shapes, ctx.options = inputs
        save(ctx, value, location, weight, shapes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad[:3]
        return (
            *ATTENTION_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed),
            None,
            None,
        )

    @staticmethod
    def jvp(
        ctx: Any,
        d_value: Tensor | None,
        d_location: Tensor | None,
        d_weight: Tensor | None,
        *_: Any,
    ) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_ATTENTION, inputs, (d_value, d_location, d_weight), ctx.options)

    vmap = classmethod(fold_into_batch)


def parse_levels(op: str, level_shapes: Any) -> tuple[Tensor | None, tuple[int, ...]]:
    """``level_shapes`` and ``level_sizes``, as the op takes them."""
    if isinstance(level_shapes, (Tensor, torch.fx.Proxy)):
        return level_shapes, ()  # type: ignore[return-value]
    sizes: tuple[Any, ...] = ()
    for pair in level_shapes if isinstance(level_shapes, (list, tuple)) else [None]:
        height, width = pair if isinstance(pair, (list, tuple)) and len(pair) == 2 else (None, None)
        if type(height) is not int or type(width) is not int:
            if not (checks.is_integer(height) and checks.is_integer(width)):
                raise TypeError(
                    f"{op}: level_shapes must be a list of (H, W) in ints, or a tensor, "
                    f"got {level_shapes!r}"
                )
            height, width = (n if isinstance(n, (torch.SymInt, Tensor)) else int(n) for n in pair)
        sizes += height, width
    return None, sizes


def _parse_points(op: str, points: Any) -> tuple[int, ...]:
    if points is None:
        return ()
    if not (isinstance(points, (list, tuple)) and points):
        raise TypeError(f"{op}: level_points must be a list of ints, got {points!r}")
    return tuple(checks.count(op, "level_points", count) for count in points)


def parse(
    op: str,
    value: Tensor,
    levels: LevelShapes,
    location: Tensor,
    weight: Tensor,
    softmax: bool,
    level_points: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Options]:
    checks.tensor(op, "value", value)
    checks.tensor(op, "location", location)
    checks.tensor(op, "weight", weight)
    shapes, sizes = parse_levels(op, levels)
    options = Options(sizes, checks.flag(op, "softmax", softmax), _parse_points(op, level_points))
    return value, location, weight, shapes, options


def _pairs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def _check_sizes(
    op: str, sizes: Sequence[int], value: Tensor, weight: Tensor, options: Options
) -> None:
    cells, levels = value.shape[1], len(options.level_points) or weight.shape[3]
    if len(sizes) != 2 * levels:
        like = "level_points" if options.level_points else "location"
        raise ValueError(
            f"{op}: level_shapes must have {levels} levels like {like}, got {len(sizes) / 2:g}"
        )
    pairs = _pairs(sizes)
    total = sum(height * width for height, width in pairs)
    # Not while tracing with symbols, where each comparison would become a guard.
    if type(total + cells) is not int:
        return
    if not all(0 <= size <= _MAX_SIDE for size in sizes):
        raise ValueError(f"{op}: level_shapes must be from 0 to {_MAX_SIDE}, got {pairs}")
    if total != cells:
        raise ValueError(
            f"{op}: level_shapes must add up to the {cells} cells of value, got {pairs}, "
            f"which is {total}"
        )


def _check_points(op: str, counts: Sequence[int]) -> None:
    if min(counts) < 1:
        raise ValueError(f"{op}: level_points must be positive, got {list(counts)}")
    if len(counts) > _MAX_UNEVEN_LEVELS and min(counts) != max(counts):
        raise ValueError(
            f"{op}: level_points may differ among at most {_MAX_UNEVEN_LEVELS} levels, "
            f"got {len(counts)}"
        )


def _check(op: str, inputs: Sequence[Any], options: Options) -> Sequence[int]:
    """Return the shape of the output."""
    (value, location, weight, shapes), sizes = inputs, options.level_sizes
    checks.features(op, "value", value, "BSMD")
    checks.positions(op, "location", location, "value", value)
    checks.positions(op, "weight", weight, "value", value)
    batch, cells, heads, depth = value.shape
    if options.level_points:
        _check_points(op, options.level_points)
        count, points = len(options.level_points), max(options.level_points)
        queries: Any = location.shape[1] if location.ndim == 5 else "Q"
        each: tuple[Any, ...] = batch, queries, heads, sum(options.level_points)
    else:
        free: Any = "QLP" if location.ndim != 6 else (location.shape[1], *location.shape[3:5])
        queries, count, points = free
        each = batch, queries, heads, count, points
    checks.shape(op, "location", location, (*each, 2))
    checks.shape(op, "weight", weight, each)
    counts = cells, heads * depth, queries * count * points, 2 * heads * count * points
    if type(sum(counts)) is int and max(counts) > _MAX_COUNT:
        raise ValueError(
            f"{op}: S, M * D, Q * L * P and 2 * M * L * P must be at most {_MAX_COUNT}, "
            f"got {counts}"
        )
    if shapes is None:
        _check_sizes(op, sizes, value, weight, options)
    elif sizes:
        raise ValueError(f"{op}: level_sizes must be empty beside level_shapes, got {list(sizes)}")
    else:
        checks.integers(op, "level_shapes", shapes, "value", value, (count, 2))
    return batch, queries, heads * depth


def _readable(points: Tensor, run: int) -> Tensor:
    """Locations or weights as the kernels take them: any stride between queries and between heads,
    and each ``run`` of numbers aligned."""
    shape, strides = points.shape, points.stride()
    outer = [stride for size, stride in zip(shape[:3], strides[:3], strict=True) if size > 1]
    readable = (
        evenly_spaced(shape[:2], strides[:2], None)
        and evenly_spaced(shape[3:], strides[3:], 1)
        and (points.is_contiguous() or max(outer) <= _MAX_COUNT)
        and not any(step % run for step in (*outer, points.data_ptr() // points.itemsize))
    )
    return points if readable else points.clone(memory_format=torch.contiguous_format)


def _run(
    op: str,
    kernel: str,
    inputs: Sequence[Any],
    grad: Sequence[Tensor],
    results: Grads,
    options: Options,
    *flags: bool,
) -> Launch | None:
    """Fill the ``results`` that are not None. ``grad`` is empty in forward."""
    (value, location, weight, shapes), (sizes, *others) = inputs, options
    on_host = shapes is not None and shapes.is_cpu
    if on_host:
        sizes, shapes = shapes.flatten().tolist(), None
        _check_sizes(op, sizes, value, weight, options)
    wanted = [result for result in results if result is not None]
    if not (wanted and value.numel() and weight.numel()):
        return native.zero(*wanted)
    inputs = value.contiguous(), _readable(location, 2), _readable(weight, 1)
    shapes = None if shapes is None else shapes.long().contiguous()
    launch = native.run(kernel, value, (*inputs, shapes, *grad, *results), (sizes, *others, *flags))
    return None if on_host else launch


def _allocate(
    value: Tensor, location: Tensor, weight: Tensor, shapes: Tensor | None, options: Options
) -> Tensor:
    return value.new_empty(_check(_NAME, (value, location, weight, shapes), options))


def _compute(out: Tensor, *args: Any) -> Launch | None:
    *inputs, options = args
    return _run(_NAME, "attention", inputs, (), (out,), options)


def _plain(
    value: Tensor, location: Tensor, weight: Tensor, shapes: Tensor | None, options: Options
) -> Tensor:
    levels = _pairs(options.level_sizes) if shapes is None else levels_as_list(shapes)
    _check_sizes(_NAME, [*chain(*levels)], value, weight, options)
    points = options.level_points or None
    return reference.deform_attention(
        value, levels, location, weight, softmax=options.softmax, level_points=points
    )


def _allocate_backward(grad: Tensor, *args: Any) -> Sequence[Tensor]:
    op, (value, location, weight, shapes, options, mask) = "deform_attention_backward", args
    shape = _check(op, (value, location, weight, shapes), options)
    checks.like(op, "grad", grad, "value", value, shape)
    return empty_gradients(op, (value, location, weight), mask)


def _compute_backward(grads: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
    *inputs, options, mask = args
    op, deterministic = "deform_attention_backward", torch.are_deterministic_algorithms_enabled()
    given, wanted = (grad.contiguous(),), only_needed(grads, mask)
    return _run(op, "attention_backward", inputs, given, wanted, options, deterministic)


_ARGUMENTS = (
    "Tensor value, Tensor location, Tensor weight, Tensor? level_shapes, SymInt[] level_sizes, "
    "bool softmax"
)
_LATER = "int[] level_points=[]"
_ATTENTION = Op(
    f"{_NAME}({_ARGUMENTS}, {_LATER}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    DeformAttentionFunction,
    autocast=(0,),
    linear=lambda options: (0,) if options.softmax else (0, 2),
    unbatched={3: "level_shapes"},
)
ATTENTION_BACKWARD = BackwardOp(
    f"deform_attention_backward(Tensor grad, {_ARGUMENTS}, bool[3] output_mask, {_LATER}) "
    "-> (Tensor, Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    _ATTENTION,
)


def deform_attention(
    value: Tensor,
    level_shapes: LevelShapes,
    location: Tensor,
    weight: Tensor,
    *,
    softmax: bool = False,
    level_points: Sequence[int] | None = None,
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from several feature maps.

    With samples that are zero outside, and level ``l`` being ``H`` x ``W``::

        out[b, q, m] = sum_{l, p} weight * sample(level[l][b, :, :, m], x * W - 0.5, y * H - 0.5)

    All three tensors get gradients. A location that is NaN or infinite is outside.

    Args:
        value: ``[B, S, M, D]``: the levels, flattened one after another, in ``M`` heads.
        level_shapes: A list of ``(H, W)``, or an ``[L, 2]`` tensor of integers. Shapes that do not
            add up to ``S`` raise. If they are on the GPU they are never read by the host, and then
            make the results NaN instead.
        location: ``[B, Q, M, L, P, 2]``: ``(x, y)``, from 0 to 1 between a level's edges. It has
            the dtype of ``value``, or float32 if that is a half type.
        weight: ``[B, Q, M, L, P]``, with the same choice of dtypes.
        softmax: Whether the weights are logits, for a softmax over the ``L * P`` points of a head.
        level_points: How many points each level has, where they differ, as in D-FINE. ``location``
            is then ``[B, Q, M, K, 2]`` and ``weight`` ``[B, Q, M, K]``, with the ``K`` points of
            all levels one after another.

    Returns:
        ``[B, Q, M * D]``, with the dtype of ``value``.

    Example:
        >>> value = torch.tensor([2.0, 4.0, 10.0]).view(1, 3, 1, 1)
        >>> middle, ones = torch.full((1, 1, 1, 2, 1, 2), 0.5), torch.ones(1, 1, 1, 2, 1)
        >>> matchops.deform_attention(value, [(1, 2), (1, 1)], middle, ones).item()
        13.0
    """
    return _ATTENTION(*parse(_NAME, value, level_shapes, location, weight, softmax, level_points))
