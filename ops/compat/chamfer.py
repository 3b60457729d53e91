"""Replaces ``dist_chamfer_3D`` of Groueix's ChamferDistancePytorch, which began in AtlasNet, and
``extensions/chamfer_dist`` of GRNet and PoinTr."""

from torch import Tensor, nn

from ..functions._nearest import nearest as _nearest
from ._function import DropInFunction as _DropInFunction

__all__ = [
    "ChamferDistanceL1",
    "ChamferDistanceL1_PM",
    "ChamferDistanceL2",
    "ChamferDistanceL2_split",
    "ChamferFunction",
    "chamfer_3DDist",
    "chamfer_3DFunction",
]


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


class ChamferFunction(_DropInFunction):
    @staticmethod
    def compute(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor]:
        """The squared distances of :func:`matchops.nearest`, both ways."""
        return _nearest(xyz1, xyz2)[0], _nearest(xyz2, xyz1)[0]


class _MeanDistance(nn.Module):
    """With ``ignore_zeros``, a batch of one loses its points whose coordinates sum to zero."""

    def __init__(self, ignore_zeros: bool = False) -> None:
        super().__init__()
        self.ignore_zeros = ignore_zeros

    def _mean(self, source: Tensor, target: Tensor, squared: bool) -> Tensor:
        if self.ignore_zeros and source.shape[0] == 1:
            source, target = (cloud[:, cloud[0].sum(1) != 0] for cloud in (source, target))
        return _nearest(source, target, squared=squared)[0].mean()


class ChamferDistanceL2_split(_MeanDistance):
    """The mean squared distance each way."""

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor]:
        return self._mean(xyz1, xyz2, True), self._mean(xyz2, xyz1, True)


class ChamferDistanceL2(_MeanDistance):
    """The sum of those two."""

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        return self._mean(xyz1, xyz2, True) + self._mean(xyz2, xyz1, True)


class ChamferDistanceL1(_MeanDistance):
    """Half the sum of the mean distance each way. Coincident points get no gradient, where the
    original gives NaN."""

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        return (self._mean(xyz1, xyz2, False) + self._mean(xyz2, xyz1, False)) / 2


class ChamferDistanceL1_PM(_MeanDistance):
    """The mean distance from ``xyz1`` to ``xyz2``."""

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        return self._mean(xyz1, xyz2, False)
