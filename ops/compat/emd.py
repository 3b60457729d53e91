"""Replaces the two common wrappers of the approxmatch kernels."""

from torch import Tensor, nn

from .. import _checks
from ..functions._approx_emd import approx_emd as _approx_emd

__all__ = ["EMD", "earth_mover_distance"]


class EMD(nn.Module):
    """:func:`matchops.approx_emd` of ``[B, N, 3]`` and ``[B, M, 3]``: plain distances, ``[B]``."""

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        return _approx_emd(xyz1, xyz2)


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
    return _approx_emd(*clouds, squared=True)
