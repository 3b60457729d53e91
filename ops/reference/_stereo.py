import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.dtypes import promoted
from ._bilinear import weighted_sum


def disparity_volume(
    left: Tensor, right: Tensor, disparities: int, *, groups: int = 1, scale: float = 1.0
) -> Tensor:
    """The definition of :func:`matchops.disparity_volume`."""
    batch, channels, height, width = left.shape
    shape = batch, groups, channels // groups, height, width
    left, right = left.reshape(shape), pad(right.reshape(shape), (disparities, 0))
    x, planes = torch.arange(width, device=left.device), []
    for d in range(disparities):
        # Both factors are masked, so that a NaN in the one has no zero to multiply in the other.
        shifted, inside = right[..., disparities - d : disparities - d + width], x >= d
        planes.append((left.where(inside, 0) * shifted).sum(2).where(inside, 0))
    return scale * torch.stack(planes, 2)


def look_up_rows(rows: Tensor, position: Tensor, levels: int, radius: int, scale: float) -> Tensor:
    """``[B, levels * C * taps, H, W]`` from each pixel's rows, ``[B, H, W, C, D]``."""
    batch, height, width, channels, entries = rows.shape
    pixels, dtype = batch * height * width, rows.dtype
    # Each pixel is a sample: an image of one row, whose depth is the channels.
    rows = rows.reshape(pixels, channels, entries).transpose(1, 2)
    at = position.to(promoted(position.dtype)).reshape(pixels, 1, 1, 1)
    taps = torch.arange(-radius, radius + 1, device=rows.device)[:, None, None]
    top, found = (torch.zeros_like(taps), torch.zeros_like(at)), []
    for level in range(levels):
        if level:
            rows = rows[:, :-1:2] / 2 + rows[:, 1::2] / 2
        samples = weighted_sum(rows[:, None, :, None], top, (taps, at / 2**level))
        found.append(samples[:, :, 0].transpose(1, 2))
    count = levels * channels * (2 * radius + 1)
    out = scale * torch.cat(found, 1).reshape(batch, height, width, count)
    return out.permute(0, 3, 1, 2).to(dtype)


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """``[B, H, W, 1, W2]``: each pixel of ``left`` times the same row of ``right``."""
    return (left.permute(0, 2, 3, 1) @ right.permute(0, 2, 1, 3))[:, :, :, None]


class VolumePyramid:
    """The definition of :class:`matchops.VolumePyramid`."""

    def __init__(self, volume: Tensor, levels: int = 4, radius: int = 4) -> None:
        self._rows, self._options = volume.permute(0, 3, 4, 1, 2), (levels, radius, 1.0)

    def __call__(self, position: Tensor) -> Tensor:
        return look_up_rows(self._rows, position, *self._options)


class StereoPyramid:
    """The definition of :class:`matchops.StereoPyramid`."""

    def __init__(
        self, left: Tensor, right: Tensor, levels: int = 4, radius: int = 4, *, scale: float = 1.0
    ) -> None:
        self._rows, self._options = row_products(left, right), (levels, radius, scale)

    def __call__(self, x: Tensor) -> Tensor:
        return look_up_rows(self._rows, x, *self._options)
