"""Bilinear sampling, which every operator that interpolates goes through."""

from collections.abc import Callable
from itertools import product
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from .._runtime.tracing import exporting_to_onnx

# An integer pixel and a displacement from it. Their sum would round the fraction.
Coordinate: TypeAlias = tuple[Tensor, Tensor]

_FAR = 2.0**30  # outside every image


def _finite(displacement: Tensor) -> Tensor:
    return displacement.where(displacement.abs() < _FAR, _FAR)


def whole_and_fraction(displacement: Tensor) -> tuple[Tensor, Tensor]:
    """One that is not finite lies outside every image."""
    displacement = _finite(displacement)
    whole = displacement.detach().floor()
    return whole.long(), displacement - whole


def pixel_reader(images: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """For ``[B, H, W, G, D]``, a function from rows and columns ``[B, ..., G, K]`` to their pixels
    ``[B, ..., G, K, D]``, which are zero outside."""
    batch, height, width, groups, depth = images.shape
    count = batch * height * width * groups
    table = torch.cat([images.reshape(count, depth), images.new_zeros(1, depth)])
    samples, g = (torch.arange(size, device=images.device) for size in (batch, groups))

    def read(row: Tensor, column: Tensor) -> Tensor:
        inside = ((row >= 0) & (row < height)) & ((column >= 0) & (column < width))
        b = samples.reshape(batch, *[1] * (inside.ndim - 1))
        index = (((b * height + row) * width + column) * groups + g[:, None]).where(inside, count)
        return table.index_select(0, index.flatten()).reshape(*index.shape, depth)

    return read


def _by_indexing(images: Tensor, y: Coordinate, x: Coordinate, weight: Tensor | None) -> Tensor:
    """Exact in the fractions, and differentiable to any order."""
    (row, down), (column, right) = whole_and_fraction(y[1]), whole_and_fraction(x[1])
    row, column, read = y[0] + row, x[0] + column, pixel_reader(images)
    rows, columns = ((row, 1 - down), (row + 1, down)), ((column, 1 - right), (column + 1, right))
    if weight is not None:
        _, height, width, _, _ = images.shape
        touches = (row >= -1) & (row < height) & (column >= -1) & (column < width)
        weight = weight.where(touches & (height * width > 0), 0)
    first, *others = (
        (row_share * column_share)[..., None] * read(row, column)
        for (row, row_share), (column, column_share) in product(rows, columns)
    )
    samples = sum(others, first)
    return (samples if weight is None else weight[..., None] * samples).sum(-2)


def _normalised(coordinate: Coordinate, size: int) -> Tensor:
    """From -1 to 1 between the image's edges."""
    pixel, displacement = coordinate
    return (2 * pixel + 1 - size).to(displacement.dtype) / size + 2 * _finite(displacement) / size


def _by_grid_sample(images: Tensor, y: Coordinate, x: Coordinate, weight: Tensor | None) -> Tensor:
    """One GridSample in ONNX, with each group as a sample of its batch."""
    batch, height, width, groups, depth = images.shape
    grid = torch.stack(torch.broadcast_tensors(_normalised(x, width), _normalised(y, height)), -1)
    _, *places, _, points, _ = grid.shape

    def by_group(tensor: Tensor, last: int) -> Tensor:
        rows = tensor.reshape(batch, -1, groups, points, last).transpose(1, 2)
        return rows.reshape(batch * groups, -1, points, last)

    planes = images.permute(0, 3, 4, 1, 2).reshape(batch * groups, depth, height, width)
    samples = grid_sample(planes, by_group(grid, 2).to(planes.dtype), align_corners=False)
    if weight is not None:
        samples = (samples * by_group(weight, 1).reshape(batch * groups, 1, -1, points)).sum(3)
    sums = samples.reshape(batch, groups * depth, -1).transpose(1, 2)
    return sums.reshape(batch, *places, groups, depth)


def _is_zero(size: int) -> bool:
    """GridSample takes no empty image. A symbol may stand for data, which cannot be branched on."""
    return not isinstance(size, torch.SymInt) and bool(size == 0)


def weighted_sum(
    images: Tensor, y: Coordinate, x: Coordinate, weight: Tensor | None = None
) -> Tensor:
    """``[B, ..., G, D]``: the sum of samples of ``[B, H, W, G, D]`` at points ``[B, ..., G, K]``.

    A point with no corner in the image adds nothing. Without weights, ``K`` must be 1.
    """
    if exporting_to_onnx() and not any(map(_is_zero, images.shape)):
        return _by_grid_sample(images, y, x, weight)
    return _by_indexing(images, y, x, weight)
