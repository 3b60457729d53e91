"""Deformable convolution's own kernels: which problems they take, and their launches."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime import native
from .._runtime.function import Grads
from .._runtime.native import Launch
from ._deform_conv_taps import Options


def _offset_group_channels(input: Tensor, offset: Tensor, weight: Tensor) -> int:
    return input.shape[1] * 2 * weight.shape[2] * weight.shape[3] // offset.shape[1]


def _part_channels(input: Tensor, offset: Tensor, weight: Tensor) -> int:
    of_offset_group = _offset_group_channels(input, offset, weight)
    return native.deform_conv_part_channels(input.dtype, weight.shape[1], of_offset_group)


def _run_length(input: Tensor, offset: Tensor, weight: Tensor) -> int:
    """The adjacent channels that are in one group of each kind."""
    return math.gcd(weight.shape[1], _offset_group_channels(input, offset, weight))


def _padded(tensor: Tensor, run: int) -> Tensor:
    """The input or the weight, with zeros that make each run of channels a multiple of 8."""
    if run % 8 == 0:
        return tensor
    return pad(tensor.unflatten(1, (-1, run)), (0, 0, 0, 0, 0, -run % 8)).flatten(1, 2)


def _copy_results(results: Grads, written: Grads, run: int) -> None:
    for result, other in zip(results, written, strict=True):
        if result is None or other is None or other is result:
            continue
        if other.shape == result.shape:
            result.copy_(other)
        else:
            runs = result.unflatten(1, (-1, run))
            runs.copy_(other.unflatten(1, (runs.shape[1], -1))[:, :, :run])


def suits(input: Tensor, offset: Tensor, weight: Tensor, backward: bool) -> bool:
    card = native.card_of(input)
    if not card or card.arch < 80 or input.dtype == torch.float64:
        return False
    batch, channels, height, width = input.shape
    outputs = weight.shape[0] * weight.shape[1] // channels  # of a weight group
    # Narrower weight groups would be almost all padding, as each gets at least 64 outputs.
    if weight.shape[1] < min(channels, 8):
        return False
    # The kernels count these in 32 bits.
    run = _run_length(input, offset, weight)
    eights = channels // run * math.ceil(run / 8)
    cells, pixels = (height + 3) * (width + 1), (offset.shape[2] + 8) * (offset.shape[3] + 8)
    blocks = batch * (pixels // 64) * eights * (outputs // 256 + 1)
    if max(cells * eights, blocks, weight.numel() * 8 * eights // channels) >= 2**30:
        return False
    return (
        not backward or native.deform_conv_shared_memory(input.dtype, outputs) <= card.shared_memory
    )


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
    run = _run_length(input, offset, weight)
    input, weight = _padded(input, run), _padded(weight, run)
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
    run = _run_length(input, offset, weight)
    input, weight = _padded(input, run), _padded(weight, run)
    # The parts of a wide offset group add to its points' gradients.
    summed = _offset_group_channels(input, offset, weight) > _part_channels(input, offset, weight)
    dtype, written = torch.float32 if summed else offset.dtype, list(grads)
    for index, like in (0, input), (2, weight):
        if (result := grads[index]) is not None and result.shape != like.shape:
            written[index] = torch.empty_like(like)
    for index in 1, 3:
        if (result := grads[index]) is not None and result.dtype != dtype:
            written[index] = torch.empty_like(result, dtype=dtype)
    tensors = input, offset, weight, mask, grad, *written
    flags = *options, torch.are_deterministic_algorithms_enabled()
    launch = native.run("deform_conv_backward", input, tensors, flags)
    _copy_results(grads, tuple(written), run)
    return launch
