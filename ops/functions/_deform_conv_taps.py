"""Deformable convolution one tap at a time, for the problems that its own kernels do not take.

A tap's columns are a ``deform2d`` with a kernel of one point, and torch's ``bmm`` multiplies them
with its weights. So only one tap's columns are held at once. Half types are widened first, as the
sum over the taps would otherwise be rounded at each.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.dtypes import promoted
from .._runtime.function import Grads
from . import _deform2d_launch as deform2d


class Options(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


class _Tap(NamedTuple):
    row: int
    column: int
    points: tuple[Tensor, Tensor, int, deform2d.Options]  # as deform2d's launch takes them
    weight: Tensor  # [weight groups, their outputs, their channels]


def _dense(tensor: Tensor) -> Tensor:
    wide = torch.empty(tensor.shape, dtype=promoted(tensor.dtype), device=tensor.device)
    return wide.copy_(tensor)


def _by_point(tensor: Tensor, weight: Tensor, last: int) -> Tensor:
    """A view of offsets or a mask as ``[kh, kw, B, Ho, Wo, G, 1, last]``."""
    points = tensor.unflatten(1, (-1, *weight.shape[2:], 1, last))
    return points.permute(2, 3, 0, 6, 7, 1, 4, 5)


def _by_group(pixels: Tensor, groups: int) -> Tensor:
    """A view of ``[B, H, W, C]`` as ``[groups, B * H * W, C / groups]``."""
    return pixels.flatten(0, 2).unflatten(1, (groups, -1)).transpose(0, 1)


def _taps(
    offset: Tensor, weight: Tensor, mask: Tensor | None, groups: int, options: Options
) -> Iterator[_Tap]:
    offsets = _by_point(offset, weight, 2)
    masks = _by_point(offset[:, ::2] if mask is None else mask, weight, 1)[..., 0]
    weights = _dense(weight.unflatten(0, (groups, -1)).permute(3, 4, 0, 1, 2))
    stride, (top, left), (down, across) = options
    for row in range(weight.shape[2]):
        for column in range(weight.shape[3]):
            moved, factor = _dense(offsets[row, column].flip(-1)), _dense(masks[row, column])
            padding = top - row * down, left - column * across
            alone = deform2d.Options((1, 1), stride, padding, (1, 1), 1.0, False, False)
            points = moved, factor.fill_(1) if mask is None else factor, factor.shape[3], alone
            yield _Tap(row, column, points, weights[row, column])


def forward(
    out: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    options: Options,
) -> None:
    batch, outputs, height, width = out.shape
    value, groups = _dense(input.permute(0, 2, 3, 1)), input.shape[1] // weight.shape[1]
    columns = value.new_empty(batch, height, width, input.shape[1])
    sums = value.new_zeros(groups, batch * height * width, outputs // groups)
    if bias is not None:
        sums += bias.unflatten(0, (groups, 1, -1))
    for tap in _taps(offset, weight, mask, groups, options):
        deform2d.run_forward(columns, value, *tap.points)
        sums.baddbmm_(_by_group(columns, groups), tap.weight.mT)
    by_pixel = sums.unflatten(1, (batch, height, width))
    out.unflatten(1, (groups, -1)).copy_(by_pixel.permute(1, 0, 4, 2, 3))


def backward(
    grad: Tensor,
    grads: Grads,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    options: Options,
) -> None:
    """Fill the ``grads`` that are not None."""
    grad_input, grad_offset, grad_weight, grad_mask = grads
    wanted = [result is not None for result in (grad_input, grad_offset, grad_mask)]
    value, groups = _dense(input.permute(0, 2, 3, 1)), input.shape[1] // weight.shape[1]
    incoming = _by_group(_dense(grad.permute(0, 2, 3, 1)), groups)
    columns = value.new_empty(grad.shape[0], *grad.shape[2:], input.shape[1])
    total = value.new_zeros(value.shape if wanted[0] else 0)
    for tap in _taps(offset, weight, mask, groups, options):
        if grad_weight is not None:
            deform2d.run_forward(columns, value, *tap.points)
            sums = torch.bmm(incoming.mT, _by_group(columns, groups))
            grad_weight[:, :, tap.row, tap.column] = sums.flatten(0, 1)
        if not any(wanted):
            continue
        of_columns = torch.bmm(incoming, tap.weight).transpose(0, 1).reshape(columns.shape)
        likes = zip((value, *tap.points[:2]), wanted, strict=True)
        found = [like.new_empty(like.shape if needed else 0) for like, needed in likes]
        deform2d.run_backward(found, of_columns, value, *tap.points, wanted)
        total += found[0]
        if grad_offset is not None:
            _by_point(grad_offset, weight, 2)[tap.row, tap.column] = found[1].flip(-1)
        if grad_mask is not None:
            _by_point(grad_mask, weight, 1)[tap.row, tap.column] = found[2][..., None]
    if grad_input is not None:
        grad_input.copy_(total.permute(0, 3, 1, 2))
