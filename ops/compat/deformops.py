"""Replaces the module ``deform2d`` of the ``deformops`` package."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import dtypes as _dtypes
from ..functions._deform2d_launch import parse_options as _parse_options
from ..functions._deform2d_packed import deform2d_packed as _deform2d_packed
from ..reference import deform2d as _reference
from . import _deform, _precision

__all__ = ["backward", "forward", "reference", "setup_context"]


def forward(
    value: Tensor,
    offset_mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_dims: int,
    offset_scale: float,
    im2col_step: int,
    remove_center: bool = False,
    softmax: bool = False,
) -> Tensor:
    """:func:`matchops.deform2d` of ``value`` ``[B, H, W, group * group_dims]``.

    ``offset_mask`` is ``[B, Ho, Wo, >= 3 * group * K]``: for each group ``K`` offsets ``(x, y)``
    and then ``K`` weights. ``im2col_step`` is ignored.
    """
    _deform.check_groups(value, group, group_dims)
    options = _parse_options(
        (kernel_h, kernel_w),
        (stride_h, stride_w),
        (pad_h, pad_w),
        (dilation_h, dilation_w),
        offset_scale,
        bool(softmax),
        bool(remove_center),
    )
    offset_mask = _precision.beside(value, offset_mask)
    return _dtypes.without_autocast(_deform2d_packed, value, offset_mask, group, options)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """For a Function with the arguments of the original's op. They are those of :func:`forward`,
    with two launch sizes before ``softmax``."""
    value, offset_mask, *options, _, _, softmax = inputs
    ctx.save_for_backward(value, offset_mask)
    ctx.options = *options, softmax


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A gradient or None for each of the inputs that :func:`setup_context` was given."""
    _, pull_back, *_ = torch.func.vjp(lambda *t: forward(*t, *ctx.options), *ctx.saved_tensors)
    return *pull_back(grad), *[None] * (len(ctx.options) + 2)


def reference(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    group_channels: int,
    offset_scale: float,
    remove_center: bool = False,
) -> Tensor:
    """The same in plain PyTorch, with ``offset`` ``[B, Ho, Wo, groups * K * 2]`` and ``mask``
    ``[B, Ho, Wo, groups * K]`` apart.
    """
    kernel = kernel_h, kernel_w
    _deform.check_groups(input, groups, group_channels)
    return _reference(
        input,
        *_deform.unflatten(offset, mask, groups, kernel, remove_center),
        kernel,
        stride=(stride_h, stride_w),
        padding=(pad_h, pad_w),
        dilation=(dilation_h, dilation_w),
        offset_scale=offset_scale,
        remove_center=remove_center,
    )
