"""Replaces the ``correlation_package`` of NVIDIA's flownet2-pytorch."""

from torch import Tensor

from ..functions._correlation import correlation as _correlation
from ..nn._options import OptionsModule as _OptionsModule
from . import _features

__all__ = ["Correlation"]


class Correlation(_OptionsModule):
    """FlowNetC's correlation, the mean over the channels and the kernel.

    Args:
        pad_size: Zeros around both maps. The output keeps their size where this is
            ``max_displacement + kernel_size // 2``.
        kernel_size: The neighbourhood that is summed; odd. The original's default is not usable.
        max_displacement: The radius of the patch, in pixels.
        stride1: Pixels between outputs.
        stride2: Pixels between displacements.
        corr_multiply: Ignored.
    """

    pad_size: int
    kernel_size: int
    max_displacement: int
    stride1: int
    stride2: int

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 0,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__(
            pad_size=pad_size,
            kernel_size=kernel_size,
            max_displacement=max_displacement,
            stride1=stride1,
            stride2=stride2,
            corr_multiply=corr_multiply,
        )

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        op, k = "flownet2.Correlation", self.kernel_size
        if k < 1 or k % 2 == 0:
            raise ValueError(f"{op}: kernel_size must be odd and positive, got {k}")
        for name, least in ("max_displacement", 0), ("stride1", 1), ("stride2", 1):
            if (value := getattr(self, name)) < least:
                raise ValueError(f"{op}: {name} must be at least {least}, got {value}")
        channels = _features.channels(op, "input1", input1)
        border = self.max_displacement + k // 2 - self.pad_size
        height, width = input1.shape[2] - 2 * border, input1.shape[3] - 2 * border
        if height < 1 or width < 1:
            raise ValueError(
                f"{op}: input1 must be larger than {2 * border} pixels each way with pad_size "
                f"{self.pad_size}, got {tuple(input1.shape[2:])}"
            )
        volume = _correlation(
            input1,
            input2,
            2 * (self.max_displacement // self.stride2) + 1,
            kernel_size=k,
            stride=self.stride1,
            padding=self.pad_size - self.max_displacement + k // 2,
            patch_dilation=self.stride2,
            scale=1 / (k * k * channels),
        )
        if k > 1:
            rows, columns = ((size + self.stride1 - 1) // self.stride1 for size in (height, width))
            volume = volume[..., :rows, :columns]
        return volume.contiguous()
