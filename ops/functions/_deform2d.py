"""Deformable sampling, with the offsets and weights in tensors of their own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import reference
from .._runtime import checks
from .._runtime.checks import Size2
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.native import Launch
from .._runtime.operator import Op
from . import _deform2d_launch as launch
from ._deform2d_launch import OPTIONS_SCHEMA, Options, Shape, parse_options


class Deform2dFunction(OpFunction):
    """:func:`matchops.deform2d` as a Function."""

    @classmethod
    def apply(
        cls,
        value: Tensor,
        offset: Tensor,
        weight: Tensor,
        kernel_size: Size2 = 3,
        stride: Size2 = 1,
        padding: Size2 | None = None,
        dilation: Size2 = 1,
        offset_scale: float = 1.0,
        softmax: bool = False,
        remove_center: bool = False,
    ) -> Tensor:
        options = kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center
        return cls.run(*_tensors(value, offset, weight), parse_options(*options))

    @staticmethod
    def forward(value: Tensor, offset: Tensor, weight: Tensor, options: Options) -> Tensor:
        return _DEFORM2D.forward(value, offset, weight, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        value, offset, weight, ctx.options = inputs
        save(ctx, value, offset, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad[:3]
        return *_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed), None

    @staticmethod
    def jvp(
        ctx: Any, d_value: Tensor | None, d_offset: Tensor | None, d_weight: Tensor | None, _: Any
    ) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_DEFORM2D, inputs, (d_value, d_offset, d_weight), ctx.options)

    vmap = classmethod(fold_into_batch)


def _tensors(value: Tensor, offset: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    checks.tensor("deform2d", "value", value)
    checks.tensor("deform2d", "offset", offset)
    checks.tensor("deform2d", "weight", weight)
    return value, offset, weight


def _check(op: str, value: Tensor, offset: Tensor, weight: Tensor, options: Options) -> Shape:
    """Return the shape of the output."""
    shape, points = launch.check_value(op, value, options)
    checks.positions(op, "offset", offset, "value", value)
    checks.positions(op, "weight", weight, "value", value)
    groups: Any = offset.shape[3] if offset.ndim == 6 else "G"
    each = *shape[:3], groups, points
    checks.shape(op, "offset", offset, (*each, 2))
    checks.shape(op, "weight", weight, each)
    launch.check_groups(op, shape[3], groups)
    launch.check_width(op, "offset", 2 * groups * points)
    return shape


def _allocate(value: Tensor, offset: Tensor, weight: Tensor, options: Options) -> Tensor:
    return value.new_empty(_check("deform2d", value, offset, weight, options))


def _compute(
    out: Tensor, value: Tensor, offset: Tensor, weight: Tensor, options: Options
) -> Launch | None:
    return launch.run_forward(out, value, offset, weight, weight.shape[3], options)


def _plain(value: Tensor, offset: Tensor, weight: Tensor, options: Options) -> Tensor:
    return reference.deform2d(value, offset, weight, **options._asdict())


def _allocate_backward(
    grad: Tensor,
    value: Tensor,
    offset: Tensor,
    weight: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Sequence[Tensor]:
    op = "deform2d_backward"
    checks.like(op, "grad", grad, "value", value, _check(op, value, offset, weight, options))
    return empty_gradients(op, (value, offset, weight), mask)


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    value: Tensor,
    offset: Tensor,
    weight: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Launch | None:
    return launch.run_backward(grads, grad, value, offset, weight, weight.shape[3], options, mask)


_ARGUMENTS = f"Tensor value, Tensor offset, Tensor weight, {OPTIONS_SCHEMA}"
_DEFORM2D = Op(
    f"deform2d({_ARGUMENTS}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    Deform2dFunction,
    autocast=(0,),
    linear=lambda options: (0,) if options.softmax else (0, 2),
)
_BACKWARD = BackwardOp(
    f"deform2d_backward(Tensor grad, {_ARGUMENTS}, bool[3] output_mask) "
    "-> (Tensor, Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    _DEFORM2D,
)


def deform2d(
    value: Tensor,
    offset: Tensor,
    weight: Tensor,
    kernel_size: Size2 = 3,
    *,
    stride: Size2 = 1,
    padding: Size2 | None = None,
    dilation: Size2 = 1,
    offset_scale: float = 1.0,
    softmax: bool = False,
    remove_center: bool = False,
) -> Tensor:
    """Sum bilinear samples around each pixel, at offsets and with weights of its own.

    Point ``k = i * kernel_h + j`` starts from column ``i`` and row ``j`` of the kernel, so x varies
    slowly. With ``c = dilation * (kernel_w - 1) // 2``, and likewise ``Y`` from ``y`` and ``j``::

        X = x * stride - padding + c + offset_scale * (i * dilation - c + offset[b, y, x, g, k, 0])
        out[b, y, x, group g] = sum_k weight[b, y, x, g, k] * sample(value[b, :, :, group g], X, Y)

    Pixel centres are at integers, and ``value`` is zero outside the image, which is also where a
    NaN or infinite position counts. All three tensors get gradients. At an integer position the
    derivative is the one from the right. Every size is an int or ``(height, width)``.

    Args:
        value: ``[B, H, W, C]`` features, in ``G`` groups of adjacent channels.
        offset: ``[B, Ho, Wo, G, K, 2]``, as ``(x, y)`` in pixels. ``Ho`` and ``Wo`` are those of a
            convolution. It has the dtype of ``value``, or float32 if that is a half type.
        weight: ``[B, Ho, Wo, G, K]``, with the same choice of dtypes.
        kernel_size: The grid of points; ``K`` is its area, less one with ``remove_center``.
        stride: Pixels between outputs.
        padding: As a convolution's. The default is ``c``, which keeps the size for odd kernels.
        dilation: Pixels between the points of the grid.
        offset_scale: Stretches both the grid and the offsets.
        softmax: Whether to take the softmax of ``weight`` over ``K`` first.
        remove_center: Whether to leave out the middle point of an odd kernel.

    Returns:
        ``[B, Ho, Wo, C]``, contiguous and in the dtype of ``value``.

    Example:
        >>> row = torch.tensor([1.0, 2.0, 4.0]).view(1, 1, 3, 1)
        >>> right = torch.tensor([0.5, 0.0]).expand(1, 1, 3, 1, 1, 2)
        >>> matchops.deform2d(row, right, torch.ones(1, 1, 3, 1, 1), 1).flatten().tolist()
        [1.5, 3.0, 2.0]
    """
    options = kernel_size, stride, padding, dilation, offset_scale, softmax, remove_center
    return _DEFORM2D(*_tensors(value, offset, weight), parse_options(*options))
