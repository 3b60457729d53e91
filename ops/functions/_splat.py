"""Forward warping of images and volumes."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .. import _checks, _native
from .._dtypes import promoted
from .._layout import empty_in_layout_of, evenly_spaced, is_channels_last
from .._native import Launch
from .._operator import Grads, Operator, empty_gradients, only_needed, zero

_Options: TypeAlias = Sequence[Any]  # as _OPTIONS declares them

_INPUTS = "Tensor value, Tensor flow, Tensor? weight"
_OPTIONS = "str mode, str interpolation, Scalar eps, str indexing"

# In the order of Mode in kernels/splat/params.h. The last five are for softsplat's drop-in.
_MODES = (
    *("sum", "mean", "softmax"),
    *("mean_plus_eps", "mean_or_sum", "exp_plus_eps", "exp_at_least_eps", "exp_or_sum"),
)

# The kernels count within a sample in 32 bits.
_MAX_SIZE = 2**27


def _check(op: str, value: Tensor, flow: Tensor, weight: Tensor | None, options: _Options) -> None:
    mode, interpolation, eps, indexing = options
    _checks.features(op, "value", value, "BCDHW" if value.ndim > 4 else "BCHW")
    batch, channels, *size = value.shape
    for name, tensor, count in ("flow", flow, len(size)), ("weight", weight, 1):
        if tensor is not None:
            _checks.positions(op, name, tensor, "value", value)
            _checks.shape(op, name, tensor, (batch, count, *size))
    cells = math.prod(size)
    if type(batch * channels * cells) is int and max(batch, channels, cells) > _MAX_SIZE:
        raise ValueError(
            f"{op}: value must have at most {_MAX_SIZE} samples, channels and cells, "
            f"got {batch}, {channels} and {cells}"
        )
    _checks.choice(op, "mode", mode, _MODES)
    _checks.choice(op, "interpolation", interpolation, ("linear", "nearest"))
    _checks.choice(op, "indexing", indexing, ("xy", "ij"))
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


def _run(inputs: Sequence[Any], rest: Sequence[Tensor | None], options: _Options) -> Launch:
    mode, interpolation, eps, indexing = options
    deterministic = torch.are_deterministic_algorithms_enabled()
    flags = _MODES.index(mode), interpolation == "nearest", eps, indexing == "xy", deterministic
    return _native.run("splat", inputs[0], (*map(_readable, inputs), *rest), flags)


class _Splat(Operator):
    """The result, and for each cell of a mean or a softmax two totals of its weights."""

    schema = f"splat({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)"

    @staticmethod
    def allocate(
        value: Tensor, flow: Tensor, weight: Tensor | None, *options: Any
    ) -> tuple[Tensor, Tensor]:
        _check("splat", value, flow, weight, options)
        totals = value.new_empty(*_totals_shape(value, options[0]), dtype=promoted(value.dtype))
        return empty_in_layout_of(value, value.shape), totals

    @staticmethod
    def compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
        if not outputs[0].numel():
            return zero(*outputs)
        written = only_needed(outputs, (True, args[3] != "sum"))
        return _run(args[:3], (*written, None, None, None, None), args[3:])

    @staticmethod
    def keep(outputs: Sequence[Tensor], *args: Any) -> Sequence[Tensor | None]:
        if args[3] == "sum":
            return None, None
        return outputs if args[0].itemsize > 2 else (None, outputs[1])

    @staticmethod
    def gradients(
        needed: Sequence[bool], grads: Sequence[Tensor], kept: Sequence[Tensor | None], *args: Any
    ) -> Grads:
        return only_needed(_SplatBackward.call(grads[0], *kept, *args, needed), needed)


class _SplatBackward(Operator):
    schema = (
        f"splat_backward(Tensor grad, Tensor? out, Tensor? totals, {_INPUTS}, {_OPTIONS}, "
        "bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def allocate(
        grad: Tensor, out: Tensor | None, totals: Tensor | None, *args: Any
    ) -> tuple[Tensor, ...]:
        op, (value, flow, weight, *options, mask) = "splat_backward", args
        _check(op, value, flow, weight, options)
        _checks.like(op, "grad", grad, "value", value)
        _checks.output_mask(op, mask, 3)
        if weight is None and mask[2]:
            raise ValueError(f"{op}: output_mask must not ask for the gradient of no weight")
        if options[0] != "sum":
            if totals is None or (out is None and value.itemsize > 2):
                raise ValueError(f"{op}: out must come with totals for mode {options[0]!r}")
            if out is not None:
                _checks.like(op, "out", out, "value", value)
            _checks.wide(op, "totals", totals, "value", value, _totals_shape(value, options[0]))
        return empty_gradients(op, args[:3], mask, in_layout=True)

    @staticmethod
    def compute(
        outputs: Sequence[Tensor], grad: Tensor, out: Any, totals: Any, *args: Any
    ) -> Launch | None:
        if not (grad.numel() and any(args[-1])):
            return zero(*outputs)
        if args[3] == "sum":
            out = totals = None
        elif not totals.is_contiguous() or totals.data_ptr() % (2 * totals.itemsize):
            totals = totals.clone(memory_format=torch.contiguous_format)
        if any(grad.stride()[2:]) and is_channels_last(grad) != is_channels_last(args[0]):
            grad = empty_in_layout_of(args[0], grad.shape).copy_(grad)
        rest = _readable(out), totals, _readable(grad), *only_needed(outputs, args[-1])
        return _run(args[:3], rest, args[3:-1])


_splat_op = _Splat.call


def splat_in_any_mode(value: Tensor, flow: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    _checks.tensor("splat", "value", value)
    _checks.tensor("splat", "flow", flow)
    if weight is not None:
        _checks.tensor("splat", "weight", weight)
    return _splat_op(value, flow, weight, *options)[0]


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
    NaN or infinite. All three tensors get gradients, but no second derivatives. At an integer
    position the derivative is the one from the right, so a flow of zeros can learn.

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
    _checks.choice("splat", "mode", mode, _MODES[:3])
    _checks.choice("splat", "interpolation", interpolation, ("linear", "nearest"))
    _checks.choice("splat", "indexing", indexing, ("xy", "ij"))
    eps = _checks.number("splat", "eps", eps)
    return splat_in_any_mode(value, flow, weight, mode, interpolation, eps, indexing)
