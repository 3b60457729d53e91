"""Local correlation and its transpose.

``sum(volume * correlation(first, second))`` is linear in each of its three tensors. The ops here
are its partial derivatives, so each one's gradients are the others, to any order.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .. import _checks, _native
from .._checks import Size2
from .._geometry import output_size
from .._layout import empty_in_layout_of
from .._native import Launch
from .._operator import Grads, Operator, empty_gradients, only_needed, zero

_Geometry: TypeAlias = Sequence[Sequence[int]]  # a pair for each of _SIZES

_SIZES = "patch_size", "kernel_size", "stride", "padding", "dilation", "patch_dilation"
_OPTIONS = ", ".join(f"int[2] {name}" for name in _SIZES) + ", Scalar scale"


def _volume_shape(op: str, features: Tensor, geometry: _Geometry) -> tuple[int, int, int, int]:
    """The shape of a correlation of ``features``, if the geometry is valid for them."""
    patch_size, kernel_size, stride, padding, dilation, patch_dilation = geometry
    _checks.size(op, "patch_size", patch_size)
    _checks.size(op, "patch_dilation", patch_dilation)
    batch, _, height, width = features.shape
    rows, columns = output_size(op, height, width, kernel_size, stride, padding, dilation)
    return batch, patch_size[0] * patch_size[1], rows, columns


def _check_pair(op: str, first: Tensor, second: Tensor) -> None:
    _checks.features(op, "first", first, "BCHW")
    _checks.like(op, "second", second, "first", first)


def _single_tap(patch_size: Sequence[int], patch_dilation: Sequence[int]) -> _Geometry:
    return patch_size, (1, 1), (1, 1), (0, 0), (1, 1), patch_dilation


def _backward(
    volume: Tensor, first: Tensor, second: Tensor, options: Sequence[Any], needed: Sequence[bool]
) -> Grads:
    """The gradients of ``first`` and ``second``, or None for each that is not needed."""
    if not any(needed):
        return None, None
    grads = _CorrelationBackward.call(volume, first, second, *options, tuple(needed))
    return only_needed(grads, needed)


class _Correlation(Operator):
    schema = f"correlation(Tensor first, Tensor second, {_OPTIONS}) -> Tensor"
    autocast = 0, 1

    @staticmethod
    def allocate(first: Tensor, second: Tensor, *options: Any) -> Tensor:
        _check_pair("correlation", first, second)
        return empty_in_layout_of(first, _volume_shape("correlation", first, options[:6]))

    @staticmethod
    def compute(volume: Tensor, first: Tensor, second: Tensor, *options: Any) -> Launch | None:
        if not (first.numel() and volume.numel()):
            return zero(volume)
        return _native.run("correlation", first, (volume, first, second, None, None), options)

    @staticmethod
    def gradients(
        needed: Sequence[bool], grads: tuple[Tensor], first: Tensor, second: Tensor, *options: Any
    ) -> Grads:
        return _backward(grads[0], first, second, options, needed)


class _CorrelationBackward(Operator):
    """A gradient that ``output_mask`` does not ask for is an empty tensor."""

    schema = (
        f"correlation_backward(Tensor grad, Tensor first, Tensor second, {_OPTIONS}, "
        "bool[2] output_mask) -> (Tensor, Tensor)"
    )

    @staticmethod
    def allocate(grad: Tensor, first: Tensor, second: Tensor, *options: Any) -> tuple[Tensor, ...]:
        op, mask = "correlation_backward", options[7]
        _check_pair(op, first, second)
        _checks.like(op, "grad", grad, "first", first, _volume_shape(op, first, options[:6]))
        return empty_gradients(op, (first, second), mask, in_layout=True)

    @staticmethod
    def compute(
        outputs: tuple[Tensor, Tensor], grad: Tensor, first: Tensor, second: Tensor, *options: Any
    ) -> Launch | None:
        if not (first.numel() and grad.numel() and any(options[7])):
            return zero(*outputs)
        wanted = only_needed(outputs, options[7])
        return _native.run("correlation", first, (grad, first, second, *wanted), options[:7])

    @staticmethod
    def gradients(
        needed: Sequence[bool],
        grads: Grads,
        grad: Tensor,
        first: Tensor,
        second: Tensor,
        *rest: Any,
    ) -> Grads:
        options, mask = rest[:7], rest[7]
        # What comes back for each output takes the place of the tensor that it is the gradient of.
        for_first, for_second = (g if used else None for g, used in zip(grads, mask, strict=True))
        grad_grad = None
        for a, b in (for_first, second), (first, for_second):
            if needed[0] and a is not None and b is not None:
                term = _Correlation.call(a, b, *options)
                grad_grad = term if grad_grad is None else grad_grad + term
        return grad_grad, *_backward(
            grad,
            first if for_first is None else for_first,
            second if for_second is None else for_second,
            options,
            [needed[1] and for_second is not None, needed[2] and for_first is not None],
        )


class _CorrelationTranspose(Operator):
    schema = (
        "correlation_transpose(Tensor weight, Tensor second, int[2] patch_size, "
        "int[2] patch_dilation, Scalar scale) -> Tensor"
    )
    autocast = 0, 1

    @staticmethod
    def allocate(weight: Tensor, second: Tensor, *options: Any) -> Tensor:
        op = "correlation_transpose"
        _checks.features(op, "second", second, "BCHW")
        shape = _volume_shape(op, second, _single_tap(*options[:2]))
        _checks.like(op, "weight", weight, "second", second, shape)
        return empty_in_layout_of(second, second.shape)

    @staticmethod
    def compute(out: Tensor, weight: Tensor, second: Tensor, *options: Any) -> Launch | None:
        if not out.numel():
            return None
        options = *_single_tap(*options[:2]), options[2]
        return _native.run("correlation", second, (weight, None, second, out, None), options)

    @staticmethod
    def gradients(
        needed: Sequence[bool], grads: tuple[Tensor], weight: Tensor, second: Tensor, *rest: Any
    ) -> Grads:
        options = *_single_tap(*rest[:2]), rest[2]
        return (
            _Correlation.call(grads[0], second, *options) if needed[0] else None,
            _backward(weight, grads[0], second, options, [False, needed[1]])[1],
        )


_correlation_op, _transpose_op = _Correlation.call, _CorrelationTranspose.call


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
    """Compare each pixel of ``first`` with a window of ``second``.

    With ``dy = (i - (patch_h - 1) // 2) * patch_dilation``, likewise ``dx`` from ``j``, and
    ``Y = y * stride - padding + u * dilation``, likewise ``X`` from ``x`` and ``v``::

        out[b, i * patch_w + j, y, x] =
            scale * sum_{c, u, v} first[b, c, Y, X] * second[b, c, Y + dy, X + dx]

    So ``dy`` varies slowly and ``dx`` fast. Both maps are zero outside the image. Both get
    gradients, to any order. Every size is an int or ``(height, width)``.

    Args:
        first: ``[B, C, H, W]`` features.
        second: Same shape, dtype and device as ``first``.
        patch_size: How many displacements are tried.
        kernel_size: The neighbourhood that is summed for each displacement.
        stride: Pixels between outputs.
        padding: Zeros around both maps. Negative padding crops.
        dilation: Pixels between the taps of the kernel.
        patch_dilation: Pixels between neighbouring displacements.
        scale: Applied before the sum is rounded to the dtype; ``1 / C`` gives the mean.

    Returns:
        ``[B, patch_h * patch_w, Ho, Wo]``, where ``Ho`` and ``Wo`` are those of a convolution.
        It has the dtype of the inputs, and is channels-last if ``first`` is.

    Example:
        >>> x = torch.ones(1, 2, 4, 4)
        >>> matchops.correlation(x, x, patch_size=3)[0, :, 0, 0].tolist()
        [0.0, 0.0, 0.0, 0.0, 2.0, 2.0, 0.0, 2.0, 2.0]
    """
    op, pair = "correlation", _checks.pair
    _checks.tensor(op, "first", first)
    _checks.tensor(op, "second", second)
    return _correlation_op(
        first,
        second,
        pair(op, "patch_size", patch_size),
        pair(op, "kernel_size", kernel_size),
        pair(op, "stride", stride),
        pair(op, "padding", padding),
        pair(op, "dilation", dilation),
        pair(op, "patch_dilation", patch_dilation),
        _checks.number(op, "scale", scale),
    )


def correlation_transpose(
    weight: Tensor,
    second: Tensor,
    patch_size: Size2 = 9,
    *,
    patch_dilation: Size2 = 1,
    scale: float = 1.0,
) -> Tensor:
    """Sum a window of ``second`` around each pixel, with that pixel's own weights.

    With ``dy`` and ``dx`` as in :func:`correlation`::

        out[b, c, y, x] =
            scale * sum_{i, j} weight[b, i * patch_w + j, y, x] * second[b, c, y + dy, x + dx]

    ``second`` is zero outside the image. Both inputs get gradients, to any order.

    Args:
        weight: ``[B, patch_h * patch_w, H, W]``, such as a softmax over a correlation.
        second: ``[B, C, H, W]`` features with the dtype and device of ``weight``.
        patch_size: How many displacements there are, an int or ``(patch_h, patch_w)``.
        patch_dilation: Pixels between neighbouring displacements, an int or a pair.
        scale: Applied before the sum is rounded to the dtype.

    Returns:
        ``[B, C, H, W]`` in the dtype of the inputs, channels-last if ``second`` is.

    Example:
        >>> row = torch.tensor([1.0, 2.0, 4.0]).view(1, 1, 1, 3)
        >>> matchops.correlation_transpose(torch.ones(1, 3, 1, 3), row, (1, 3)).flatten().tolist()
        [3.0, 7.0, 6.0]
    """
    op = "correlation_transpose"
    _checks.tensor(op, "weight", weight)
    _checks.tensor(op, "second", second)
    return _transpose_op(
        weight,
        second,
        _checks.pair(op, "patch_size", patch_size),
        _checks.pair(op, "patch_dilation", patch_dilation),
        _checks.number(op, "scale", scale),
    )
