"""mmcv's plain and modulated deformable convolution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._runtime import checks, tracing
from .._runtime.checks import Size2
from .._runtime.dtypes import without_autocast
from ..functions._deform_conv import deform_conv2d
from ._function import DropInFunction


def at_minus_one(offset: Tensor, weight: Tensor, geometry: Sequence[Sequence[int]]) -> Tensor:
    """Which offsets lead to a position of exactly -1, where mmcv gives them no gradient. With a
    padding of 1, those around the whole map do so at the start of training."""
    (height, width), (stride, padding, dilation) = weight.shape[2:], geometry
    channel, y, x = (torch.arange(size, device=offset.device) for size in offset.shape[1:])
    tap = channel[:, None, None] // 2
    rows = y[:, None] * stride[0] + tap // width % height * dilation[0] - padding[0]
    columns = x * stride[1] + tap % width * dilation[1] - padding[1]
    return offset == (-1.0 - rows).where(channel[:, None, None] % 2 == 0, -1.0 - columns)


def _convolve(
    op: str,
    tensors: dict[str, Tensor | None],
    geometry: tuple[Size2, Size2, Size2],
    groups: int,
    deform_groups: int,
) -> Tensor:
    """The offset sets the dtype, so under autocast it is that of the layer that predicts it."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in given.items():
        checks.tensor(op, name, tensor)
    offset = given["offset"]
    learns = (offset.requires_grad or tracing.jit_tracing()) and not tracing.exporting_to_onnx()
    if learns and offset.ndim == given["weight"].ndim == 4:
        names = zip(("stride", "padding", "dilation"), geometry, strict=True)
        pairs = [checks.pair(op, name, size) for name, size in names]
        offset = offset.detach().where(at_minus_one(offset, given["weight"], pairs), offset)
    input, weight, bias, mask = (
        given[name].to(offset.dtype) if name in given else None
        for name in ("input", "weight", "bias", "mask")
    )
    out = without_autocast(deform_conv2d, input, offset, weight, bias, *geometry, mask)
    channels, (_, of_group, height, width) = given["input"].shape[1], given["weight"].shape
    if channels != groups * of_group:
        raise ValueError(f"{op}: groups must be {channels // of_group} for weight, got {groups}")
    if (numbers := offset.shape[1]) != deform_groups * 2 * height * width:
        raise ValueError(
            f"{op}: deform_groups must be {numbers // (2 * height * width)} for offset, "
            f"got {deform_groups}"
        )
    return out.contiguous()


class DeformConv2dFunction(DropInFunction):
    @staticmethod
    def compute(
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
    ) -> Tensor:
        """:func:`matchops.deform_conv2d` without mask and bias. ``im2col_step`` is ignored."""
        if bias is not False:
            raise ValueError("deform_conv2d: bias must be False")
        tensors = {"input": input, "offset": offset, "weight": weight, "bias": None, "mask": None}
        geometry = stride, padding, dilation
        return _convolve("deform_conv2d", tensors, geometry, groups, deform_groups)


class ModulatedDeformConv2dFunction(DropInFunction):
    @staticmethod
    def compute(
        input: Tensor,
        offset: Tensor,
        mask: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        deform_groups: int = 1,
    ) -> Tensor:
        """:func:`matchops.deform_conv2d`, with its arguments in another order."""
        tensors = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
        geometry = stride, padding, dilation
        return _convolve("modulated_deform_conv2d", tensors, geometry, groups, deform_groups)


class _Convolution(nn.Module):
    """What the four layers have in common. ``deformable_groups`` is mmcv's other name for
    ``deform_groups``."""

    transposed, output_padding = False, (0,)  # which mmcv's ConvModule reads

    def __init__(
        self,
        channels: tuple[int, int],
        geometry: tuple[Size2, Size2, Size2, Size2],
        groups: int,
        deform_groups: int,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        self.in_channels, self.out_channels = channels
        self.groups, self.deform_groups = checks.count(op, "groups", groups), deform_groups
        if self.in_channels % groups or self.out_channels % groups:
            raise ValueError(f"{op}: groups must divide both of {channels} channels, got {groups}")
        names = "kernel_size", "stride", "padding", "dilation"
        self.kernel_size, self.stride, self.padding, self.dilation = (
            checks.pair(op, name, size) for name, size in zip(names, geometry, strict=True)
        )
        shape = self.out_channels, self.in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape))

    def _options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups, self.deform_groups

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "deform_groups"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}"


class DeformConv2d(_Convolution):
    """Deformable convolution without a bias, whose offsets another layer predicts."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        if bias:
            raise ValueError(f"{type(self).__name__}: bias must be False")
        channels, geometry = (in_channels, out_channels), (kernel_size, stride, padding, dilation)
        super().__init__(channels, geometry, groups, deformable_groups or deform_groups)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        """A map that is smaller than the kernel is padded to its size, and the result cropped."""
        below, right = (max(k - n, 0) for k, n in zip(self.kernel_size, x.shape[2:], strict=True))
        if not (below or right):
            return DeformConv2dFunction.apply(x, offset, self.weight, *self._options())
        padded = (pad(tensor, (0, right, 0, below)) for tensor in (x, offset))
        out = DeformConv2dFunction.apply(*padded, self.weight, *self._options())
        return pad(out, (0, -right, 0, -below))


class ModulatedDeformConv2d(_Convolution):
    """Deformable convolution with a mask, which another layer predicts with the offsets."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        channels, geometry = (in_channels, out_channels), (kernel_size, stride, padding, dilation)
        super().__init__(channels, geometry, groups, deformable_groups or deform_groups)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.init_weights()

    def init_weights(self) -> None:
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        tensors = x, offset, mask, self.weight, self.bias
        return ModulatedDeformConv2dFunction.apply(*tensors, *self._options())


class _Pack(_Convolution):
    """A layer that predicts its own offsets, with a convolution that starts from zero."""

    def _add_predictor(self, numbers: int) -> None:
        outputs = numbers * self.deform_groups * math.prod(self.kernel_size)
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        self.conv_offset = nn.Conv2d(self.in_channels, outputs, *geometry)

    def init_offset(self) -> None:
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)


class DeformConv2dPack(DeformConv2d, _Pack):
    """:class:`DeformConv2d` that takes only the map, and so can stand in for ``nn.Conv2d``."""

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self._add_predictor(2)
        self.init_offset()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return DeformConv2dFunction.apply(x, self.conv_offset(x), self.weight, *self._options())


class ModulatedDeformConv2dPack(ModulatedDeformConv2d, _Pack):
    """The same for :class:`ModulatedDeformConv2d`. The mask goes through a sigmoid."""

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self._add_predictor(3)
        self.init_weights()

    def init_weights(self) -> None:
        super().init_weights()
        if hasattr(self, "conv_offset"):
            self.init_offset()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        points = self.conv_offset.out_channels // 3
        offset, logits = self.conv_offset(x).split([2 * points, points], 1)
        return super().forward(x, offset, logits.sigmoid())
