import torch
from torch import Tensor

from ._clouds import with_rows


def gather_points(features: Tensor, index: Tensor, weight: Tensor | None = None) -> Tensor:
    """The definition of :func:`matchops.gather_points`. An index out of range gives NaN."""
    _, points, channels = features.shape
    padded = with_rows(with_rows(features, 1), 1, torch.nan)
    index = index.long()
    rows = index.where((index >= 0) & (index < points), points + (index != -1).long())
    out = padded.gather(1, rows.flatten(1)[..., None].expand(-1, -1, channels))
    out = out.reshape(*index.shape, channels)
    if weight is None:
        return out
    return (out * weight[..., None]).where(index[..., None] != -1, 0).sum(2)
