"""Local correlation and its transpose.

``sum(volume * correlation(first, second))`` is linear in each of its three tensors. The ops here
are its partial derivatives, so every derivative of every order runs on the kernels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from .._runtime import checks, native
from .._runtime.checks import Size2, pair
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.dtypes import without_autocast
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.geometry import output_size
from .._runtime.layout import empty_in_layout_of
from .._runtime.native import Launch
from .._runtime.operator import Op


class Options(NamedTuple):
    patch_size: tuple[int, int]
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    patch_dilation: tuple[int, int]
    scale: float


class TransposeOptions(NamedTuple):
    patch_size: tuple[int, int]
    patch_dilation: tuple[int, int]
    scale: float

    def of_correlation(self) -> Options:
        """Those of the correlation whose transpose this is."""
        one = 1, 1
        return Options(self.patch_size, one, one, (0, 0), one, self.patch_dilation, self.scale)


class CorrelationFunction(OpFunction):
    """:func:`matchops.correlation` as a Function."""

    @classmethod
    def apply(
        cls,
        first: Tensor,
        second: Tensor,
        patch_size: Size2 = 9,
        kernel_size: Size2 = 1,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        patch_dilation: Size2 = 1,
        scale: float = 1.0,
    ) -> Tensor:
        sizes = patch_size, kernel_size, stride, padding, dilation, patch_dilation
        return cls.run(*_parse(first, second, *sizes, scale))

    @staticmethod
    def forward(first: Tensor, second: Tensor, options: Options) -> Tensor:
        return _CORRELATION.forward(first, second, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, second, ctx.options = inputs
        save(ctx, first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        first, second = ctx.saved_tensors
        needed = ctx.needs_input_grad[:2]
        return *CORRELATION_BACKWARD.gradients(grad, first, second, ctx.options, needed), None

    @staticmethod
    def jvp(ctx: Any, d_first: Tensor | None, d_second: Tensor | None, _: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_CORRELATION, inputs, (d_first, d_second), ctx.options)

    vmap = classmethod(fold_into_batch)


class CorrelationTransposeFunction(OpFunction):
    """:func:`matchops.correlation_transpose` as a Function."""

    @classmethod
    def apply(
        cls,
        weight: Tensor,
        second: Tensor,
        patch_size: Size2 = 9,
        patch_dilation: Size2 = 1,
        scale: float = 1.0,
    ) -> Tensor:
        return cls.run(*_parse_transpose(weight, second, patch_size, patch_dilation, scale))

    @staticmethod
    def forward(weight: Tensor, second: Tensor, options: TransposeOptions) -> Tensor:
        return _TRANSPOSE.forward(weight, second, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, second, ctx.options = inputs
        save(ctx, weight, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        if grad is None:
            return None, None, None
        (weight, second), options = ctx.saved_tensors, ctx.options.of_correlation()
        for_weight, for_second, _ = ctx.needs_input_grad
        return (
            without_autocast(_CORRELATION, grad, second, options) if for_weight else None,
            CORRELATION_BACKWARD.gradients(weight, grad, second, options, (False, for_second))[1],
            None,
        )

    @staticmethod
    def jvp(ctx: Any, d_weight: Tensor | None, d_second: Tensor | None, _: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_TRANSPOSE, inputs, (d_weight, d_second), ctx.options)

    vmap = classmethod(fold_into_batch)


def _parse(
    first: Tensor,
    second: Tensor,
    patch_size: Size2,
    kernel_size: Size2,
    stride: Size2,
    padding: Size2,
    dilation: Size2,
    patch_dilation: Size2,
    scale: float,
) -> tuple[Tensor, Tensor, Options]:
    op = "correlation"
    checks.tensor(op, "first", first)
    checks.tensor(op, "second", second)
    options = Options(
        pair(op, "patch_size", patch_size),
        pair(op, "kernel_size", kernel_size),
        pair(op, "stride", stride),
        pair(op, "padding", padding),
        pair(op, "dilation", dilation),
        pair(op, "patch_dilation", patch_dilation),
        checks.number(op, "scale", scale),
    )
    return first, second, options


def _parse_transpose(
    weight: Tensor, second: Tensor, patch_size: Size2, patch_dilation: Size2, scale: float
) -> tuple[Tensor, Tensor, TransposeOptions]:
    op = "correlation_transpose"
    checks.tensor(op, "weight", weight)
    checks.tensor(op, "second", second)
    options = TransposeOptions(
        pair(op, "patch_size", patch_size),
        pair(op, "patch_dilation", patch_dilation),
        checks.number(op, "scale", scale),
    )
    return weight, second, options


def _volume_shape(op: str, features: Tensor, options: Options) -> tuple[int, int, int, int]:
    """The shape of a correlation of ``features``, if the options are valid for them."""
    patch_size, kernel_size, stride, padding, dilation, patch_dilation, _ = options
    checks.size(op, "patch_size", patch_size)
    checks.size(op, "patch_dilation", patch_dilation)
    batch, _, height, width = features.shape
    rows, columns = output_size(op, height, width, kernel_size, stride, padding, dilation)
    return batch, patch_size[0] * patch_size[1], rows, columns


def _check(op: str, first: Tensor, second: Tensor, options: Options) -> tuple[int, int, int, int]:
    """Return the shape of the volume."""
    checks.features(op, "first", first, "BCHW")
    checks.like(op, "second", second, "first", first)
    return _volume_shape(op, first, options)


def _allocate(first: Tensor, second: Tensor, options: Options) -> Tensor:
    return empty_in_layout_of(first, _check("correlation", first, second, options))


def _compute(volume: Tensor, first: Tensor, second: Tensor, options: Options) -> Launch | None:
    if not (first.numel() and volume.numel()):
        return native.zero(volume)
    return native.run("correlation", first, (first, second, volume), options)


def _plain(first: Tensor, second: Tensor, options: Options) -> Tensor:
    return reference.correlation(first, second, **options._asdict())


def _allocate_backward(
    grad: Tensor, first: Tensor, second: Tensor, options: Options, mask: Sequence[bool]
) -> Sequence[Tensor]:
    op = "correlation_backward"
    checks.like(op, "grad", grad, "first", first, _check(op, first, second, options))
    return empty_gradients(op, (first, second), mask, in_layout=True)


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Launch | None:
    if not (first.numel() and grad.numel() and any(mask)):
        return native.zero(*grads)
    tensors = first, second, grad, *only_needed(grads, mask)
    return native.run("correlation_backward", first, tensors, options)


def _allocate_transpose(weight: Tensor, second: Tensor, options: TransposeOptions) -> Tensor:
    op = "correlation_transpose"
    checks.features(op, "second", second, "BCHW")
    shape = _volume_shape(op, second, options.of_correlation())
    checks.like(op, "weight", weight, "second", second, shape)
    return empty_in_layout_of(second, second.shape)


def _compute_transpose(
    out: Tensor, weight: Tensor, second: Tensor, options: TransposeOptions
) -> Launch | None:
    """It is the gradient of a correlation's ``first``, with the weights as the volume's."""
    if not out.numel():
        return None
    tensors = None, second, weight, out, None
    return native.run("correlation_backward", second, tensors, options.of_correlation())


def _plain_transpose(weight: Tensor, second: Tensor, options: TransposeOptions) -> Tensor:
    return reference.correlation_transpose(weight, second, **options._asdict())


_ARGUMENTS = (
    "Tensor first, Tensor second, int[2] patch_size, int[2] kernel_size, int[2] stride, "
    "int[2] padding, int[2] dilation, int[2] patch_dilation, Scalar scale"
)
_CORRELATION = Op(
    f"correlation({_ARGUMENTS}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    CorrelationFunction,
    autocast=(0, 1),
    linear=lambda _: (0, 1),
)
CORRELATION_BACKWARD = BackwardOp(
    f"correlation_backward(Tensor grad, {_ARGUMENTS}, bool[2] output_mask) -> (Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    _CORRELATION,
)
_TRANSPOSE = Op(
    "correlation_transpose(Tensor weight, Tensor second, int[2] patch_size, "
    "int[2] patch_dilation, Scalar scale) -> Tensor",
    TransposeOptions,
    _allocate_transpose,
    _compute_transpose,
    _plain_transpose,
    CorrelationTransposeFunction,
    autocast=(0, 1),
    linear=lambda _: (0, 1),
)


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
    gradients. Every size is an int or ``(height, width)``.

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
    return _CORRELATION(
        *_parse(
            first, second, patch_size, kernel_size, stride, padding, dilation, patch_dilation, scale
        )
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

    ``second`` is zero outside the image. Both inputs get gradients.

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
    return _TRANSPOSE(*_parse_transpose(weight, second, patch_size, patch_dilation, scale))
