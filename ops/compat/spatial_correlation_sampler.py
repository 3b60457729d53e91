"""Replaces Clément Pinard's ``spatial_correlation_sampler`` package."""

from torch import Tensor

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from .._runtime.layout import unflatten as _unflatten
from ..functions._correlation import correlation as _correlation
from ..nn._options import OptionsModule as _OptionsModule
from . import _precision
from ._function import DropInFunction as _DropInFunction

__all__ = [
    "SpatialCorrelationSampler",
    "SpatialCorrelationSamplerFunction",
    "spatial_correlation_sample",
]


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: _checks.Size2 = 1,
    patch_size: _checks.Size2 = 1,
    stride: _checks.Size2 = 1,
    padding: _checks.Size2 = 0,
    dilation: _checks.Size2 = 1,
    dilation_patch: _checks.Size2 = 1,
) -> Tensor:
    """:func:`matchops.correlation`, unscaled, as ``[B, patch_h, patch_w, Ho, Wo]``."""
    patch = _checks.pair("spatial_correlation_sample", "patch_size", patch_size)
    volume = _dtypes.without_autocast(
        _correlation,
        *_precision.alike(input1, input2),
        patch,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        patch_dilation=dilation_patch,
    )
    return _unflatten(volume.contiguous(), 1, patch)


class SpatialCorrelationSamplerFunction(_DropInFunction):
    """``apply`` is :func:`spatial_correlation_sample`."""

    compute = staticmethod(spatial_correlation_sample)


class SpatialCorrelationSampler(_OptionsModule):
    """:func:`spatial_correlation_sample` with its options fixed."""

    _option_names = "kernel_size", "patch_size", "stride", "padding", "dilation", "dilation_patch"

    def __init__(
        self,
        kernel_size: _checks.Size2 = 1,
        patch_size: _checks.Size2 = 1,
        stride: _checks.Size2 = 1,
        padding: _checks.Size2 = 0,
        dilation: _checks.Size2 = 1,
        dilation_patch: _checks.Size2 = 1,
    ) -> None:
        super().__init__(kernel_size, patch_size, stride, padding, dilation, dilation_patch)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return spatial_correlation_sample(input1, input2, **self._options())
