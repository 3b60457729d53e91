"""Replaces ``forward`` and ``reference`` of the ``deformops`` package's ``deform2d``."""

from torch import Tensor

from ..functions import _deform2d
from ..reference import deform2d as _reference
from . import _deform

__all__ = ["forward", "reference"]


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
    options = _deform2d.parse_options(
        (kernel_h, kernel_w),
        (stride_h, stride_w),
        (pad_h, pad_w),
        (dilation_h, dilation_w),
        offset_scale,
        bool(softmax),
        bool(remove_center),
    )
    return _deform2d.deform2d_packed(value, offset_mask, group, options)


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
