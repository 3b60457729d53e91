"""Positions for the operators that take them."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def pixels(size: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """``[len(size), *size]``: each cell's index along each axis."""
    axes = (torch.arange(length, device=device) for length in size)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def smooth_flow(batch: int, size: tuple[int, ...], spread: float) -> Tensor:
    """It varies over about 32 cells, and has a quarter pixel of noise."""
    coarse = torch.randn(batch, len(size), *(length // 32 + 2 for length in size))
    smooth = interpolate(spread * coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")
    return smooth + 0.25 * torch.randn_like(smooth)
