"""The local correlation of RoMa (Edstedt et al., 2024), as ``romatch`` has it."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from .._runtime import checks as _checks
from .._runtime.dtypes import promoted, without_autocast
from ..functions._lookup import correlation_lookup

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

    Only ``feature0`` gets a gradient. The result has its dtype, but ``use_custom_corr`` computes
    in float32. Maps of unequal sizes, whose taps are not whole pixels apart, reflection
    padding and other sample modes run in plain PyTorch.
    """
    op = "local_correlation"
    scale = _checks.channels(op, "feature0", feature0) ** -0.5
    _checks.channels(op, "feature1", feature1)
    _checks.tensor(op, "warp", warp)
    batch, _, height, width = feature0.shape
    _checks.shape(op, "warp", warp, (batch, 2, height, width))
    result_dtype = torch.float32 if use_custom_corr else feature0.dtype
    dtype = torch.float32 if use_custom_corr else promoted(feature0.dtype, feature1.dtype)
    first, second = feature0.to(dtype), feature1.detach().to(dtype)
    x, y = warp.detach().to(promoted(dtype)).unbind(1)
    has_kernels = padding_mode in ("zeros", "border") and sample_mode == "bilinear"
    if has_kernels and second.shape[2:] == (height, width):
        coords = torch.stack([(x + 1) * width - 1, (y + 1) * height - 1], 1) / 2
        out = without_autocast(
            correlation_lookup,
            first,
            second,
            coords,
            local_radius,
            scale=scale,
            padding_mode=padding_mode,
        )
    else:
        radius = _checks.count(op, "local_radius", local_radius, least=0)
        second, steps = second.to(x.dtype), range(-2 * radius, 2 * radius + 1, 2)
        grids = (torch.stack([x + j / width, y + i / height], 3) for i in steps for j in steps)
        samples = (grid_sample(second, grid, sample_mode, padding_mode, False) for grid in grids)
        out = scale * torch.stack([(first * sample).sum(1) for sample in samples], 1)
    return out.to(result_dtype).contiguous()
