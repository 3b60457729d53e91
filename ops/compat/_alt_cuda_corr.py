"""RAFT's compiled ``alt_cuda_corr``, as ``matchops.compat.install()`` offers it."""

from typing import Any

from torch import Tensor

from .._runtime import checks
from .._runtime.dtypes import without_autocast
from .._runtime.layout import unflatten
from ..functions._lookup import PyramidOptions
from ..functions._pyramid import PYRAMID, PYRAMID_BACKWARD

__all__ = ["backward", "forward"]


def _arguments(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> tuple[Any, ...]:
    """Those of a pyramid of one level, with the ``N`` lookups one below another."""
    op = "alt_cuda_corr"
    for name, tensor, dims in (
        ("fmap1", fmap1, "BHWC"),
        ("fmap2", fmap2, "BHWC"),
        ("coords", coords, "BNHW2"),
    ):
        checks.tensor(op, name, tensor)
        checks.features(op, name, tensor, dims)
    batch, height, width, channels = fmap1.shape
    checks.like(op, "fmap2", fmap2, "fmap1", fmap1, (batch, *fmap2.shape[1:3], channels))
    checks.shape(op, "coords", coords, (batch, coords.shape[1], height, width, 2))
    first = fmap1[:, None].expand(-1, coords.shape[1], -1, -1, -1)
    tensors = (t.flatten(1, 2).movedim(-1, 1) for t in (first, fmap2, coords))
    radius = checks.count(op, "radius", radius, least=0)
    return *tensors, PyramidOptions((fmap2.shape[1], fmap2.shape[2]), 1, radius, 1.0, x_major=True)


def forward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """From ``[B, H, W, C]``, ``[B, H2, W2, C]`` and ``[B, N, H, W, 2]``, a list of one
    ``[B, N, (2 * radius + 1) ** 2, H, W]``. It is not scaled, and dx is the slow index."""
    arguments = _arguments(fmap1, fmap2, coords, radius)
    volume = without_autocast(PYRAMID, *arguments)
    return [unflatten(volume, 2, coords.shape[1:3]).transpose(1, 2).contiguous()]


def backward(
    fmap1: Tensor, fmap2: Tensor, coords: Tensor, corr_grad: Tensor, radius: int
) -> list[Tensor]:
    """The gradients of the three tensors of ``forward``."""
    arguments = _arguments(fmap1, fmap2, coords, radius)
    shape = *coords.shape[:2], (2 * radius + 1) ** 2, *coords.shape[2:4]
    checks.tensor("alt_cuda_corr", "corr_grad", corr_grad)
    checks.like("alt_cuda_corr", "corr_grad", corr_grad, "fmap1", fmap1, shape)
    grads = PYRAMID_BACKWARD(corr_grad.transpose(1, 2).flatten(2, 3), *arguments, (True,) * 3)
    of_first, of_second, of_coords = (grad.movedim(1, -1) for grad in grads)
    of_first = of_first.unflatten(1, coords.shape[1:3])
    return [
        (of_first[:, 0] if coords.shape[1] == 1 else of_first.sum(1)).contiguous(),
        of_second.reshape(fmap2.shape).contiguous(),
        of_coords.reshape(coords.shape).contiguous(),
    ]
