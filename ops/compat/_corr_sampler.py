"""The compiled module ``corr_sampler`` of RAFT-Stereo. Each function returns a list of one."""

from torch import Tensor

from .._runtime.dtypes import promoted
from ..functions._row_lookup import ROW_LOOKUP_BACKWARD, Options
from .raft_stereo import CorrSampler

__all__ = ["backward", "forward"]


def forward(volume: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    return [CorrSampler.compute(volume, coords, radius)]


def backward(volume: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    inputs = volume[:, :, :, None], coords[:, :1].to(promoted(volume.dtype))
    return [
        ROW_LOOKUP_BACKWARD(corr_grad, *inputs, Options(1, radius), (True, False))[0][..., 0, :]
    ]
