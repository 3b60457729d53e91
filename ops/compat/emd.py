"""Replaces the Earth Mover's Distances of Lucas Caccia, PyTorchEMD, PointFlow and MSN.

The first three wrap the approxmatch kernels, and exist to reproduce published numbers. So unlike
:func:`matchops.approx_emd` they round the points' masses down to whole numbers, and never scale
the clouds.
"""

import math

from torch import Tensor, nn

from .._runtime import checks as _checks
from ..functions._approx_emd import classic_emd as _classic_emd
from ..functions._emd import emd_match as _emd_match
from ..functions._gather import gather_points as _gather_points
from ._function import DropInFunction as _DropInFunction
from .chamfer import ChamferFunction as _ChamferFunction

__all__ = [
    "EMD",
    "EarthMoverDistanceFunction",
    "MatchCostFunction",
    "NNDistanceFunction",
    "earth_mover_distance",
    "emdFunction",
    "emdModule",
    "match_cost",
    "nn_distance",
]


class EMD(nn.Module):
    """Caccia's, of ``[B, N, 3]`` and ``[B, M, 3]``: plain distances, ``[B]``."""

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        return _classic_emd(xyz1, xyz2, squared=False)


class EarthMoverDistanceFunction(_DropInFunction):
    @staticmethod
    def compute(xyz1: Tensor, xyz2: Tensor) -> Tensor:
        """PyTorchEMD's, of ``[B, N, 3]`` and ``[B, M, 3]``: squared distances, ``[B]``."""
        return _classic_emd(xyz1, xyz2, squared=True)


def earth_mover_distance(xyz1: Tensor, xyz2: Tensor, transpose: bool = True) -> Tensor:
    """PyTorchEMD's: squared distances, ``[B]``.

    The clouds are ``[B, 3, N]``, or ``[B, N, 3]`` without ``transpose``. A single cloud needs no
    ``B``, and gives ``[1]``.
    """
    clouds = []
    for name, cloud in ("xyz1", xyz1), ("xyz2", xyz2):
        _checks.tensor("earth_mover_distance", name, cloud)
        batch = cloud[None] if cloud.ndim == 2 else cloud
        if batch.ndim != 3 or batch.shape[1 if transpose else 2] not in (2, 3):
            raise ValueError(
                f"earth_mover_distance: {name} must have shape "
                f"{'[B, 3, N]' if transpose else '[B, N, 3]'} with transpose={transpose}, "
                f"got {tuple(cloud.shape)}"
            )
        clouds.append(batch.mT if transpose else batch)
    return _classic_emd(clouds[0], clouds[1], squared=True)


class MatchCostFunction(_DropInFunction):
    @staticmethod
    def compute(seta: Tensor, setb: Tensor) -> Tensor:
        """PointFlow's: plain distances, ``[B]``. It leaves out the last of the ten levels, which
        would match whatever mass remains."""
        return _classic_emd(seta, setb, squared=False, levels=9)


class NNDistanceFunction(_DropInFunction):
    @staticmethod
    def compute(seta: Tensor, setb: Tensor) -> tuple[Tensor, Tensor]:
        """PointFlow's: each point's squared distance to the other cloud, both ways."""
        return _ChamferFunction.compute(seta, setb)


match_cost, nn_distance = MatchCostFunction.apply, NNDistanceFunction.apply


class emdFunction(_DropInFunction):
    @staticmethod
    def compute(xyz1: Tensor, xyz2: Tensor, eps: float, iters: int) -> tuple[Tensor, Tensor]:
        """MSN's: the squared distance of each point to its match, and that match in int32.

        The matching is that of :func:`matchops.emd_match`, which needs neither ``eps`` nor
        ``iters``. As in the original, the gradient of ``xyz2`` is zero.
        """
        _checks.tensor("emdFunction", "xyz1", xyz1)
        _checks.tensor("emdFunction", "xyz2", xyz2)
        x, y = xyz1.float(), xyz2.float()
        match, fixed = _emd_match(x, y), y.lerp(y.detach(), 1)
        squares = (x - _gather_points(fixed, match)).square().sum(2)
        return squares.masked_fill(match < 0, math.nan), match.int()


class emdModule(nn.Module):
    """:class:`emdFunction` as a module."""

    def forward(
        self, input1: Tensor, input2: Tensor, eps: float, iters: int
    ) -> tuple[Tensor, Tensor]:
        return emdFunction.apply(input1, input2, eps, iters)
