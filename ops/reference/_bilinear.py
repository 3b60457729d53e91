from itertools import product
from typing import TypeAlias

import torch
from torch import Tensor

# An integer pixel and a displacement from it. Their sum would round the fraction.
Coordinate: TypeAlias = tuple[Tensor, Tensor]

_FAR = 2.0**40


def _neighbours(coordinate: Coordinate, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two cells around a coordinate, with their shares. One outside becomes ``size``."""
    pixel, displacement = coordinate
    displacement = displacement.where(displacement.abs() < _FAR, _FAR)
    whole = displacement.detach().floor()
    fraction, first = displacement - whole, pixel + whole.long()
    return [
        (cell.where((cell >= 0) & (cell < size), size), share)
        for cell, share in ((first, 1 - fraction), (first + 1, fraction))
    ]


def weighted_sum(images: Tensor, y: Coordinate, x: Coordinate, weight: Tensor) -> Tensor:
    """``[B, ..., G, D]``: the sum of samples of ``[B, H, W, G, D]`` at points ``[B, ..., G, K]``.

    A point with no corner in the image adds nothing, whatever its weight.
    """
    batch, height, width, groups, depth = images.shape
    # Not with pad, which in torch 2.6 refuses an image without channels.
    padded = images.new_zeros(batch, height + 1, width + 1, groups, depth)
    padded[:, :-1, :-1] = images
    b = torch.arange(batch, device=images.device).view(batch, *[1] * (x[1].ndim - 1))
    g = torch.arange(groups, device=images.device)[:, None]
    rows, columns = _neighbours(y, height), _neighbours(x, width)
    touches = (rows[0][0].minimum(rows[1][0]) < height) & (
        columns[0][0].minimum(columns[1][0]) < width
    )
    first, *others = (
        (row_share * column_share)[..., None] * padded[b, row, column, g]
        for (row, row_share), (column, column_share) in product(rows, columns)
    )
    return (weight.where(touches, 0)[..., None] * sum(others, first)).sum(-2)
