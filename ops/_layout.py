"""The layout of results, decided in one place for real and for fake tensors."""

from collections.abc import Sequence

from torch import Tensor


def is_channels_last(features: Tensor) -> bool:
    """Whether the channels of a ``[B, C, H, W]`` map lie closer together than its pixels.

    Only the order of the strides of dimensions longer than 1 counts, as that is all that a
    compiled graph promises to keep.
    """
    _, channels, height, width = features.shape
    _, channel, row, column = features.stride()
    if width > 1:
        return 0 < channel < column and channels > 1
    return height > 1 and 0 < channel < row and channels > 1


def empty_in_layout_of(features: Tensor, shape: Sequence[int]) -> Tensor:
    """A dense tensor with the dtype and device of ``features``, channels-last if they are."""
    if is_channels_last(features):
        _, channels, height, width = shape
        strides = height * width * channels, 1, width * channels, channels
        return features.new_empty_strided(shape, strides)
    return features.new_empty(*shape)  # parsed a microsecond sooner than a tuple
