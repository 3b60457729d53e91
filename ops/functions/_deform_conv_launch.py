"""Deformable convolution's own kernels: which problems they take, and their launches."""

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.function import Grads
from .._runtime.native import Launch
from ._deform_conv_taps import Options


def _offset_group_channels(input: Tensor, offset: Tensor, weight: Tensor) -> int:
    return input.shape[1] * 2 * weight.shape[2] * weight.shape[3] // offset.shape[1]


def _part_channels(input: Tensor, offset: Tensor, weight: Tensor) -> int:
    of_offset_group = _offset_group_channels(input, offset, weight)
    return native.deform_conv_part_channels(input.dtype, weight.shape[1], of_offset_group)


def suits(input: Tensor, offset: Tensor, weight: Tensor, backward: bool) -> bool:
    card = native.card_of(input)
    if not card or card.arch < 80 or input.dtype == torch.float64:
        return False
    batch, channels, height, width = input.shape
    outputs = weight.shape[0] * weight.shape[1] // channels  # of a weight group
    # The kernels count these in 32 bits.
    cells, pixels = (height + 3) * (width + 1), (offset.shape[2] + 8) * (offset.shape[3] + 8)
    blocks = batch * (pixels // 64) * (channels // 8) * (outputs // 256 + 1)
    if max(cells * (channels // 8), blocks, weight.numel()) >= 2**30:
        return False
    if backward and native.deform_conv_shared_memory(input.dtype, outputs) > card.shared_memory:
        return False
    return _part_channels(input, offset, weight) >= 8


def _readable(offset: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """In one dtype, and with their channels under 4 GiB apart."""
    if mask is not None and mask.dtype != offset.dtype:
        offset, mask = offset.float(), mask.float()
    if mask is not None and mask.stride(1) >= 2**30:
        mask = mask.contiguous()
    return offset.contiguous() if offset.stride(1) >= 2**30 else offset, mask


def forward(
    out: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: Options,
) -> Launch:
    offset, mask = _readable(offset, mask)
    return native.run("deform_conv", input, (input, offset, weight, mask, bias, out), options)


def backward(
    grad: Tensor,
    grads: Grads,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    options: Options,
) -> Launch:
    """Fill the ``grads`` that are not None."""
    offset, mask = _readable(offset, mask)
    # The parts of a wide offset group add to its points' gradients one after another.
    summed = _offset_group_channels(input, offset, weight) > _part_channels(input, offset, weight)
    dtype, written = torch.float32 if summed else offset.dtype, list(grads)
    for index in 1, 3:
        if (result := grads[index]) is not None and result.dtype != dtype:
            written[index] = torch.empty_like(result, dtype=dtype)
    tensors = input, offset, weight, mask, grad, *written
    flags = *options, torch.are_deterministic_algorithms_enabled()
    launch = native.run("deform_conv_backward", input, tensors, flags)
    for result, wide in zip(grads, written, strict=True):
        if result is not None and wide is not None and wide is not result:
            result.copy_(wide)
    return launch
