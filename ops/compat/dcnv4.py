"""Replaces the ``DCNv4`` package, and the functions of InternImage's ``ops_dcnv3``."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from .._runtime.checks import LevelShapes as _LevelShapes
from .._runtime.layout import unflatten as _unflatten
from ..functions._attention import deform_attention as _deform_attention
from ..functions._deform2d import deform2d as _deform2d
from ..functions._deform2d_launch import count_points as _count_points
from ..nn._deform2d import Deform2d as _Deform2d
from . import _deform, _precision
from ._function import DropInFunction as _DropInFunction
from .deformops import forward as _forward
from .msda import MSDeformAttn as _MSDeformAttn

__all__ = [
    "CenterFeatureScaleModule",
    "DCNv3Function",
    "DCNv4",
    "DCNv4Function",
    "FlashDeformAttn",
    "FlashDeformAttnFunction",
    "dcnv3_core_pytorch",
]


class DCNv4Function(_DropInFunction):
    """``apply`` is :func:`matchops.compat.deformops.forward`, whose arguments are the same."""

    compute = staticmethod(_forward)


class DCNv3Function(_DropInFunction):
    @staticmethod
    def compute(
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
        offset, mask = _precision.beside(input, offset), _precision.beside(input, mask)
        return _dtypes.without_autocast(
            _deform2d,
            input,
            *_deform.unflatten(offset, mask, group, kernel, remove_center),
            kernel,
            stride=(stride_h, stride_w),
            padding=(pad_h, pad_w),
            dilation=(dilation_h, dilation_w),
            offset_scale=offset_scale,
            remove_center=bool(remove_center),
        )


def dcnv3_core_pytorch(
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
    remove_center: bool = False,
) -> Tensor:
    """:class:`DCNv3Function`, also on the kernels. Under autocast it computes in float32, as the
    original's ``grid_sample`` does."""
    input = _dtypes.widened(input) if _dtypes.under_autocast(input) else input
    geometry = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    return DCNv3Function.apply(
        input, offset, mask, *geometry, group, group_channels, offset_scale, 0, remove_center
    )


class CenterFeatureScaleModule(nn.Module):
    """The gate of ``center_feature_scale``, which a pickle of the original layer names."""

    def forward(
        self,
        query: Tensor,
        center_feature_scale_proj_weight: Tensor,
        center_feature_scale_proj_bias: Tensor,
    ) -> Tensor:
        weights = center_feature_scale_proj_weight, center_feature_scale_proj_bias
        return nn.functional.linear(query, *weights).sigmoid()


class DCNv4(_Deform2d):
    """:class:`matchops.nn.Deform2d` for sequences ``[B, H * W, C]``.

    ``stride`` and ``pad`` must keep the map's size, as the offsets are predicted for every pixel.
    Other keywords are ignored, as in the original.
    """

    softmax = False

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
        if (stride, pad) != (1, same := dilation * (kernel_size - 1) // 2):
            raise ValueError(
                f"DCNv4: stride and pad must be 1 and {same} to keep the size, "
                f"got {stride} and {pad}"
            )
        # First, as a subclass's _reset_parameters may read them.
        self.stride, self.pad = stride, pad
        self.group_channels = channels // _checks.count("DCNv4", "group", group)
        self.K = group * _count_points("DCNv4", (kernel_size, kernel_size), remove_center)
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
        if center_feature_scale:
            self.center_feature_scale_module = CenterFeatureScaleModule()

    # The layer keeps these two under the original's names, which are all that its pickles have.
    @property
    def groups(self) -> int:
        return self.group

    @groups.setter
    def groups(self, value: int) -> None:
        self.group = value

    @property
    def pointwise(self) -> bool:
        return not self.without_pointwise

    @pointwise.setter
    def pointwise(self, value: bool) -> None:
        self.without_pointwise = not value

    def _reset_linear_layers(self) -> None:
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """The name that models which are built on the original call, and override."""
        super()._reset_linear_layers()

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
        return super().forward(_unflatten(input, 1, (height, width))).flatten(1, 2)


class FlashDeformAttnFunction(_DropInFunction):
    @staticmethod
    def compute(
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
        op, packed = "FlashDeformAttnFunction", _precision.beside(value, sampling_loc_attn)
        _checks.tensor(op, "sampling_loc_attn", packed)
        levels = len(value_spatial_shapes)
        points = levels * _checks.count(op, "K", K)
        if packed.ndim != 4 or packed.shape[3] != 3 * points:
            _checks.shape(op, "sampling_loc_attn", packed, (*"BQM", 3 * points))
        location, logits = packed.split([2 * points, points], 3)
        location, logits = (
            _unflatten(location, 3, (levels, K, 2)),
            _unflatten(logits, 3, (levels, K)),
        )
        return _dtypes.without_autocast(
            _deform_attention, value, value_spatial_shapes, location, logits, softmax=True
        )


class FlashDeformAttn(_MSDeformAttn):
    """:class:`matchops.nn.DeformAttention`."""
