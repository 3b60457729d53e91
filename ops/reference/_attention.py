import torch
from torch import Tensor

from .._dtypes import promoted
from ..functions._attention import LevelShapes
from ._bilinear import weighted_sum


def deform_attention(
    value: Tensor,
    level_shapes: LevelShapes,
    location: Tensor,
    weight: Tensor,
    *,
    softmax: bool = False,
) -> Tensor:
    """The definition of :func:`matchops.deform_attention`."""
    shapes = level_shapes.tolist() if isinstance(level_shapes, Tensor) else level_shapes
    weight = weight.flatten(3).softmax(3).view_as(weight) if softmax else weight
    x, y = location.to(promoted(location.dtype)).unbind(5)
    origin = torch.zeros((), dtype=torch.int64, device=value.device)
    samples = [
        weighted_sum(
            cells.unflatten(1, (height, width)),
            (origin, y[:, :, :, level] * height - 0.5),
            (origin, x[:, :, :, level] * width - 0.5),
            weight[:, :, :, level],
        )
        for level, (cells, (height, width)) in enumerate(
            zip(value.split([height * width for height, width in shapes], 1), shapes, strict=True)
        )
    ]
    return torch.stack(samples).sum(0).flatten(2).to(value.dtype)
