import torch
from torch import Tensor, nn

from .._runtime import checks
from .._runtime.dtypes import promoted
from ..functions._correlation import correlation


def _block(inputs: int, outputs: int, kernel_size: int, depthwise: bool) -> nn.Sequential:
    groups = inputs if depthwise else 1
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size, padding=kernel_size // 2, groups=groups),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 1),
    )


class LocalCorr(nn.Module):
    """Refines a coarse match from the 9x9 correlation around it, as DKM's layer of this name does.

    It loads that layer's checkpoints.

    Args:
        in_dim: Channels of the correlation, which has 81.
        hidden_dim: Channels of each block; with ``dw``, a multiple of ``in_dim``.
        out_dim: Channels of the result: any certainties, then two of displacement.
        dw: Whether each block's first convolution is depthwise.
        kernel_size: Of that convolution.
        hidden_blocks: How many blocks follow the first.

    Example:
        >>> x, y = torch.randn(2, 1, 8, 6, 6)
        >>> certainty, shift = matchops.nn.LocalCorr(out_dim=3)(x, y, torch.zeros(1, 2, 6, 6))
        >>> certainty.shape, shift.shape
        (torch.Size([1, 1, 6, 6]), torch.Size([1, 2, 6, 6]))
    """

    def __init__(
        self,
        in_dim: int = 81,
        hidden_dim: int = 16,
        out_dim: int = 2,
        dw: bool = False,
        kernel_size: int = 5,
        hidden_blocks: int = 3,
    ) -> None:
        super().__init__()
        if in_dim != 81:
            raise ValueError(f"LocalCorr: in_dim must be 81, for a 9x9 patch, got {in_dim}")
        if dw and hidden_dim % in_dim:
            raise ValueError(
                f"LocalCorr: with dw, hidden_dim must be a multiple of {in_dim}, got {hidden_dim}"
            )
        self.block1 = _block(in_dim, hidden_dim, kernel_size, dw)
        self.hidden_blocks = nn.Sequential(
            *(_block(hidden_dim, hidden_dim, kernel_size, dw) for _ in range(hidden_blocks))
        )
        self.out_conv = nn.Conv2d(hidden_dim, out_dim, 1)

    def forward(self, x: Tensor, y: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``(certainty, displacement)``, ``[B, out_dim - 2, H, W]`` and ``[B, 2, H, W]``.

        Args:
            x: ``[B, C, H, W]`` features. Of the three inputs, only this one gets a gradient.
            y: ``[B, C, H2, W2]`` features of the other image.
            flow: ``[B, 2, H, W]``, the position ``(x, y)`` in [-1, 1] of each pixel's match.
        """
        checks.features("LocalCorr", "x", x, "BCHW")
        batch, _, height, width = x.shape
        if flow.shape != (batch, 2, height, width):
            raise ValueError(
                f"LocalCorr: flow must have shape {(batch, 2, height, width)}, "
                f"got {tuple(flow.shape)}"
            )
        with torch.no_grad():
            # Positions may be float32 beside half features, and are never rounded to them.
            dtype = promoted(y.dtype, flow.dtype)
            grid = flow.permute(0, 2, 3, 1).to(dtype)
            warped = nn.functional.grid_sample(y.to(dtype), grid, align_corners=False).to(y.dtype)
        refined = self.out_conv(self.hidden_blocks(self.block1(self._correlate(x, warped))))
        certainty, displacement = refined.tensor_split([-2], 1)
        return certainty, displacement

    def _correlate(self, x: Tensor, warped: Tensor) -> Tensor:
        return correlation(x, warped, 9, scale=1 / checks.channels("LocalCorr", "x", x))
