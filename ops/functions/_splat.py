"""Forward warping of images and volumes."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks, native
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.dtypes import promoted
from .._runtime.function import Grads, OpFunction, Tensors, fold_into_batch, mark_constant, save
from .._runtime.layout import empty_in_layout_of, evenly_spaced, is_channels_last
from .._runtime.native import Launch
from .._runtime.operator import Op

_PUBLIC_MODES = "sum", "mean", "softmax"
# In the order of Mode in kernels/sampling/splat/params.h. The last five are softsplat's.
_MODES = (
    *_PUBLIC_MODES,
    *("mean_plus_eps", "mean_or_sum", "exp_plus_eps", "exp_at_least_eps", "exp_or_sum"),
)

# The kernels count within a sample in 32 bits.
_MAX_SIZE = 2**27


class Options(NamedTuple):
    mode: str
    interpolation: str
    eps: float
    indexing: str


class SplatFunction(OpFunction):
    """:func:`matchops.splat` as a Function. Beside the result, ``forward`` returns two totals of
    the weights in each cell of a mean or a softmax, for the backward pass."""

    @classmethod
    def apply(
        cls,
        value: Tensor,
        flow: Tensor,
        weight: Tensor | None = None,
        mode: str = "sum",
        interpolation: str = "linear",
        eps: float = 1e-7,
        indexing: str = "xy",
    ) -> Tensor:
        options = _parse_options(mode, interpolation, eps, indexing)
        return cls.run(*_tensors(value, flow, weight), options)[0]

    @staticmethod
    def forward(value: Tensor, flow: Tensor, weight: Tensor | None, options: Options) -> Tensors:
        return _SPLAT.forward(value, flow, weight, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        (value, flow, weight, ctx.options), (out, totals) = inputs, output
        mark_constant(ctx, totals)
        if ctx.options.mode == "sum":
            out = totals = None
        elif value.itemsize == 2:
            out = None  # too coarse to subtract from, so backward sums it again in float32
        save(ctx, out, totals, value, flow, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Grads:
        needed = ctx.needs_input_grad[:3]
        return *_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed), None

    @staticmethod
    def jvp(
        ctx: Any, d_value: Tensor | None, d_flow: Tensor | None, d_weight: Tensor | None, _: Any
    ) -> Grads:
        with forward_mode(ctx) as (_, _, *inputs):
            return tangent(_SPLAT, inputs, (d_value, d_flow, d_weight), ctx.options), None

    vmap = classmethod(fold_into_batch)


def _tensors(value: Tensor, flow: Tensor, weight: Tensor | None) -> Tensors:
    checks.tensor("splat", "value", value)
    checks.tensor("splat", "flow", flow)
    if weight is not None:
        checks.tensor("splat", "weight", weight)
    return value, flow, weight


def _parse_options(mode: str, interpolation: str, eps: float, indexing: str) -> Options:
    checks.choice("splat", "mode", mode, _PUBLIC_MODES)
    checks.choice("splat", "interpolation", interpolation, ("linear", "nearest"))
    checks.choice("splat", "indexing", indexing, ("xy", "ij"))
    return Options(mode, interpolation, checks.number("splat", "eps", eps), indexing)


def _check(op: str, value: Tensor, flow: Tensor, weight: Tensor | None, options: Options) -> None:
    mode, interpolation, eps, indexing = options
    checks.features(op, "value", value, "BCDHW" if value.ndim > 4 else "BCHW")
    batch, channels, *size = value.shape
    for name, tensor, count in ("flow", flow, len(size)), ("weight", weight, 1):
        if tensor is not None:
            checks.positions(op, name, tensor, "value", value)
            checks.shape(op, name, tensor, (batch, count, *size))
    cells = math.prod(size)
    if type(batch * channels * cells) is int and max(batch, channels, cells) > _MAX_SIZE:
        raise ValueError(
            f"{op}: value must have at most {_MAX_SIZE} samples, channels and cells, "
            f"got {batch}, {channels} and {cells}"
        )
    checks.choice(op, "mode", mode, _MODES)
    checks.choice(op, "interpolation", interpolation, ("linear", "nearest"))
    checks.choice(op, "indexing", indexing, ("xy", "ij"))
    if type(eps) in (float, int) and not 0 <= eps < math.inf:
        raise ValueError(f"{op}: eps must be finite and not negative, got {eps}")


def _totals_shape(value: Tensor, mode: str) -> tuple[int, ...]:
    return (0,) if mode == "sum" else (value.shape[0], *value.shape[2:], 2)


def _readable(tensor: Tensor | None) -> Tensor | None:
    """A tensor as the kernels take it: any strides, as long as the cells are evenly spaced."""
    if tensor is None or tensor.is_contiguous():
        return tensor
    sizes, strides = tensor.shape, tensor.stride()
    steps = [stride for size, stride in zip(sizes[2:], strides[2:], strict=True) if size > 1]
    largest = max(min(steps, default=0), strides[1] if sizes[1] > 1 else 0)
    if evenly_spaced(sizes[2:], strides[2:], None) and largest <= _MAX_SIZE:
        return tensor
    return empty_in_layout_of(tensor, tensor.shape).copy_(tensor)


def _run(kernel: str, inputs: Sequence[Any], others: Tensors, options: Options) -> Launch:
    mode, interpolation, eps, indexing = options
    deterministic = torch.are_deterministic_algorithms_enabled()
    flags = _MODES.index(mode), interpolation == "nearest", eps, indexing == "xy", deterministic
    return native.run(kernel, inputs[0], (*map(_readable, inputs), *others), flags)


def _allocate(
    value: Tensor, flow: Tensor, weight: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    _check("splat", value, flow, weight, options)
    totals = value.new_empty(_totals_shape(value, options.mode), dtype=promoted(value.dtype))
    return empty_in_layout_of(value, value.shape), totals


def _compute(
    outputs: Sequence[Tensor], value: Tensor, flow: Tensor, weight: Tensor | None, options: Options
) -> Launch | None:
    if not value.numel():
        return native.zero(*outputs)
    written = only_needed(outputs, (True, options.mode != "sum"))
    return _run("splat", (value, flow, weight), written, options)


def _plain(value: Tensor, flow: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return reference.splat(value, flow, weight, **options._asdict())


def _allocate_backward(
    grad: Tensor, out: Tensor | None, totals: Tensor | None, *args: Any
) -> Sequence[Tensor]:
    op, (value, flow, weight, options, mask) = "splat_backward", args
    _check(op, value, flow, weight, options)
    checks.like(op, "grad", grad, "value", value)
    checks.output_mask(op, mask, 3)
    if weight is None and mask[2]:
        raise ValueError(f"{op}: output_mask must not ask for the gradient of no weight")
    if options.mode != "sum":
        if totals is None or (out is None and value.itemsize > 2):
            raise ValueError(f"{op}: out must come with totals for mode {options.mode!r}")
        if out is not None:
            checks.like(op, "out", out, "value", value)
        checks.wide(op, "totals", totals, "value", value, _totals_shape(value, options.mode))
    return empty_gradients(op, (value, flow, weight), mask, in_layout=True)


def _compute_backward(
    grads: Sequence[Tensor], grad: Tensor, out: Any, totals: Any, *args: Any
) -> Launch | None:
    value, flow, weight, options, mask = args
    if not (grad.numel() and any(mask)):
        return native.zero(*grads)
    if options.mode == "sum":
        out = totals = None
    elif not totals.is_contiguous() or totals.data_ptr() % (2 * totals.itemsize):
        totals = totals.clone(memory_format=torch.contiguous_format)
    if any(grad.stride()[2:]) and is_channels_last(grad) != is_channels_last(value):
        grad = empty_in_layout_of(value, grad.shape).copy_(grad)
    others = _readable(out), totals, _readable(grad), *only_needed(grads, mask)
    return _run("splat_backward", (value, flow, weight), others, options)


_ARGUMENTS = (
    "Tensor value, Tensor flow, Tensor? weight, str mode, str interpolation, Scalar eps, "
    "str indexing"
)
_SPLAT = Op(
    f"splat({_ARGUMENTS}) -> (Tensor, Tensor)",
    Options,
    _allocate,
    _compute,
    _plain,
    SplatFunction,
    linear=lambda options: (0, 2) if options.mode == "sum" else (0,),
)
_BACKWARD = BackwardOp(
    f"splat_backward(Tensor grad, Tensor? out, Tensor? totals, {_ARGUMENTS}, bool[3] output_mask) "
    "-> (Tensor, Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    _SPLAT,
    saved=2,
)


def splat_in_any_mode(
    value: Tensor, flow: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    return _SPLAT(*_tensors(value, flow, weight), options)[0]


def splat(
    value: Tensor,
    flow: Tensor,
    weight: Tensor | None = None,
    *,
    mode: Literal["sum", "mean", "softmax"] = "sum",
    interpolation: Literal["linear", "nearest"] = "linear",
    eps: float = 1e-7,
    indexing: Literal["xy", "ij"] = "xy",
) -> Tensor:
    """Move each pixel or voxel by its flow, and combine what lands on each cell.

    Source ``p`` lands at ``p + flow[p]``, and gives each cell around it the bilinear or trilinear
    share ``k``. With its value ``v`` and weight ``w``, each cell holds::

        "sum"       sum(k * w * v)
        "mean"      sum(k * w * v) / max(sum(k * w), eps)
        "softmax"   sum(k * exp(w) * v) / sum(k * exp(w)),  or 0 where nothing lands

    Softmax is stable for any finite ``w``, and ``w = -inf`` drops a source. So does a flow that is
    NaN or infinite. All three tensors get gradients. At an integer position the derivative is the
    one from the right, so a flow of zeros can learn.

    Args:
        value: ``[B, C, H, W]`` or ``[B, C, D, H, W]``.
        flow: ``[B, 2, H, W]`` or ``[B, 3, D, H, W]``, in pixels. It has the dtype of ``value``, or
            float32 if that is a half type.
        weight: ``[B, 1, ...]``, with the same choice of dtypes. None is 1 everywhere.
        mode: See above.
        interpolation: With ``"nearest"`` one cell gets ``k = 1``: the landing position is rounded,
            with ties away from zero, and the gradient of ``flow`` is zero.
        eps: The least divisor of a mean.
        indexing: ``"xy"``: the flow's channels are ``(x, y[, z])``, with x along the last axis.
            ``"ij"``: channel ``i`` moves along spatial axis ``i``.

    Returns:
        A tensor with the shape and dtype of ``value``, channels-last if that is. Autocast does not
        change it.

    Example:
        >>> row = torch.tensor([[[[2.0, 4.0, 8.0]]]])
        >>> right = torch.tensor([0.5, 0.0]).view(1, 2, 1, 1).expand(1, 2, 1, 3)
        >>> matchops.splat(row, right).flatten().tolist()
        [1.0, 3.0, 6.0]
    """
    options = _parse_options(mode, interpolation, eps, indexing)
    return _SPLAT(*_tensors(value, flow, weight), options)[0]
