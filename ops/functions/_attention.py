"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _checks, _native
from .._layout import evenly_spaced
from .._native import Launch
from .._operator import Grads, Operator, empty_gradients, only_needed, zero

LevelShapes: TypeAlias = Tensor | Sequence[Sequence[int]]

# The levels are given by `level_shapes`, or if that is None by `level_sizes`: H, W, H, W, ...
_ARGUMENTS = (
    "Tensor value, Tensor location, Tensor weight, Tensor? level_shapes, SymInt[] level_sizes, "
    "bool softmax"
)

# The kernels count within a sample in 32 bits, and a side must be exact in float32.
_MAX_SIDE, _MAX_COUNT = 2**22, 2**27


def _check_sizes(op: str, sizes: Sequence[int], levels: int, cells: int) -> None:
    if len(sizes) != 2 * levels:
        raise ValueError(
            f"{op}: level_shapes must have {levels} levels like location, got {len(sizes) / 2:g}"
        )
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True))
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


def _check(op: str, value: Tensor, location: Tensor, weight: Tensor, *levels: Any) -> Sequence[int]:
    """Return the shape of the output."""
    shapes, sizes = levels[:2]
    _checks.features(op, "value", value, "BSMD")
    _checks.positions(op, "location", location, "value", value)
    _checks.positions(op, "weight", weight, "value", value)
    batch, cells, heads, depth = value.shape
    free: Any = "QLP" if location.ndim != 6 else (location.shape[1], *location.shape[3:5])
    queries, count, points = free
    each = batch, queries, heads, count, points
    _checks.shape(op, "location", location, (*each, 2))
    _checks.shape(op, "weight", weight, each)
    counts = cells, heads * depth, queries * count * points, 2 * heads * count * points
    if type(sum(counts)) is int and max(counts) > _MAX_COUNT:
        raise ValueError(
            f"{op}: S, M * D, Q * L * P and 2 * M * L * P must be at most {_MAX_COUNT}, "
            f"got {counts}"
        )
    if shapes is None:
        _check_sizes(op, sizes, count, cells)
    elif sizes:
        raise ValueError(f"{op}: level_sizes must be empty beside level_shapes, got {sizes}")
    else:
        _checks.integers(op, "level_shapes", shapes, "value", value, (count, 2))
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


def _run(op: str, out: Tensor, grads: Grads, *args: Any) -> Launch | None:
    """Fill ``grads`` from ``out``, or ``out`` if there are none."""
    value, location, weight, shapes, sizes, softmax = args
    on_host = shapes is not None and shapes.is_cpu
    if on_host:
        sizes, shapes = shapes.flatten().tolist(), None
        _check_sizes(op, sizes, weight.shape[3], value.shape[1])
    results = [grad for grad in grads if grad is not None] if grads else [out]
    if not (results and value.numel() and weight.numel()):
        return zero(*results)
    inputs = value.contiguous(), _readable(location, 2), _readable(weight, 1)
    shapes = None if shapes is None else shapes.long().contiguous()
    tensors = out.contiguous(), *inputs, shapes, *(grads or (None, None, None))
    options = sizes, softmax, torch.are_deterministic_algorithms_enabled()
    launch = _native.run("attention", value, tensors, options)
    return None if on_host else launch


class _Attention(Operator):
    schema = f"deform_attention({_ARGUMENTS}) -> Tensor"
    autocast = (0,)

    @staticmethod
    def allocate(value: Tensor, *rest: Any) -> Tensor:
        return value.new_empty(_check("deform_attention", value, *rest))

    @staticmethod
    def compute(out: Tensor, *args: Any) -> Launch | None:
        return _run("deform_attention", out, (), *args)

    @staticmethod
    def gradients(needed: Sequence[bool], grads: tuple[Tensor], *args: Any) -> Grads:
        return *only_needed(_AttentionBackward.call(grads[0], *args, needed[:3]), needed[:3]), None


class _AttentionBackward(Operator):
    schema = (
        f"deform_attention_backward(Tensor grad, {_ARGUMENTS}, bool[3] output_mask) "
        "-> (Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def allocate(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        op = "deform_attention_backward"
        _checks.like(op, "grad", grad, "value", args[0], _check(op, *args))
        return empty_gradients(op, args[:3], args[-1])

    @staticmethod
    def compute(outputs: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
        return _run("deform_attention_backward", grad, only_needed(outputs, args[-1]), *args[:-1])


_attention_op, attention_backward_op = _Attention.call, _AttentionBackward.call


def parse_levels(op: str, level_shapes: Any) -> tuple[Tensor | None, tuple[int, ...]]:
    """``level_shapes`` and ``level_sizes``, as the op takes them."""
    if isinstance(level_shapes, (Tensor, torch.fx.Proxy)):
        return level_shapes, ()  # type: ignore[return-value]
    sizes: tuple[Any, ...] = ()
    for pair in level_shapes if isinstance(level_shapes, (list, tuple)) else [None]:
        height, width = pair if isinstance(pair, (list, tuple)) and len(pair) == 2 else (None, None)
        if type(height) is not int or type(width) is not int:
            if not (_checks.is_integer(height) and _checks.is_integer(width)):
                raise TypeError(
                    f"{op}: level_shapes must be a list of (H, W) in ints, or a tensor, "
                    f"got {level_shapes!r}"
                )
            height, width = (n if isinstance(n, torch.SymInt) else int(n) for n in pair)
        sizes += height, width
    return None, sizes


def parse(
    op: str, value: Tensor, level_shapes: LevelShapes, location: Tensor, weight: Tensor
) -> tuple[Any, ...]:
    """The op's arguments before ``softmax``."""
    _checks.tensor(op, "value", value)
    _checks.tensor(op, "location", location)
    _checks.tensor(op, "weight", weight)
    return value, location, weight, *parse_levels(op, level_shapes)


def deform_attention(
    value: Tensor,
    level_shapes: LevelShapes,
    location: Tensor,
    weight: Tensor,
    *,
    softmax: bool = False,
) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from several feature maps.

    With samples that are zero outside, and level ``l`` being ``H`` x ``W``::

        out[b, q, m] = sum_{l, p} weight * sample(level[l][b, :, :, m], x * W - 0.5, y * H - 0.5)

    All three tensors get gradients, but no second derivatives. A location that is NaN or infinite
    is outside.

    Args:
        value: ``[B, S, M, D]``: the levels, flattened one after another, in ``M`` heads.
        level_shapes: A list of ``(H, W)``, or an ``[L, 2]`` tensor of integers. Shapes that do not
            add up to ``S`` raise. If they are on the GPU they are never read by the host, and then
            make the results NaN instead.
        location: ``[B, Q, M, L, P, 2]``: ``(x, y)``, from 0 to 1 between a level's edges. It has
            the dtype of ``value``, or float32 if that is a half type.
        weight: ``[B, Q, M, L, P]``, with the same choice of dtypes.
        softmax: Whether the weights are logits, for a softmax over the ``L * P`` points of a head.

    Returns:
        ``[B, Q, M * D]``, with the dtype of ``value``.

    Example:
        >>> value = torch.tensor([2.0, 4.0, 10.0]).view(1, 3, 1, 1)
        >>> middle, ones = torch.full((1, 1, 1, 2, 1, 2), 0.5), torch.ones(1, 1, 1, 2, 1)
        >>> matchops.deform_attention(value, [(1, 2), (1, 1)], middle, ones).item()
        13.0
    """
    op = "deform_attention"
    arguments = parse(op, value, level_shapes, location, weight)
    return _attention_op(*arguments, _checks.flag(op, "softmax", softmax))
