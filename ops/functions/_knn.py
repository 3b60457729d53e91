"""The k nearest neighbours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks, native
from .._runtime.checks import Lengths
from .._runtime.derivatives import (
    BackwardOp,
    empty_gradients,
    forward_mode,
    only_needed,
    plain_tangent,
)
from .._runtime.function import Grads, OpFunction, Tensors, fold_into_batch, save
from .._runtime.native import Launch
from .._runtime.operator import Op
from ..reference._neighbours import nearest_k, neighbour_distances
from . import _clouds


class Options(NamedTuple):
    k: int
    squared: bool
    manhattan: bool = False  # the sum of the magnitudes along the axes, for pytorch3d's norm=1


class KNNFunction(OpFunction):
    """:func:`matchops.knn` as a Function."""

    @classmethod
    def apply(
        cls,
        x: Tensor,
        y: Tensor,
        k: int,
        squared: bool = True,
        x_lengths: Lengths = None,
        y_lengths: Lengths = None,
    ) -> tuple[Tensor, Tensor]:
        return cls.run(*_parse(x, y, k, squared, x_lengths, y_lengths))

    @staticmethod
    def forward(
        x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        return _KNN.forward(x, y, x_lengths, y_lengths, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        (x, y, x_lengths, y_lengths, ctx.options), (_, index) = inputs, output
        save(ctx, index, x, y, x_lengths, y_lengths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Grads:
        needed = ctx.needs_input_grad[:2]
        grad_x, grad_y = _BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed)
        return grad_x, grad_y, None, None, None

    @staticmethod
    def jvp(ctx: Any, d_x: Tensor | None, d_y: Tensor | None, *_: Any) -> Grads:
        with forward_mode(ctx) as (index, *clouds):
            return _BACKWARD.tangent((None, index), clouds, (d_x, d_y), ctx.options), None

    vmap = classmethod(fold_into_batch)


def _parse(
    x: Tensor,
    y: Tensor,
    k: int,
    squared: bool,
    x_lengths: Lengths,
    y_lengths: Lengths,
    manhattan: bool = False,
) -> Sequence[Any]:
    clouds = _clouds.parse("knn", x, y, x_lengths, y_lengths)
    k = checks.count("knn", "k", k, most=_clouds.MAX_K)
    return *clouds, Options(k, checks.flag("knn", "squared", squared), manhattan)


def _allocate(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    dtype = _clouds.check("knn", x, y, x_lengths, y_lengths, any_dims=True)
    _clouds.check_k("knn", x, options.k)
    shape = *x.shape[:2], options.k
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=torch.int64)


def search(
    op: str, outputs: Sequence[Tensor], clouds: Sequence[Any], options: Options
) -> Launch | None:
    """Fills dense distances and indices."""
    return _clouds.run(op, "knn", clouds, outputs, options) if outputs[0].numel() else None


def _compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
    return search("knn", outputs, args[:-1], args[-1])


def _plain(*args: Any) -> tuple[Tensor, Tensor]:
    return nearest_k(*args[:-1], *args[-1])


class _Backward(BackwardOp):
    """The neighbours are constants, so other derivatives need no search."""

    def primal(self, leading: Sequence[Any], inputs: Sequence[Any], options: Options) -> Tensor:
        x, y, x_lengths, y_lengths = inputs
        return neighbour_distances(
            leading[1], x, y, x_lengths, y_lengths, options.squared, options.manhattan
        )

    def tangent(
        self, leading: Sequence[Any], inputs: Tensors, tangents: Tensors, options: Options
    ) -> Tensor:
        return plain_tangent(lambda *at: self.primal(leading, at, options), inputs, tangents)


def _allocate_backward(grad: Tensor, index: Tensor, *args: Any) -> Sequence[Tensor]:
    op, (x, y, x_lengths, y_lengths, options, mask) = "knn_backward", args
    _clouds.check(op, x, y, x_lengths, y_lengths, any_dims=True)
    _clouds.check_k(op, x, options.k)
    checks.wide(op, "grad", grad, "x", x, (*x.shape[:2], options.k))
    checks.indices(op, "index", index, "x", x)
    checks.shape(op, "index", index, grad.shape)
    return empty_gradients(op, (x, y), mask)


def find_gradients(
    op: str, grads: Tensors, grad: Tensor, index: Tensor, clouds: Sequence[Any], options: Options
) -> Launch | None:
    """Fills those of the clouds' dense gradients that are not None."""
    if not (grad.numel() and clouds[1].numel()):
        return native.zero(*(result for result in grads if result is not None))
    return _clouds.run(op, "knn_backward", clouds, (grad, index.contiguous(), *grads), options)


def _compute_backward(grads: Tensors, grad: Tensor, index: Tensor, *args: Any) -> Launch | None:
    *clouds, options, mask = args
    return find_gradients("knn_backward", only_needed(grads, mask), grad, index, clouds, options)


_ARGUMENTS = f"{_clouds.SCHEMA}, int k, bool squared, bool manhattan"
_KNN = Op(
    f"knn({_ARGUMENTS}) -> (Tensor, Tensor)", Options, _allocate, _compute, _plain, KNNFunction
)
_BACKWARD = _Backward(
    f"knn_backward(Tensor grad, Tensor index, {_ARGUMENTS}, bool[2] output_mask) "
    "-> (Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    saved=1,
)


def manhattan_knn(
    x: Tensor, y: Tensor, k: int, *, x_lengths: Lengths = None, y_lengths: Lengths = None
) -> tuple[Tensor, Tensor]:
    """:func:`knn` by the sum of the magnitudes along the axes. It compares all pairs."""
    return _KNN(*_parse(x, y, k, False, x_lengths, y_lengths, True))


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> tuple[Tensor, Tensor]:
    """For each point of ``x``, the ``k`` nearest of ``y``, nearest first. Ties go to the lowest
    index, and a point that is in both clouds is its own neighbour.

    Both clouds get gradients, which are zero between coincident points. A slot without a neighbour
    has the index -1. Its distance is 0 for a padded query, infinite if ``y`` has too few points,
    and NaN in a sample with a point that is not finite.

    Args:
        x: ``[B, N, D]``, the queries.
        y: ``[B, M, D]``. Either both clouds are float64 or neither is.
        k: From 1 to 4,096.
        squared: Whether the distances are squared.
        x_lengths: How many points of each ``x`` count, as in :func:`nearest`.
        y_lengths: The same for ``y``.

    Returns:
        The distances ``[B, N, k]``, in float32 or for float64 in that, and the int64 indices.

    Example:
        >>> y = torch.tensor([[[9.0, 9.0], [3.0, 4.0], [0.0, 1.0]]])
        >>> matchops.knn(torch.zeros(1, 1, 2), y, 2, squared=False)
        (tensor([[[1., 5.]]]), tensor([[[2, 1]]]))
    """
    return _KNN(*_parse(x, y, k, squared, x_lengths, y_lengths))
