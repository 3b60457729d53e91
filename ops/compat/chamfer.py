"""Replaces ``dist_chamfer_3D`` of Groueix's ChamferDistancePytorch, which began in AtlasNet."""

from torch import Tensor, nn

from ..functions._nearest import nearest as _nearest
from ._function import DropInFunction as _DropInFunction

__all__ = ["chamfer_3DDist", "chamfer_3DFunction"]


class chamfer_3DFunction(_DropInFunction):
    @staticmethod
    def compute(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """``dist1, dist2, idx1, idx2``: :func:`matchops.nearest` both ways, with int32 indices."""
        (dist1, idx1), (dist2, idx2) = _nearest(xyz1, xyz2), _nearest(xyz2, xyz1)
        return dist1, dist2, idx1.int(), idx2.int()


class chamfer_3DDist(nn.Module):
    """:class:`chamfer_3DFunction` as a module."""

    def forward(self, input1: Tensor, input2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return chamfer_3DFunction.apply(input1, input2)
