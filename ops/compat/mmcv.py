"""Replaces the operators of OpenMMLab's ``mmcv.ops`` that matchops has: correlation, deformable
attention and convolution, and those for point clouds.

It needs no mmcv. For a project that imports mmcv itself, see :func:`matchops.compat.install`.
"""

from torch import Tensor

from .._runtime import checks as _checks
from ..nn._options import OptionsModule as _OptionsModule
from ._function import DropInFunction as _DropInFunction
from ._mmcv_attention import MultiScaleDeformableAttention, MultiScaleDeformableAttnFunction
from ._mmcv_convolution import (
    DeformConv2d,
    DeformConv2dFunction,
    DeformConv2dPack,
    ModulatedDeformConv2d,
    ModulatedDeformConv2dFunction,
    ModulatedDeformConv2dPack,
)
from ._mmcv_points import (
    KNN,
    BallQuery,
    ChamferDistanceFunction,
    FurthestPointSampling,
    FurthestPointSamplingWithDist,
    GroupingOperation,
    ThreeNN,
)
from ._pointnet2_functions import GatherOperation as GatherPoints
from ._pointnet2_functions import ThreeInterpolate
from .msda import ms_deform_attn_core_pytorch as multi_scale_deformable_attn_pytorch
from .spatial_correlation_sampler import spatial_correlation_sample as _sample

__all__ = [
    "KNN",
    "BallQuery",
    "ChamferDistanceFunction",
    "Correlation",
    "CorrelationFunction",
    "DeformConv2d",
    "DeformConv2dFunction",
    "DeformConv2dPack",
    "FurthestPointSampling",
    "FurthestPointSamplingWithDist",
    "GatherPoints",
    "GroupingOperation",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dFunction",
    "ModulatedDeformConv2dPack",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "ThreeInterpolate",
    "ThreeNN",
    "ball_query",
    "chamfer_distance",
    "deform_conv2d",
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "gather_points",
    "grouping_operation",
    "knn",
    "modulated_deform_conv2d",
    "multi_scale_deformable_attn_pytorch",
    "three_interpolate",
    "three_nn",
]

ball_query = BallQuery.apply
chamfer_distance = ChamferDistanceFunction.apply
deform_conv2d = DeformConv2dFunction.apply
furthest_point_sample = FurthestPointSampling.apply
furthest_point_sample_with_dist = FurthestPointSamplingWithDist.apply
gather_points = GatherPoints.apply
grouping_operation = GroupingOperation.apply
knn = KNN.apply
modulated_deform_conv2d = ModulatedDeformConv2dFunction.apply
three_interpolate = ThreeInterpolate.apply
three_nn = ThreeNN.apply


class CorrelationFunction(_DropInFunction):
    @staticmethod
    def compute(
        input1: Tensor,
        input2: Tensor,
        kernel_size: _checks.Size2 = 1,
        max_displacement: int = 1,
        stride: _checks.Size2 = 1,
        padding: _checks.Size2 = 1,
        dilation: _checks.Size2 = 1,
        dilation_patch: _checks.Size2 = 1,
    ) -> Tensor:
        """``[B, P, P, Ho, Wo]``, unscaled. ``P`` is ``2 * max_displacement + 1``, whatever
        ``dilation_patch`` is."""
        patch = 2 * _checks.count("Correlation", "max_displacement", max_displacement, least=0) + 1
        return _sample(
            input1, input2, kernel_size, patch, stride, padding, dilation, dilation_patch
        )


class Correlation(_OptionsModule):
    """:class:`CorrelationFunction` with its options fixed, and no padding by default."""

    _option_names = (
        "kernel_size",
        "max_displacement",
        "stride",
        "padding",
        "dilation",
        "dilation_patch",
    )

    def __init__(
        self,
        kernel_size: _checks.Size2 = 1,
        max_displacement: int = 1,
        stride: _checks.Size2 = 1,
        padding: _checks.Size2 = 0,
        dilation: _checks.Size2 = 1,
        dilation_patch: _checks.Size2 = 1,
    ) -> None:
        super().__init__(kernel_size, max_displacement, stride, padding, dilation, dilation_patch)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return CorrelationFunction.apply(input1, input2, **self._options())
