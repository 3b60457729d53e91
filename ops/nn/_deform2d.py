import torch
from torch import Tensor, nn

from .._runtime import checks
from .._runtime.checks import Size2
from ..functions._deform2d_launch import count_points, parse_options
from ..functions._deform2d_packed import deform2d_packed
from ._initialise import reset_linear


class Deform2d(nn.Module):
    """The DCNv4 layer: :func:`matchops.deform2d` with offsets and weights predicted from the input.

    It takes and returns ``[B, H, W, C]``. It loads the checkpoints of the ``DCNv4`` module and is
    initialised as that is, with all offsets and weights at zero.

    Args:
        channels: ``C``.
        kernel_size: The grid of points, odd; an int or ``(height, width)``.
        groups: How many groups of channels have points of their own.
        dilation: Pixels between the points of the grid.
        offset_scale: Stretches both the grid and the offsets.
        softmax: Whether the weights of a group's points go through a softmax.
        remove_center: Whether to leave out the middle point.
        dw_kernel_size: An odd size for a depthwise convolution ahead of the prediction, or None.
        center_feature_scale: Whether a learned gate for each group mixes the unsampled value in.
        output_bias: Whether the output's projection has a bias.
        pointwise: Whether to project the value before sampling and the output after it.

    Example:
        >>> matchops.nn.Deform2d(32, groups=2)(torch.randn(1, 6, 7, 32)).shape
        torch.Size([1, 6, 7, 32])
    """

    def __init__(
        self,
        channels: int,
        kernel_size: Size2 = 3,
        *,
        groups: int = 4,
        dilation: Size2 = 1,
        offset_scale: float = 1.0,
        softmax: bool = False,
        remove_center: bool = False,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        output_bias: bool = True,
        pointwise: bool = True,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        if checks.count(op, "channels", channels) % checks.count(op, "groups", groups):
            raise ValueError(f"{op}: channels must divide into {groups} groups, got {channels}")
        kernel, steps = (
            checks.pair(op, *named)
            for named in (("kernel_size", kernel_size), ("dilation", dilation))
        )
        checks.size(op, "kernel_size", kernel)
        checks.size(op, "dilation", steps)
        if any(step * (taps - 1) % 2 for taps, step in zip(kernel, steps, strict=True)):
            raise ValueError(f"{op}: kernel_size must be odd to keep the size, got {kernel_size}")
        if (
            dw_kernel_size is not None
            and checks.count(op, "dw_kernel_size", dw_kernel_size) % 2 == 0
        ):
            raise ValueError(f"{op}: dw_kernel_size must be odd, got {dw_kernel_size}")
        self.channels, self.kernel_size, self.groups = channels, kernel_size, groups
        self.dilation, self.offset_scale = dilation, offset_scale
        self.softmax, self.remove_center = bool(softmax), bool(remove_center)
        self.dw_kernel_size, self.center_feature_scale = dw_kernel_size, center_feature_scale
        self.pointwise = pointwise

        # In the original's order, so that the same seed gives the same parameters.
        if dw_kernel_size is not None:
            self.offset_mask_dw = nn.Conv2d(
                channels, channels, dw_kernel_size, padding=dw_kernel_size // 2, groups=channels
            )
        numbers = 3 * groups * count_points(op, kernel, remove_center)
        self.offset_mask = nn.Linear(channels, numbers + -numbers % 8)
        if pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=output_bias)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(groups, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(groups))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise all but the depthwise convolution, which keeps torch's own initialisation."""
        self._reset_linear_layers()
        if self.center_feature_scale:
            nn.init.zeros_(self.center_feature_scale_proj_weight)
            nn.init.zeros_(self.center_feature_scale_proj_bias)

    def _reset_linear_layers(self) -> None:
        reset_linear(self.offset_mask, nn.init.zeros_)
        if self.pointwise:
            reset_linear(self.value_proj, nn.init.xavier_uniform_)
            reset_linear(self.output_proj, nn.init.xavier_uniform_)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or input.shape[3] != self.channels:
            raise ValueError(
                f"{type(self).__name__}: input must have shape [B, H, W, {self.channels}], "
                f"got {tuple(input.shape)}"
            )
        value = self.value_proj(input) if self.pointwise else input
        if self.dw_kernel_size is not None:
            input = self.offset_mask_dw(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        options = parse_options(
            self.kernel_size,
            1,
            None,
            self.dilation,
            self.offset_scale,
            self.softmax,
            bool(self.remove_center),
        )
        out = deform2d_packed(value, self.offset_mask(input), self.groups, options)
        if self.center_feature_scale:
            gate = nn.functional.linear(
                out, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
            )
            gate = gate.sigmoid()[..., None].expand(*gate.shape, self.channels // self.groups)
            gate = gate.reshape(out.shape)
            out = out * (1 - gate) + value * gate
        return self.output_proj(out) if self.pointwise else out

    def extra_repr(self) -> str:
        names = "kernel_size", "groups", "dilation", "offset_scale", "softmax", "remove_center"
        return ", ".join([str(self.channels), *(f"{n}={getattr(self, n)!r}" for n in names)])
