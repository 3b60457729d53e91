"""Replaces the two common wrappers of the approxmatch kernels.

They exist to reproduce published numbers. So unlike :func:`matchops.approx_emd` they round the
points' masses down to whole numbers, and never scale the clouds.
"""

from torch import Tensor, nn

from .._runtime import checks as _checks
from ..functions._approx_emd import classic_emd as _classic_emd
from ._function import DropInFunction as _DropInFunction

__all__ = ["EMD", "EarthMoverDistanceFunction", "earth_mover_distance"]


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
