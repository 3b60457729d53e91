from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime.checks import Size2, pair


def _tap(index: int, size: int, step: int, stride: int = 1) -> slice:
    """The pixels of a padded axis that one tap of a window meets. It counts its end from the axis's
    end, and so serves any size of image."""
    return slice(index * step, (index + 1 - size) * step or None, stride)


def _shifted(op: str, image: Tensor, patch_size: Size2, patch_dilation: Size2) -> Iterator[Tensor]:
    """``image[..., y + dy, x + dx]`` for each displacement in turn, with zeros from outside."""
    ph, pw = pair(op, "patch_size", patch_size)
    dh, dw = pair(op, "patch_dilation", patch_dilation)
    padded = pad(image, ((pw - 1) // 2 * dw, pw // 2 * dw, (ph - 1) // 2 * dh, ph // 2 * dh))
    for i, j in product(range(ph), range(pw)):
        yield padded[..., _tap(i, ph, dh), _tap(j, pw, dw)]


def _box_sum(image: Tensor, dim: int, size: int, stride: int, padding: int, step: int) -> Tensor:
    """Along one axis, the sums over a convolution's taps."""
    if (size, stride, padding) == (1, 1, 0):
        return image
    padded = pad(image, (0, 0) * (-1 - dim) + (padding, padding))
    taps = (_tap(index, size, step, stride) for index in range(size))
    first, *others = (padded[..., tap] if dim == -1 else padded[..., tap, :] for tap in taps)
    return sum(others, first)


def correlation(
    first: Tensor,
    second: Tensor,
    patch_size: Size2 = 9,
    *,
    kernel_size: Size2 = 1,
    stride: Size2 = 1,
    padding: Size2 = 0,
    dilation: Size2 = 1,
    patch_dilation: Size2 = 1,
    scale: float = 1.0,
) -> Tensor:
    """The definition of :func:`matchops.correlation`."""
    op = "correlation"
    shifted = _shifted(op, second, patch_size, patch_dilation)
    volume = torch.stack([(first * other).sum(1) for other in shifted], 1)
    kernel = {
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }
    for dim in -2, -1:
        volume = _box_sum(volume, dim, *(pair(op, name, v)[dim] for name, v in kernel.items()))
    return scale * volume


def correlation_transpose(
    weight: Tensor,
    second: Tensor,
    patch_size: Size2 = 9,
    *,
    patch_dilation: Size2 = 1,
    scale: float = 1.0,
) -> Tensor:
    """The definition of :func:`matchops.correlation_transpose`."""
    shifted = _shifted("correlation_transpose", second, patch_size, patch_dilation)
    terms = (w[:, None] * other for w, other in zip(weight.unbind(1), shifted, strict=True))
    return scale * sum(terms, torch.zeros_like(second))
