import torch
from torch import Tensor

from .._dtypes import promoted
from ._bilinear import weighted_sum


def correlation_lookup(
    first: Tensor, second: Tensor, coords: Tensor, radius: int = 4, *, scale: float = 1.0
) -> Tensor:
    """The definition of :func:`matchops.correlation_lookup`."""
    # Each sample is a group of one point: [B, H, W, taps of a row, 1, 1].
    x, y = coords.to(promoted(coords.dtype))[..., None, None, None].unbind(1)
    images, features = second.movedim(1, 3)[:, :, :, None], first.movedim(1, 3)[:, :, :, None, None]
    shifts = torch.arange(-radius, radius + 1, device=coords.device)[:, None, None]
    rows = [
        (features * weighted_sum(images, (dy, y), (shifts, x), torch.ones_like(x))).sum((4, 5))
        for dy in shifts
    ]
    return (scale * torch.cat(rows, 3)).movedim(3, 1).to(first.dtype)


class CorrelationPyramid:
    """The definition of :class:`matchops.CorrelationPyramid`."""

    def __init__(
        self,
        first: Tensor,
        second: Tensor,
        levels: int = 4,
        radius: int = 4,
        *,
        scale: float = 1.0,
    ) -> None:
        self._first, self._levels, self._radius, self._scale = first, [second], radius, scale
        for _ in range(levels - 1):
            height, width = second.shape[2] // 2, second.shape[3] // 2
            even = second[:, :, : 2 * height, : 2 * width]
            second = even.reshape(*even.shape[:2], height, 2, width, 2).mean((3, 5))
            self._levels.append(second)

    def __call__(self, coords: Tensor) -> Tensor:
        volumes = [
            correlation_lookup(self._first, second, coords / 2**i, self._radius, scale=self._scale)
            for i, second in enumerate(self._levels)
        ]
        return torch.cat(volumes, 1)
