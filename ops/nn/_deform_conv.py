"""Deformable convolution as a layer."""

import math

import torch
from torch import Tensor, nn

from .._runtime import checks
from .._runtime.checks import Size2
from ..functions._deform_conv import deform_conv2d


class DeformConv2d(nn.Module):
    """:func:`matchops.deform_conv2d` with its weight and bias, as in torchvision.

    The arguments, the initialisation and the state dict are those of ``nn.Conv2d``. Another layer
    predicts the offsets and the mask, whose shapes set the number of offset groups.

    Example:
        >>> layer = matchops.nn.DeformConv2d(16, 8, 3, padding=1)
        >>> layer(torch.randn(2, 16, 5, 7), torch.zeros(2, 18, 5, 7)).shape
        torch.Size([2, 8, 5, 7])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        op = "DeformConv2d"
        self.in_channels = checks.count(op, "in_channels", in_channels)
        self.out_channels = checks.count(op, "out_channels", out_channels)
        self.groups = checks.count(op, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{op}: groups must divide {in_channels} and {out_channels} channels, got {groups}"
            )
        self.kernel_size = checks.pair(op, "kernel_size", kernel_size)
        self.stride = checks.pair(op, "stride", stride)
        self.padding = checks.pair(op, "padding", padding)
        self.dilation = checks.pair(op, "dilation", dilation)
        for name in "kernel_size", "stride", "dilation":
            checks.size(op, name, getattr(self, name))
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"
