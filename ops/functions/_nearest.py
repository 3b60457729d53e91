"""Nearest neighbours, and the Chamfer distance."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _clouds
from .._clouds import Lengths
from .._native import Launch
from .._operator import Grads, Operator, other_outputs
from . import _matches


class _Nearest(Operator):
    schema = f"nearest({_clouds.SCHEMA}, bool squared) -> (Tensor, Tensor)"
    keep = staticmethod(other_outputs)

    @staticmethod
    def allocate(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        dtype = _clouds.check("nearest", x, *rest[:3])
        return x.new_empty(x.shape[:2], dtype=dtype), x.new_empty(x.shape[:2], dtype=torch.int64)

    @staticmethod
    def compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
        return _clouds.run("nearest", "nearest", args[:4], outputs, (args[4], False))

    @staticmethod
    def gradients(needed: Sequence[bool], grads: Any, kept: Any, *args: Any) -> Grads:
        return *_matches.gradients(needed, grads[0], kept[0], *args, False), None, None


class _Chamfer(Operator):
    """The distance, and ``[B, N + M]`` indices: those of the points of x, then of y."""

    schema = f"chamfer({_clouds.SCHEMA}, bool squared) -> (Tensor, Tensor)"
    keep = staticmethod(other_outputs)

    @staticmethod
    def allocate(x: Tensor, y: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        dtype = _clouds.check("chamfer", x, y, *rest[:2])
        index = x.new_empty(x.shape[0], x.shape[1] + y.shape[1], dtype=torch.int64)
        return x.new_empty(x.shape[0], dtype=dtype), index

    @staticmethod
    def compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
        return _clouds.run("chamfer", "nearest", args[:4], outputs, (args[4], True))

    @staticmethod
    def gradients(needed: Sequence[bool], grads: Any, kept: Any, *args: Any) -> Grads:
        return *_matches.gradients(needed, grads[0], kept[0], *args, True), None, None


_nearest_op, _chamfer_op = _Nearest.call, _Chamfer.call


def nearest(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> tuple[Tensor, Tensor]:
    """For each point of ``x``, the nearest of ``y``. Ties go to the lowest index.

    Both clouds get gradients, which are zero between coincident points. There are no second
    derivatives. Where there is no nearest point the index is -1, and the distance is 0 for padding,
    infinite if ``y`` is empty, and NaN in a sample with a point that is not finite.

    Args:
        x: ``[B, N, D]``, with ``D`` 2 or 3.
        y: ``[B, M, D]``. Either both clouds are float64 or neither is.
        squared: Whether the distances are squared.
        x_lengths: How many points of each ``x`` count, as a list or an integer tensor; the rest is
            ignored. A length out of range raises, or on the GPU makes its sample NaN.
        y_lengths: The same for ``y``.

    Returns:
        The distances ``[B, N]``, in float32 or for float64 in that, and the int64 indices.

    Example:
        >>> y = torch.tensor([[[9.0, 9.0], [3.0, 4.0]]])
        >>> matchops.nearest(torch.zeros(1, 1, 2), y, squared=False)
        (tensor([[5.]]), tensor([[1]]))
    """
    clouds = _clouds.parse("nearest", x, y, x_lengths, y_lengths)
    return _nearest_op(*clouds, _checks.flag("nearest", "squared", squared))


def chamfer(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """``[B]``: the mean of :func:`nearest`'s distances from ``x`` to ``y``, plus that from ``y`` to
    ``x``. The arguments are the same. It is infinite if just one of the clouds is empty.

    Example:
        >>> y = torch.tensor([[[1.0, 0.0], [3.0, 0.0]]])
        >>> matchops.chamfer(torch.zeros(1, 1, 2), y)
        tensor([6.])
    """
    clouds = _clouds.parse("chamfer", x, y, x_lengths, y_lengths)
    return _chamfer_op(*clouds, _checks.flag("chamfer", "squared", squared))[0]
