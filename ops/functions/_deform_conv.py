"""Deformable convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks, dtypes, native, plain_form
from .._runtime.checks import Size2, pair
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, Tensors, save
from .._runtime.geometry import output_size
from .._runtime.layout import empty_in_layout_of
from .._runtime.native import Launch
from .._runtime.operator import Op
from . import _deform_conv_launch as fused
from . import _deform_conv_taps as by_taps
from ._deform2d_launch import Shape, check_limits, check_width
from ._deform_conv_taps import Options

_NAME = "deform_conv2d"
_CHANNEL_DIMS = 1, 1, 0, 1, 0  # of input, offset, weight, mask and bias


def _fold_into_groups(
    function: type[OpFunction], info: Any, in_dims: Sequence[Any], *inputs: Any
) -> tuple[Any, Any]:
    """The rule for ``vmap``: one call with that many times the groups. Folding into the batch would
    not let the weight vary, and would add up the weight's gradients."""
    is_backward, copies, folded = function.op is DEFORM_CONV_BACKWARD, info.batch_size, list(inputs)
    channel_dims = (1, *_CHANNEL_DIMS[:4]) if is_backward else _CHANNEL_DIMS
    for position, (tensor, dim, to) in enumerate(zip(inputs, in_dims, channel_dims, strict=False)):
        if tensor is not None:
            stacked = tensor.expand(copies, *tensor.shape) if dim is None else tensor
            folded[position] = stacked.movedim(dim or 0, to).flatten(to, to + 1)

    def unfold(output: Tensor, dim: int, wanted: bool = True) -> tuple[Tensor, int | None]:
        if not wanted:
            return output, None
        return output.unflatten(dim, (copies, output.shape[dim] // copies)), dim

    outputs = function.run(*folded)
    if not is_backward:
        return unfold(outputs, 1)
    unfolded, out_dims = zip(*map(unfold, outputs, _CHANNEL_DIMS, inputs[-1]), strict=True)
    return unfolded, out_dims


class DeformConv2dFunction(OpFunction):
    """:func:`matchops.deform_conv2d` as a Function. ``forward`` has the mask before the bias."""

    @classmethod
    def apply(
        cls,
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        mask: Tensor | None = None,
    ) -> Tensor:
        return cls.run(*_parse(input, offset, weight, bias, stride, padding, dilation, mask))

    @staticmethod
    def forward(
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        options: Options,
    ) -> Tensor:
        return _DEFORM_CONV.forward(input, offset, weight, mask, bias, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, offset, weight, mask, _, ctx.options = inputs
        save(ctx, input, offset, weight, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad
        grads = DEFORM_CONV_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed[:4])
        return *grads, grad.sum((0, 2, 3)) if grad is not None and needed[4] else None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        *directions, d_bias, _ = tangents
        with forward_mode(ctx) as inputs:
            if all(given is None for given in directions):
                directions[2] = torch.zeros_like(inputs[2])
            result = DEFORM_CONV_BACKWARD.tangent((), inputs, directions, ctx.options)
            return result if d_bias is None else result + d_bias[:, None, None]

    vmap = classmethod(_fold_into_groups)


def _parse(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size2,
    padding: Size2,
    dilation: Size2,
    mask: Tensor | None,
) -> tuple[Any, ...]:
    checks.tensor(_NAME, "input", input)
    checks.tensor(_NAME, "offset", offset)
    checks.tensor(_NAME, "weight", weight)
    if mask is not None:
        checks.tensor(_NAME, "mask", mask)
    if bias is not None:
        checks.tensor(_NAME, "bias", bias)
    options = Options(
        pair(_NAME, "stride", stride),
        pair(_NAME, "padding", padding),
        pair(_NAME, "dilation", dilation),
    )
    return input, offset, weight, mask, bias, options


def _check_weight(op: str, input: Tensor, weight: Tensor) -> None:
    checks.features(op, "weight", weight, ("O", "C / groups", "kh", "kw"))
    checks.like(op, "weight", weight, "input", input, weight.shape)
    channels, (outputs, group_channels, _, _) = input.shape[1], weight.shape
    if channels == 0 and group_channels == 0:
        return
    if (
        not 0 < group_channels <= channels
        or channels % group_channels != 0
        or outputs % (channels // group_channels) != 0
    ):
        raise ValueError(
            f"{op}: weight must have shape [O, {channels} / groups, kh, kw], where groups divides "
            f"O too, got {tuple(weight.shape)}"
        )


def _check(
    op: str, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, options: Options
) -> Shape:
    """Return the shape of the output."""
    checks.features(op, "input", input, "BCHW")
    _check_weight(op, input, weight)
    (batch, channels, height, width), (outputs, _, kernel_h, kernel_w) = input.shape, weight.shape
    rows, columns = output_size(op, height, width, (kernel_h, kernel_w), *options)
    taps = kernel_h * kernel_w
    checks.positions(op, "offset", offset, "input", input)
    groups = offset.shape[1] // (2 * taps) if offset.ndim == 4 else 0
    if groups < 1 or offset.shape[1] % (2 * taps) != 0 or channels % groups != 0:
        raise ValueError(
            f"{op}: offset must have shape ({batch}, G * {2 * taps}, {rows}, {columns}), where G "
            f"divides the {channels} channels, got {tuple(offset.shape)}"
        )
    checks.shape(op, "offset", offset, (batch, 2 * groups * taps, rows, columns))
    if mask is not None:
        checks.positions(op, "mask", mask, "input", input)
        checks.shape(op, "mask", mask, (batch, groups * taps, rows, columns))
    check_width(op, "offset", offset.shape[1])
    # Not while tracing with symbols, where each comparison would become a guard.
    if type(sampled := rows * columns * taps) is int and type(channels) is int:
        size, kernel = (height, width, channels), (kernel_h, kernel_w)
        check_limits(op, size, kernel, options.padding, options.dilation, sampled)
    return batch, outputs, rows, columns


def _allocate(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: Options,
) -> Tensor:
    shape = _check(_NAME, input, offset, weight, mask, options)
    if bias is not None:
        checks.like(_NAME, "bias", bias, "input", input, shape[1:2])
    return empty_in_layout_of(input, shape)


def _compute(out: Tensor, *args: Any) -> Launch | None:
    input, offset, weight, _, bias, _ = args
    with torch.no_grad():
        if not (input.numel() and out.numel()):
            out.zero_() if bias is None else out.copy_(bias[:, None, None])
        elif fused.suits(input, offset, weight, backward=False):
            return fused.forward(out, *args)
        else:
            dtypes.without_autocast(by_taps.forward, out, *args)
    return None


def _plain(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: Options,
) -> Tensor:
    return reference.deform_conv2d(input, offset, weight, bias, *options, mask)


def _allocate_backward(grad: Tensor, *args: Any) -> Sequence[Tensor]:
    op, (*inputs, _, wanted) = "deform_conv2d_backward", args
    checks.like(op, "grad", grad, "input", inputs[0], _check(op, *args[:-1]))
    checks.output_mask(op, wanted, len(inputs))
    if wanted[3] and inputs[3] is None:
        raise ValueError(f"{op}: output_mask asks for the gradient of a mask that is None")
    return empty_gradients(op, inputs, wanted, in_layout=True)


def _compute_backward(grads: Sequence[Tensor], grad: Tensor, *args: Any) -> Launch | None:
    input, offset, weight, mask, options, wanted = args
    if not (input.numel() and grad.numel() and any(wanted)):
        return native.zero(*grads)
    arguments = grad, only_needed(grads, wanted), input, offset, weight, mask, options
    with torch.no_grad():
        if fused.suits(input, offset, weight, backward=True):
            return fused.backward(*arguments)
        dtypes.without_autocast(by_taps.backward, *arguments)
    return None


class _BackwardOp(BackwardOp):
    """It leaves out the bias, on which no other gradient depends."""

    def primal(self, leading: Tensors, inputs: Tensors, options: Any) -> Tensor:
        return plain_form.evaluate(_DEFORM_CONV, (*inputs, None, options))

    def tangent(self, leading: Tensors, inputs: Tensors, tangents: Tensors, options: Any) -> Tensor:
        return tangent(_DEFORM_CONV, (*inputs, None), (*tangents, None), options)


_TENSORS = "Tensor input, Tensor offset, Tensor weight, Tensor? mask"
_OPTIONS = "int[2] stride, int[2] padding, int[2] dilation"
_DEFORM_CONV = Op(
    f"{_NAME}({_TENSORS}, Tensor? bias, {_OPTIONS}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    DeformConv2dFunction,
    autocast=(0, 2, 4),
    linear=lambda _: (0, 2, 3),  # without the bias
)
DEFORM_CONV_BACKWARD = _BackwardOp(
    f"{_NAME}_backward(Tensor grad, {_TENSORS}, {_OPTIONS}, bool[4] output_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    vmap=_fold_into_groups,
)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size2 = 1,
    padding: Size2 = 0,
    dilation: Size2 = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps each move by an offset of their own, as in torchvision.

    For tap ``k = i * kw + j``, and with ``g`` the offset group of channel ``c``::

        Y = y * stride - padding + i * dilation + offset[b, 2 * (g * K + k), y, x]
        X = x * stride - padding + j * dilation + offset[b, 2 * (g * K + k) + 1, y, x]
        out[b, o, y, x] = bias[o] + sum_{c, k} (
            weight[o, c, i, j] * mask[b, g * K + k, y, x] * sample(input[b, c], Y, X))

    Samples are bilinear, and ``input`` is zero outside the image, which is also where a NaN or
    infinite position counts. All five tensors get gradients. At an integer position the derivative
    is the one from the right. Every size is an int or ``(height, width)``.

    Args:
        input: ``[B, C, H, W]``.
        offset: ``[B, G * K * 2, Ho, Wo]``, as ``(y, x)`` in pixels, for ``G`` groups of adjacent
            channels. It has the dtype of ``input``, or float32 if that is a half type.
        weight: ``[O, C / groups, kh, kw]``, with ``groups`` as in ``conv2d``.
        bias: ``[O]``.
        stride: Pixels between outputs.
        padding: As a convolution's.
        dilation: Pixels between the taps.
        mask: ``[B, G * K, Ho, Wo]``, with the same choice of dtypes as ``offset``. It is used as it
            is given, with no sigmoid.

    Returns:
        ``[B, O, Ho, Wo]``, channels-last if ``input`` is.

    Example:
        >>> row = torch.tensor([1.0, 2.0, 4.0]).view(1, 1, 1, 3)
        >>> right = torch.tensor([0.0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 3)
        >>> matchops.deform_conv2d(row, right, torch.full((1, 1, 1, 1), 2.0)).flatten().tolist()
        [3.0, 6.0, 4.0]
    """
    return _DEFORM_CONV(*_parse(input, offset, weight, bias, stride, padding, dilation, mask))


def _in_torchscript(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """What ``torch.jit.script`` compiles in the function's place, as it can torchvision's."""
    return torch.ops.matchops.deform_conv2d(
        input, offset, weight, mask, bias, stride, padding, dilation
    )


deform_conv2d.__prepare_scriptable__ = lambda: _in_torchscript  # type: ignore[attr-defined]
