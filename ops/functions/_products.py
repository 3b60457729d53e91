"""The products behind a stereo pyramid: a matrix product for each row of an image.

Tensor cores do long sums in float32, and torch's ``matmul`` the rest. Even that needs an op around
it, as autocast would lower the precision of its backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime import checks, dtypes, native
from .._runtime.derivatives import forward_mode, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.native import Launch
from .._runtime.operator import NoOptions, Op

_NAME = "pyramid_products"
# The tensor cores round each term more coarsely than float32 does. Over this many terms that
# averages out to less than the rounding of the sum, which a position's gradient needs.
_LEAST_TERMS = 64


class _ProductsFunction(OpFunction):
    @staticmethod
    def forward(first: Tensor, second: Tensor, options: NoOptions) -> Tensor:
        return _PRODUCTS.forward(first, second, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save(ctx, *inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        if grad is None:
            return None, None, None
        (first, second), (for_first, for_second, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _PRODUCTS(grad, second.mT, NoOptions()) if for_first else None,
            _PRODUCTS(first.mT, grad, NoOptions()) if for_second else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, d_first: Tensor | None, d_second: Tensor | None, _: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_PRODUCTS, inputs, (d_first, d_second), NoOptions())

    vmap = classmethod(fold_into_batch)


def _allocate(first: Tensor, second: Tensor, _: NoOptions) -> Tensor:
    checks.features(_NAME, "first", first, "BHMK")
    checks.features(_NAME, "second", second, "BHKN")
    batch, height, rows, inner = first.shape
    checks.like(_NAME, "second", second, "first", first, (batch, height, inner, second.shape[3]))
    return first.new_empty(batch, height, rows, second.shape[3])


def _compute(out: Tensor, first: Tensor, second: Tensor, _: NoOptions) -> Launch | None:
    card, sizes = native.card_of(out), (*first.shape, second.shape[3])
    suits = out.dtype == torch.float32 and sizes[3] >= _LEAST_TERMS and max(sizes) <= 2**30
    if suits and out.numel() and card and card.arch >= 80:
        return native.run("row_products", out, (first, second, out), ())
    dtypes.without_autocast(torch.matmul, first.detach(), second.detach(), out=out)
    return None


_PRODUCTS = Op(
    f"{_NAME}(Tensor first, Tensor second) -> Tensor",
    NoOptions,
    _allocate,
    _compute,
    lambda first, second, _: first @ second,
    _ProductsFunction,
    linear=lambda _: (0, 1),
)


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """``[B, H, W, 1, W2]``: each pixel of ``left`` times the same row of ``right``."""
    return _PRODUCTS(left.permute(0, 2, 3, 1), right.permute(0, 2, 1, 3), NoOptions()).unsqueeze(3)
