"""Nearest neighbours, and the Chamfer distance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks
from .._runtime.checks import Lengths
from .._runtime.derivatives import forward_mode
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.native import Launch
from .._runtime.operator import Op
from ..reference._nearest import chamfer_and_index
from . import _clouds, _knn, _matches
from ._matches import MATCH_GRADIENT, MatchOptions


class Options(NamedTuple):
    squared: bool


class _SearchFunction(OpFunction):
    """``forward`` returns distances and the indices of the nearest points, which are constants."""

    both_ways: bool

    @classmethod
    def forward(
        cls,
        x: Tensor,
        y: Tensor,
        x_lengths: Tensor | None,
        y_lengths: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        return cls.op.forward(x, y, x_lengths, y_lengths, options)

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        (x, y, x_lengths, y_lengths, options), (_, index) = inputs, output
        ctx.options = MatchOptions(options.squared, cls.both_ways)
        save(ctx, index, x, y, x_lengths, y_lengths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Grads:
        needed = ctx.needs_input_grad[:2]
        grad_x, grad_y = MATCH_GRADIENT.gradients(grad, *ctx.saved_tensors, ctx.options, needed)
        return grad_x, grad_y, None, None, None

    @staticmethod
    def jvp(ctx: Any, d_x: Tensor | None, d_y: Tensor | None, *_: Any) -> Grads:
        with forward_mode(ctx) as (index, *clouds):
            return _matches.tangent(index, clouds, (d_x, d_y), ctx.options), None

    vmap = classmethod(fold_into_batch)


class NearestFunction(_SearchFunction):
    """:func:`matchops.nearest` as a Function."""

    both_ways = False

    @classmethod
    def apply(
        cls,
        x: Tensor,
        y: Tensor,
        squared: bool = True,
        x_lengths: Lengths = None,
        y_lengths: Lengths = None,
    ) -> tuple[Tensor, Tensor]:
        return cls.run(*_parse("nearest", x, y, squared, x_lengths, y_lengths))


class ChamferFunction(_SearchFunction):
    """:func:`matchops.chamfer` as a Function. Its ``forward`` also returns ``[B, N + M]`` indices:
    those for the points of ``x``, then those for the points of ``y``."""

    both_ways = True

    @classmethod
    def apply(
        cls,
        x: Tensor,
        y: Tensor,
        squared: bool = True,
        x_lengths: Lengths = None,
        y_lengths: Lengths = None,
    ) -> Tensor:
        return cls.run(*_parse("chamfer", x, y, squared, x_lengths, y_lengths))[0]


def _parse(
    op: str, x: Tensor, y: Tensor, squared: bool, x_lengths: Lengths, y_lengths: Lengths
) -> Sequence[Any]:
    clouds = _clouds.parse(op, x, y, x_lengths, y_lengths)
    return *clouds, Options(checks.flag(op, "squared", squared))


def _allocate_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    dtype = _clouds.check("nearest", x, y, x_lengths, y_lengths, any_dims=True)
    return x.new_empty(x.shape[:2], dtype=dtype), x.new_empty(x.shape[:2], dtype=torch.int64)


def _compute_nearest(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
    *clouds, options = args
    if clouds[0].shape[2] > 3:
        return _knn.search("nearest", outputs, clouds, _knn.Options(1, options.squared))
    return _clouds.run("nearest", "nearest", clouds, outputs, MatchOptions(options.squared))


def _plain_nearest(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    return reference.nearest(
        x, y, squared=options.squared, x_lengths=x_lengths, y_lengths=y_lengths
    )


def _allocate_chamfer(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    dtype = _clouds.check("chamfer", x, y, x_lengths, y_lengths, any_dims=True)
    index = x.new_empty((x.shape[0], x.shape[1] + y.shape[1]), dtype=torch.int64)
    return x.new_empty(x.shape[:1], dtype=dtype), index


def _compute_chamfer(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
    *clouds, options = args
    if clouds[0].shape[2] <= 3:
        flags = MatchOptions(options.squared, True)
        return _clouds.run("chamfer", "nearest", clouds, outputs, flags)
    (cost, index), means, found = outputs, [], []
    for way in _matches.both_ways(clouds):
        results = cost.new_empty(way[0].shape[:2]), index.new_empty(way[0].shape[:2])
        _knn.search("chamfer", results, way, _knn.Options(1, options.squared))
        means.append(results[0].sum(1) / _matches.matched(results[1]))
        found.append(results[1])
    torch.add(*means, out=cost)
    torch.cat(found, 1, out=index)
    return None


def _plain_chamfer(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    return chamfer_and_index(x, y, x_lengths, y_lengths, squared=options.squared)


_SIGNATURE = f"({_clouds.SCHEMA}, bool squared) -> (Tensor, Tensor)"
_NEAREST = Op(
    "nearest" + _SIGNATURE,
    Options,
    _allocate_nearest,
    _compute_nearest,
    _plain_nearest,
    NearestFunction,
)
_CHAMFER = Op(
    "chamfer" + _SIGNATURE,
    Options,
    _allocate_chamfer,
    _compute_chamfer,
    _plain_chamfer,
    ChamferFunction,
)


def nearest(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> tuple[Tensor, Tensor]:
    """For each point of ``x``, the nearest of ``y``. Ties go to the lowest index.

    Both clouds get gradients, which are zero between coincident points. Where there is no nearest
    point the index is -1, and the distance is 0 for padding, infinite if ``y`` is empty, and NaN in
    a sample with a point that is not finite.

    Args:
        x: ``[B, N, D]``.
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
    return _NEAREST(*_parse("nearest", x, y, squared, x_lengths, y_lengths))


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
    return _CHAMFER(*_parse("chamfer", x, y, squared, x_lengths, y_lengths))[0]
