"""Replaces the ``ops`` folder of Deformable DETR (Zhu et al., 2021) and its descendants."""

from torch import Tensor

from ..functions._attention import LevelShapes as _LevelShapes
from ..functions._attention import deform_attention as _deform_attention
from ..nn._attention import DeformAttention as _DeformAttention

__all__ = ["MSDeformAttn", "MSDeformAttnFunction"]


class MSDeformAttnFunction:
    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: _LevelShapes,
        value_level_start_index: Tensor | None,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        """:func:`matchops.deform_attention`. The start indices, which follow from the shapes, and
        ``im2col_step`` are ignored."""
        return _deform_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


class MSDeformAttn(_DeformAttention):
    """:class:`matchops.nn.DeformAttention`."""

    im2col_step = 64

    def _reset_parameters(self) -> None:
        """The name by which models that are built on the original initialise it again."""
        self.reset_parameters()
