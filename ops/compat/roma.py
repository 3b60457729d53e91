"""The local correlation of RoMa (Edstedt et al., 2024), as ``romatch`` has it."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from .. import _checks
from .._dtypes import promoted
from ..functions._lookup import correlation_lookup
from ._features import channels

__all__ = ["local_correlation"]


def local_correlation(
    feature0: Tensor,
    feature1: Tensor,
    local_radius: int,
    warp: Tensor,
    *,
    use_custom_corr: bool = False,
    padding_mode: str = "zeros",
    sample_mode: str = "bilinear",
) -> Tensor:
    """``[B, (2 * local_radius + 1) ** 2, H, W]``, around ``warp``: ``[B, 2, H, W]`` in [-1, 1].

    Only ``feature0`` gets a gradient. The result has its dtype, or is float32 with
    ``use_custom_corr``. Maps of unequal sizes, whose taps are not whole pixels apart, and other
    modes than the defaults run in plain PyTorch.
    """
    op = "local_correlation"
    scale = channels(op, "feature0", feature0) ** -0.5
    channels(op, "feature1", feature1)
    _checks.tensor(op, "warp", warp)
    batch, _, height, width = feature0.shape
    _checks.shape(op, "warp", warp, (batch, 2, height, width))
    wide = promoted(feature0.dtype)
    second, (x, y) = feature1.detach(), warp.detach().to(wide).unbind(1)
    if (second.shape[2:], padding_mode, sample_mode) == ((height, width), "zeros", "bilinear"):
        coords = torch.stack(
            [x * (width / 2) + (width - 1) / 2, y * (height / 2) + (height - 1) / 2], 1
        )
        second = second.to(feature0.dtype)
        out = correlation_lookup(feature0, second, coords, local_radius, scale=scale).contiguous()
    else:
        radius = _checks.count(op, "local_radius", local_radius, least=0)
        second, steps = second.to(wide), range(-2 * radius, 2 * radius + 1, 2)
        grids = (torch.stack([x + j / width, y + i / height], 3) for i in steps for j in steps)
        samples = (grid_sample(second, grid, sample_mode, padding_mode, False) for grid in grids)
        out = scale * torch.stack([(feature0 * sample).sum(1) for sample in samples], 1)
    return out.to(torch.float32 if use_custom_corr else feature0.dtype)
