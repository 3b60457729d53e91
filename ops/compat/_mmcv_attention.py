"""mmcv's multi-scale deformable attention."""

from typing import Any

from torch import Tensor, nn

from .._runtime.checks import LevelShapes
from ..nn._attention import DeformAttention
from ._function import DropInFunction
from .msda import MSDeformAttnFunction


class MultiScaleDeformableAttnFunction(DropInFunction):
    @staticmethod
    def compute(
        value: Tensor,
        value_spatial_shapes: LevelShapes,
        value_level_start_index: Tensor | None,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        """As Deformable DETR's, but it casts the locations and weights to the value's dtype."""
        points = sampling_locations.to(value.dtype), attention_weights.to(value.dtype)
        return MSDeformAttnFunction.compute(value, value_spatial_shapes, None, *points, im2col_step)


class MultiScaleDeformableAttention(DeformAttention):
    """:class:`matchops.nn.DeformAttention` with dropout and a residual connection, whose tensors
    have the sequence first unless ``batch_first``."""

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: Any = None,
        init_cfg: Any = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__(embed_dims, num_levels, num_heads, num_points)
        self.embed_dims, self.num_heads = embed_dims, num_heads
        self.num_levels, self.num_points = num_levels, num_points
        self.im2col_step, self.batch_first = im2col_step, batch_first
        self.norm_cfg, self.init_cfg = norm_cfg, init_cfg
        self.dropout = nn.Dropout(dropout)
        if (width := int(embed_dims * value_proj_ratio)) != embed_dims:
            if width % num_heads:
                raise ValueError(
                    f"{type(self).__name__}: value_proj_ratio must leave channels that divide into "
                    f"{num_heads} heads, got {width}"
                )
            self.value_proj = nn.Linear(embed_dims, width)
            self.output_proj = nn.Linear(width, embed_dims)
            self.reset_parameters()

    def reset_parameters(self) -> None:
        self.init_weights()

    def init_weights(self) -> None:
        """The name that OpenMMLab's models call, and override."""
        super().reset_parameters()

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: LevelShapes | None = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """``dropout(attention) + identity``. ``value`` and ``identity``, which may also be called
        ``residual``, default to the query without ``query_pos``. ``key`` is ignored."""
        if reference_points is None or spatial_shapes is None:
            raise TypeError(f"{type(self).__name__}: needs reference_points and spatial_shapes")
        identity = kwargs.get("residual") if identity is None else identity
        asking = query if query_pos is None else query + query_pos
        cells, batch = query if value is None else value, 0 if self.batch_first else 1
        out = super().forward(
            asking.transpose(0, batch),
            reference_points,
            cells.transpose(0, batch),
            spatial_shapes,
            input_padding_mask=key_padding_mask,
        )
        return self.dropout(out.transpose(0, batch)) + (query if identity is None else identity)
