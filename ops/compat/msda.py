"""Replaces the ``ops`` folder of Deformable DETR (Zhu et al., 2021) and its descendants."""

from torch import Tensor

from .._runtime import dtypes as _dtypes
from .._runtime.checks import LevelShapes as _LevelShapes
from ..functions._attention import deform_attention as _deform_attention
from ..nn._attention import DeformAttention as _DeformAttention
from . import _precision
from ._function import DropInFunction as _DropInFunction

__all__ = ["MSDeformAttn", "MSDeformAttnFunction", "ms_deform_attn_core_pytorch"]


def _attend(value: Tensor, shapes: _LevelShapes, location: Tensor, weight: Tensor) -> Tensor:
    location, weight = _precision.beside(value, location), _precision.beside(value, weight)
    return _dtypes.without_autocast(_deform_attention, value, shapes, location, weight)


class MSDeformAttnFunction(_DropInFunction):
    @staticmethod
    def compute(
        value: Tensor,
        value_spatial_shapes: _LevelShapes,
        value_level_start_index: Tensor | None,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        """:func:`matchops.deform_attention`. The start indices, which follow from the shapes, and
        ``im2col_step`` are ignored."""
        return _attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def ms_deform_attn_core_pytorch(
    value: Tensor,
    value_spatial_shapes: _LevelShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """The same, also on the kernels. Under autocast it computes in float32, as the original's
    ``grid_sample`` does."""
    value = _dtypes.widened(value) if _dtypes.under_autocast(value) else value
    return _attend(value, value_spatial_shapes, sampling_locations, attention_weights)


class MSDeformAttn(_DeformAttention):
    """:class:`matchops.nn.DeformAttention`."""

    im2col_step = 64

    def reset_parameters(self) -> None:
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """The name that models which are built on the original call, and override."""
        super().reset_parameters()
