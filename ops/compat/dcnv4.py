"""Replaces the ``DCNv4`` package, and InternImage's ``DCNv3Function``."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _checks
from ..functions._attention import LevelShapes as _LevelShapes
from ..functions._attention import deform_attention as _deform_attention
from ..functions._deform2d import count_points as _count_points
from ..functions._deform2d import deform2d as _deform2d
from ..nn._deform2d import Deform2d as _Deform2d
from . import _deform
from .deformops import forward as _forward
from .msda import MSDeformAttn as _MSDeformAttn

__all__ = ["DCNv3Function", "DCNv4", "DCNv4Function", "FlashDeformAttn", "FlashDeformAttnFunction"]


class DCNv4Function:
    """``apply`` is :func:`matchops.compat.deformops.forward`, whose arguments are the same."""

    apply = staticmethod(_forward)


class DCNv3Function:
    @staticmethod
    def apply(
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
        group: int,
        group_channels: int,
        offset_scale: float,
        im2col_step: int,
        remove_center: bool = False,
    ) -> Tensor:
        """:func:`matchops.deform2d` with ``offset`` ``[B, Ho, Wo, group * K * 2]`` and ``mask``
        ``[B, Ho, Wo, group * K]``. ``im2col_step`` is ignored.
        """
        kernel = kernel_h, kernel_w
        _deform.check_groups(input, group, group_channels)
        return _deform2d(
            input,
            *_deform.unflatten(offset, mask, group, kernel, remove_center),
            kernel,
            stride=(stride_h, stride_w),
            padding=(pad_h, pad_w),
            dilation=(dilation_h, dilation_w),
            offset_scale=offset_scale,
            remove_center=bool(remove_center),
        )


class DCNv4(_Deform2d):
    """:class:`matchops.nn.Deform2d` for sequences ``[B, H * W, C]``.

    ``stride`` and ``pad`` must keep the map's size, as the offsets are predicted for every pixel.
    Other keywords are ignored, as in the original.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            channels,
            kernel_size,
            groups=group,
            dilation=dilation,
            offset_scale=offset_scale,
            remove_center=remove_center,
            dw_kernel_size=dw_kernel_size,
            center_feature_scale=center_feature_scale,
            output_bias=output_bias,
            pointwise=not without_pointwise,
        )
        if (stride, pad) != (1, same := dilation * (kernel_size - 1) // 2):
            raise ValueError(
                f"DCNv4: stride and pad must be 1 and {same} to keep the size, "
                f"got {stride} and {pad}"
            )
        self.stride, self.pad, self.without_pointwise = stride, pad, without_pointwise
        self.group, self.group_channels = group, channels // group
        self.K = group * _count_points("DCNv4", (kernel_size, kernel_size), remove_center)

    def _reset_parameters(self) -> None:
        """The name by which models that are built on the original initialise it again."""
        self.reset_parameters()

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """``shape`` is ``(H, W)``; without it the map is square."""
        if input.ndim != 3:
            raise ValueError(
                f"DCNv4: input must have shape [B, H * W, C], got {tuple(input.shape)}"
            )
        length = input.shape[1]
        height, width = (int(math.sqrt(length)),) * 2 if shape is None else shape
        if height * width != length:
            raise ValueError(f"DCNv4: shape must be (H, W) with H * W = {length}, got {shape}")
        return super().forward(input.unflatten(1, (height, width))).flatten(1, 2)


class FlashDeformAttnFunction:
    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: _LevelShapes,
        value_level_start_index: Tensor | None,
        sampling_loc_attn: Tensor,
        im2col_step: int,
        K: int = 8,
    ) -> Tensor:
        """:func:`matchops.deform_attention` with its softmax, and ``K`` points a level.

        ``sampling_loc_attn`` is ``[B, Q, M, L * K * 3]``: a head's locations, then its logits. The
        start indices, which follow from the shapes, and ``im2col_step`` are ignored.
        """
        op, packed = "FlashDeformAttnFunction", sampling_loc_attn
        _checks.tensor(op, "sampling_loc_attn", packed)
        levels = len(value_spatial_shapes)
        points = levels * _checks.count(op, "K", K)
        if packed.ndim != 4 or packed.shape[3] != 3 * points:
            _checks.shape(op, "sampling_loc_attn", packed, (*"BQM", 3 * points))
        location, logits = packed.split([2 * points, points], 3)
        location, logits = location.unflatten(3, (levels, K, 2)), logits.unflatten(3, (levels, K))
        return _deform_attention(value, value_spatial_shapes, location, logits, softmax=True)


class FlashDeformAttn(_MSDeformAttn):
    """:class:`matchops.nn.DeformAttention`."""
