"""The features of the points that an index names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._runtime import checks, native
from .._runtime.derivatives import BackwardOp, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.layout import empty_in_layout_of, evenly_spaced, is_channels_last
from .._runtime.native import Launch
from .._runtime.operator import NoOptions, Op

_OP, _NO_OPTIONS = "gather_points", NoOptions()


class GatherPointsFunction(OpFunction):
    """:func:`matchops.gather_points` as a Function."""

    @classmethod
    def apply(cls, features: Tensor, index: Tensor, weight: Tensor | None = None) -> Tensor:
        return cls.run(*_parse(features, index, weight))

    @staticmethod
    def forward(
        features: Tensor, weight: Tensor | None, index: Tensor, options: NoOptions
    ) -> Tensor:
        return _GATHER.forward(features, weight, index, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save(ctx, *inputs[:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad[:2]
        return *_BACKWARD.gradients(grad, *ctx.saved_tensors, _NO_OPTIONS, needed), None, None

    @staticmethod
    def jvp(ctx: Any, d_features: Tensor | None, d_weight: Tensor | None, *_: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_GATHER, inputs, (d_features, d_weight), _NO_OPTIONS)

    vmap = classmethod(fold_into_batch)


def _parse(features: Tensor, index: Tensor, weight: Tensor | None) -> Sequence[Any]:
    checks.tensor(_OP, "features", features)
    checks.tensor(_OP, "index", index)
    if weight is not None:
        checks.tensor(_OP, "weight", weight)
    return features, weight, index, _NO_OPTIONS


def _check(op: str, features: Tensor, weight: Tensor | None, index: Tensor) -> tuple[int, ...]:
    """Return the shape of the result."""
    checks.features(op, "features", features, "BMC")
    checks.indices(op, "index", index, "features", features, narrow=True)
    batch, points, channels = features.shape
    if index.ndim not in ((2, 3) if weight is None else (3,)) or index.shape[0] != batch:
        shapes = f"({batch}, N) or " * (weight is None) + f"({batch}, N, k)"
        raise ValueError(f"{op}: index must have shape {shapes}, got {tuple(index.shape)}")
    sources = index.shape[1] * (index.shape[2] if index.ndim == 3 else 1)
    for name, size in ("M", points), ("C", channels), ("N * k", sources):
        if type(size) is int and size > checks.MAX_SIZE:
            raise ValueError(f"{op}: {name} must be at most {checks.MAX_SIZE}, got {size}")
    if weight is None:
        return *index.shape, channels
    checks.positions(op, "weight", weight, "features", features)
    checks.shape(op, "weight", weight, index.shape)
    return *index.shape[:2], channels


def _allocate(features: Tensor, weight: Tensor | None, index: Tensor, _: NoOptions) -> Tensor:
    shape = _check(_OP, features, weight, index)
    if not is_channels_last(features):  # which for [B, M, C] says that it is a transposed [B, C, M]
        return features.new_empty(shape)
    row_strides = (shape[2], 1) if len(shape) == 4 else (1,)
    plane = shape[1] * row_strides[0]
    return features.new_empty_strided(shape, (plane * shape[-1], *row_strides, plane))


def _dense(index: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return index.contiguous(), None if weight is None else weight.contiguous()


def _compute(
    out: Tensor, features: Tensor, weight: Tensor | None, index: Tensor, _: NoOptions
) -> Launch | None:
    if not (out.numel() and index.numel()):
        return native.zero(out)
    return native.run(
        _OP, features, (features, *_dense(index, weight), out), (index.itemsize == 4,)
    )


def _plain(features: Tensor, weight: Tensor | None, index: Tensor, _: NoOptions) -> Tensor:
    return reference.gather_points(features, index, weight)


def _allocate_backward(
    grad: Tensor,
    features: Tensor,
    weight: Tensor | None,
    index: Tensor,
    _: NoOptions,
    mask: Sequence[bool],
) -> tuple[Tensor, Tensor]:
    op = "gather_points_backward"
    checks.like(op, "grad", grad, "features", features, _check(op, features, weight, index))
    checks.output_mask(op, mask, 2)
    if mask[1] and weight is None:
        raise ValueError(f"{op}: output_mask must not ask for the gradient of a weight of None")
    return (
        empty_in_layout_of(features, features.shape) if mask[0] else features.new_empty(0),
        weight.new_empty(weight.shape) if weight is not None and mask[1] else features.new_empty(0),
    )


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    features: Tensor,
    weight: Tensor | None,
    index: Tensor,
    _: NoOptions,
    mask: Sequence[bool],
) -> Launch | None:
    if not (features.numel() and index.numel()):
        return native.zero(*grads)
    if grad.ndim == 4 and not evenly_spaced(grad.shape[1:3], grad.stride()[1:3], None):
        grad = grad.contiguous()
    tensors = grad, features, *_dense(index, weight), *only_needed(grads, mask)
    options = index.itemsize == 4, torch.are_deterministic_algorithms_enabled()
    return native.run("gather_points_backward", features, tensors, options)


_TENSORS = "Tensor features, Tensor? weight, Tensor index"
_GATHER = Op(
    f"{_OP}({_TENSORS}) -> Tensor",
    NoOptions,
    _allocate,
    _compute,
    _plain,
    GatherPointsFunction,
    linear=lambda _: (0, 1),
)
_BACKWARD = BackwardOp(
    f"gather_points_backward(Tensor grad, {_TENSORS}, bool[2] output_mask) -> (Tensor, Tensor)",
    NoOptions,
    _allocate_backward,
    _compute_backward,
    _GATHER,
)


def features_gradient(grad: Tensor, like: Tensor, index: Tensor, weight: Tensor | None) -> Tensor:
    """The backward pass by itself. ``like`` has the features' shape and layout, and is not read."""
    return _BACKWARD(grad, like, weight, index, _NO_OPTIONS, (True, False))[0]


def gather_points(features: Tensor, index: Tensor, weight: Tensor | None = None) -> Tensor:
    """The rows of ``features`` that ``index`` names, or their weighted sums::

        out[b, n, j] = features[b, index[b, n, j]]
        out[b, n] = sum_j weight[b, n, j] * features[b, index[b, n, j]]

    An index of -1 gives zeros. Any other that is out of range raises ``IndexError`` on the CPU, and
    gives NaN on the GPU. Features and weights get gradients.

    Args:
        features: ``[B, M, C]``. If they are a transposed ``[B, C, M]``, the result is a transposed
            ``[B, C, N]`` or ``[B, C, N, k]``.
        index: ``[B, N]`` or ``[B, N, k]``, in int64 or int32.
        weight: ``[B, N, k]``, in the dtype of the features or in float32 beside a half type.

    Returns:
        ``[B, N, C]`` or, for ``[B, N, k]`` indices without weights, ``[B, N, k, C]``.

    Example:
        >>> features = torch.tensor([[[1.0, 2.0], [3.0, 4.0]]])
        >>> matchops.gather_points(features, torch.tensor([[1, -1]]))
        tensor([[[3., 4.],
                 [0., 0.]]])
    """
    return _GATHER(*_parse(features, index, weight))
