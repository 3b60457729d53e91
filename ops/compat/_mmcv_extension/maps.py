"""Correlation, deformable convolution and deformable attention."""

from typing import Any

from torch import Tensor

from ..._runtime.checks import LevelShapes
from ..._runtime.dtypes import without_autocast
from ...functions import _correlation, _deform_conv
from ...functions._deform_conv_taps import Options
from .. import _msda_extension
from .._mmcv_convolution import at_minus_one
from .writing import write

_Pair = tuple[int, int]


def _pairs(sizes: dict[str, Any], *names: str) -> list[_Pair]:
    """``(height, width)`` for each name, from its arguments that end in H and W, or _h and _w."""
    return [
        (sizes[f"{name}H"], sizes[f"{name}W"])
        if f"{name}H" in sizes
        else (sizes[f"{name}_h"], sizes[f"{name}_w"])
        for name in names
    ]


def _correlation_options(sizes: dict[str, int]) -> _correlation.Options:
    patch, kernel, stride, padding, dilation, spread = _pairs(
        sizes, "patch", "k", "d", "pad", "dilation", "dilation_patch"
    )
    return _correlation.Options(patch, kernel, stride, padding, dilation, spread, 1.0)


def correlation_forward(input1: Tensor, input2: Tensor, output: Tensor, **sizes: int) -> None:
    options = _correlation_options(sizes)._asdict()
    write([output], [without_autocast(_correlation.correlation, input1, input2, **options)])


def correlation_backward(
    grad_output: Tensor,
    input1: Tensor,
    input2: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
    **sizes: int,
) -> None:
    arguments = grad_output.flatten(1, 2), input1, input2, _correlation_options(sizes)
    write([grad_input1, grad_input2], _correlation.CORRELATION_BACKWARD(*arguments, (True, True)))


def _geometry(sizes: dict[str, Any]) -> Options:
    return Options(*_pairs(sizes, "d" if "dH" in sizes else "stride", "pad", "dilation"))


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    **sizes: int,
) -> None:
    arguments = input, offset, weight, None, *_geometry(sizes)
    write([output], [without_autocast(_deform_conv.deform_conv2d, *arguments)])


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **sizes: int,
) -> None:
    arguments = gradOutput, input, offset, weight, None, _geometry(sizes)
    grads = _deform_conv.DEFORM_CONV_BACKWARD(*arguments, (True, True, False, False))
    write([gradInput, gradOffset], grads[:2])
    gradOffset.masked_fill_(at_minus_one(offset, weight, _geometry(sizes)), 0)


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *,
    scale: float = 1,
    **sizes: int,
) -> None:
    # This gradient needs only the weight's shape.
    arguments = gradOutput, input, offset, gradWeight, None, _geometry(sizes)
    grads = _deform_conv.DEFORM_CONV_BACKWARD(*arguments, (False, False, True, False))
    write([gradWeight], [scale * grads[2]])


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *,
    with_bias: bool,
    **sizes: int,
) -> None:
    arguments = input, offset, weight, bias if with_bias else None, *_geometry(sizes), mask
    write([output], [without_autocast(_deform_conv.deform_conv2d, *arguments)])


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *,
    with_bias: bool,
    **sizes: int,
) -> None:
    arguments = grad_output, input, offset, weight, mask, _geometry(sizes)
    grads = _deform_conv.DEFORM_CONV_BACKWARD(*arguments, (True,) * 4)
    write([grad_input, grad_offset, grad_weight, grad_mask], grads)
    grad_offset.masked_fill_(at_minus_one(offset, weight, _geometry(sizes)), 0)
    if with_bias:
        write([grad_bias], [grad_output.sum((0, 2, 3))])


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: LevelShapes,
    value_level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    inputs = value, value_spatial_shapes, None, sampling_locations, attention_weights
    grads = _msda_extension.ms_deform_attn_backward(*inputs, grad_output, im2col_step)
    write([grad_value, grad_sampling_loc, grad_attn_weight], grads)
