"""The layout of results, decided in one place for real and for fake tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(features: Tensor) -> bool:
    """Whether the channels of ``[B, C, ...]`` lie closer together than its pixels.

    Only the order of the strides of dimensions longer than 1 counts, as that is all that a
    compiled graph promises to keep.
    """
    shape, strides = features.shape, features.stride()
    for dim in range(len(shape) - 1, 1, -1):
        if shape[dim] > 1:
            return 0 < strides[1] < strides[dim] and shape[1] > 1
    return False


def empty_in_layout(features: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """A dense tensor with the dtype and device of ``features``."""
    if channels_last:
        strides = [shape[1]]
        for size in shape[:1:-1]:
            strides.append(strides[-1] * size)
        return features.new_empty_strided(shape, (strides[-1], 1, *strides[-2::-1]))
    return features.new_empty(shape)


def empty_in_layout_of(features: Tensor, shape: Sequence[int]) -> Tensor:
    """The same, channels-last if they are."""
    return empty_in_layout(features, shape, is_channels_last(features))


def channels_last_copy(features: Tensor) -> Tensor:
    """A copy of ``[B, C, ...]``. ``clone`` takes no such memory format under ``vmap``."""
    last = features.ndim - 1
    pixels = features.permute(0, *range(2, last + 1), 1)
    return pixels.clone(memory_format=torch.contiguous_format).permute(0, last, *range(1, last))


def unflatten(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """``Tensor.unflatten``, which the TorchScript ONNX exporter ties to the sizes that it saw."""
    return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


def evenly_spaced(shape: Sequence[int], strides: Sequence[int], step: int | None) -> bool:
    """Whether the dimensions could be viewed as one, with stride ``step`` if that is given."""
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1:
            if step is not None and stride != step:
                return False
            step = stride * size
    return True
