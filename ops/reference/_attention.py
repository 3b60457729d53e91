from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import LevelShapes
from .._runtime.dtypes import promoted
from .._runtime.tracing import jit_tracing
from ._bilinear import weighted_sum


def levels_as_list(level_shapes: LevelShapes) -> Sequence[Any]:
    if not isinstance(level_shapes, Tensor):
        return level_shapes
    if jit_tracing():  # where tensors serve as sizes, and a list would become a constant
        return [pair.unbind() for pair in level_shapes.unbind()]
    return level_shapes.tolist()


def deform_attention(
    value: Tensor,
    level_shapes: LevelShapes,
    location: Tensor,
    weight: Tensor,
    *,
    softmax: bool = False,
    level_points: Sequence[int] | None = None,
) -> Tensor:
    """The definition of :func:`matchops.deform_attention`."""
    shapes, (batch, _, heads, depth) = levels_as_list(level_shapes), value.shape
    counts = list(level_points or [weight.shape[4]] * len(shapes))
    weight = weight.flatten(3).softmax(3) if softmax else weight.flatten(3)
    xs, ys = (
        axis.flatten(3).split(counts, 3)
        for axis in location.to(promoted(location.dtype)).unbind(-1)
    )
    maps = value.split([height * width for height, width in shapes], 1)
    origin = torch.zeros((), dtype=torch.int64, device=value.device)
    samples = [
        weighted_sum(
            cells.reshape(batch, height, width, heads, depth),
            (origin, y * height - 0.5),
            (origin, x * width - 0.5),
            weights,
        )
        for cells, (height, width), x, y, weights in zip(
            maps, shapes, xs, ys, weight.split(counts, 3), strict=True
        )
    ]
    return torch.stack(samples).sum(0).flatten(2).to(value.dtype)
