"""What ``patch`` puts into other libraries' layers: their methods and functions, on matchops.

Each computes in the dtype of the features that it is given, under autocast too.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._runtime import checks
from .._runtime.checks import LevelShapes
from .._runtime.dtypes import promoted, under_autocast, widened, without_autocast
from ..functions._attention import deform_attention
from ..functions._deform_conv import deform_conv2d
from ..functions._pyramid import CorrelationPyramid, look_up
from ._precision import beside


def attend(
    value: Tensor,
    shapes: LevelShapes,
    location: Tensor,
    weight: Tensor,
    level_points: Sequence[int] | None = None,
    method: str = "default",
) -> Tensor:
    """transformers' ``multi_scale_deformable_attention``, and with the last two its ``…_v2``."""
    if method != "default":
        raise NotImplementedError(f"patch: the sampling method must be 'default', got {method!r}")
    points = beside(value, location), beside(value, weight)
    return without_autocast(deform_attention, value, shapes, *points, level_points=level_points)


def attention_forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: LevelShapes,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """transformers' ``MultiScaleDeformableAttention.forward``."""
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def convolution_forward(
    self: Any, input: Tensor, offset: Tensor, mask: Tensor | None = None
) -> Tensor:
    """torchvision's ``DeformConv2d.forward``."""
    weight, bias = self.weight, self.bias
    if under_autocast(input):
        weight, bias = weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
    arguments = weight, bias, self.stride, self.padding, self.dilation, beside(input, mask)
    return without_autocast(deform_conv2d, input, beside(input, offset), *arguments).contiguous()


def build_pyramid(self: Any, fmap1: Tensor, fmap2: Tensor) -> None:
    """This and the next are the methods of the ``CorrBlock`` of torchvision's RAFT. Autocast casts
    its maps, as it does for the product of all pairs."""
    scale = checks.channels("CorrBlock", "fmap1", fmap1) ** -0.5
    self.corr_pyramid = CorrelationPyramid(fmap1, fmap2, self.num_levels, self.radius, scale=scale)


def index_pyramid(self: Any, centroids_coords: Tensor) -> Tensor:
    def at(coords: Tensor) -> Tensor:
        return look_up(self.corr_pyramid, coords, x_major=True, channels_last=False)

    volume = without_autocast(at, widened(centroids_coords))
    return volume.to(promoted(volume.dtype, centroids_coords.dtype))
