"""Deformable DETR's compiled ``MultiScaleDeformableAttention``, as ``matchops.compat.install()``
offers it. The start indices, which follow from the shapes, and ``im2col_step`` are ignored."""

from torch import Tensor

from .._runtime import checks
from .._runtime.checks import LevelShapes
from .._runtime.dtypes import without_autocast
from ..functions._attention import ATTENTION_BACKWARD, deform_attention, parse

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: LevelShapes,
    level_start_index: Tensor | None,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    """:func:`matchops.deform_attention`."""
    return without_autocast(deform_attention, value, spatial_shapes, sampling_loc, attn_weight)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: LevelShapes,
    level_start_index: Tensor | None,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """The gradients of ``value``, ``sampling_loc`` and ``attn_weight``."""
    op = "ms_deform_attn_backward"
    checks.tensor(op, "grad_output", grad_output)
    arguments = parse(op, value, spatial_shapes, sampling_loc, attn_weight, softmax=False)
    return list(ATTENTION_BACKWARD(grad_output, *arguments, (True,) * 3))
