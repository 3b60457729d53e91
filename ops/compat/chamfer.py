"""Replaces ``dist_chamfer_3D`` of Groueix's ChamferDistancePytorch, which began in AtlasNet."""

from torch import Tensor, nn

from ..functions._nearest import nearest as _nearest

__all__ = ["chamfer_3DDist"]


class chamfer_3DDist(nn.Module):
    """``dist1, dist2, idx1, idx2``: :func:`matchops.nearest` both ways, with int32 indices."""

    def forward(self, input1: Tensor, input2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        (dist1, idx1), (dist2, idx2) = _nearest(input1, input2), _nearest(input2, input1)
        return dist1, dist2, idx1.int(), idx2.int()
