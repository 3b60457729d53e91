"""The group-wise cost volume of stereo networks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import reference
from .._runtime import checks, native
from .._runtime.derivatives import BackwardOp, empty_gradients, forward_mode, only_needed, tangent
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.layout import empty_in_layout_of
from .._runtime.native import Launch
from .._runtime.operator import Op

_NAME = "disparity_volume"


class Options(NamedTuple):
    disparities: int
    groups: int
    scale: float


class DisparityVolumeFunction(OpFunction):
    """:func:`matchops.disparity_volume` as a Function."""

    @classmethod
    def apply(
        cls, left: Tensor, right: Tensor, disparities: int, groups: int = 1, scale: float = 1.0
    ) -> Tensor:
        return cls.run(*_parse(left, right, disparities, groups, scale))

    @staticmethod
    def forward(left: Tensor, right: Tensor, options: Options) -> Tensor:
        return _VOLUME.forward(left, right, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        left, right, ctx.options = inputs
        save(ctx, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Grads:
        needed = ctx.needs_input_grad[:2]
        return *_BACKWARD.gradients(grad, *ctx.saved_tensors, ctx.options, needed), None

    @staticmethod
    def jvp(ctx: Any, d_left: Tensor | None, d_right: Tensor | None, _: Any) -> Tensor:
        with forward_mode(ctx) as inputs:
            return tangent(_VOLUME, inputs, (d_left, d_right), ctx.options)

    vmap = classmethod(fold_into_batch)


def _parse(
    left: Tensor, right: Tensor, disparities: int, groups: int, scale: float
) -> tuple[Tensor, Tensor, Options]:
    checks.tensor(_NAME, "left", left)
    checks.tensor(_NAME, "right", right)
    counts = checks.count(_NAME, "disparities", disparities), checks.count(_NAME, "groups", groups)
    return left, right, Options(*counts, checks.number(_NAME, "scale", scale))


def _check(op: str, left: Tensor, right: Tensor, options: Options) -> Sequence[int]:
    """Return the shape of the volume."""
    checks.features(op, "left", left, "BCHW")
    checks.sides(op, "left", left)
    checks.like(op, "right", right, "left", left, left.shape)
    checks.within(op, "disparities", options.disparities, 1, checks.MAX_SIZE)
    checks.within(op, "groups", options.groups, 1, checks.MAX_SIZE)
    batch, channels, height, width = left.shape
    if channels % options.groups:
        raise ValueError(f"{op}: groups must divide the {channels} channels, got {options.groups}")
    return batch, options.groups, options.disparities, height, width


def _allocate(left: Tensor, right: Tensor, options: Options) -> Tensor:
    return empty_in_layout_of(left, _check(_NAME, left, right, options))


def _compute(volume: Tensor, left: Tensor, right: Tensor, options: Options) -> Launch | None:
    if not left.numel():
        return native.zero(volume)
    return native.run(_NAME, left, (left, right, volume), (options.scale,))


def _plain(left: Tensor, right: Tensor, options: Options) -> Tensor:
    return reference.disparity_volume(left, right, **options._asdict())


def _allocate_backward(
    grad: Tensor, left: Tensor, right: Tensor, options: Options, mask: Sequence[bool]
) -> Sequence[Tensor]:
    op = "disparity_volume_backward"
    checks.like(op, "grad", grad, "left", left, _check(op, left, right, options))
    return empty_gradients(op, (left, right), mask, in_layout=True)


def _compute_backward(
    grads: Sequence[Tensor],
    grad: Tensor,
    left: Tensor,
    right: Tensor,
    options: Options,
    mask: Sequence[bool],
) -> Launch | None:
    if not (left.numel() and any(mask)):
        return None
    tensors = left, right, grad, *only_needed(grads, mask)
    return native.run("disparity_volume_backward", left, tensors, (options.scale,))


_ARGUMENTS = "Tensor left, Tensor right, int disparities, int groups, Scalar scale"
_VOLUME = Op(
    f"disparity_volume({_ARGUMENTS}) -> Tensor",
    Options,
    _allocate,
    _compute,
    _plain,
    DisparityVolumeFunction,
    autocast=(0, 1),
    linear=lambda _: (0, 1),
)
_BACKWARD = BackwardOp(
    f"disparity_volume_backward(Tensor grad, {_ARGUMENTS}, bool[2] output_mask) "
    "-> (Tensor, Tensor)",
    Options,
    _allocate_backward,
    _compute_backward,
    _VOLUME,
)


def disparity_volume(
    left: Tensor, right: Tensor, disparities: int, *, groups: int = 1, scale: float = 1.0
) -> Tensor:
    """Compare each pixel of ``left`` with those at and before it in the same row of ``right``.

    A group is ``C / groups`` neighbouring channels, and where ``x < d`` the result is 0::

        out[b, g, d, y, x] = scale * sum_{c in group g} left[b, c, y, x] * right[b, c, y, x - d]

    Both maps get gradients.

    Args:
        left: ``[B, C, H, W]``.
        right: The same shape, dtype and device.
        disparities: How many, from 0 on. They may be more than ``W``.
        groups: A divisor of ``C``.
        scale: A factor, applied before the result is rounded. ``groups / C`` gives the mean.

    Returns:
        ``[B, groups, disparities, H, W]``, in ``channels_last_3d`` if ``left`` is channels-last.

    Example:
        >>> row = torch.tensor([[[[1.0, 2.0, 3.0]]]])
        >>> matchops.disparity_volume(row, row, 2)[0, 0, :, 0]
        tensor([[1., 4., 9.],
                [0., 2., 6.]])
    """
    return _VOLUME(*_parse(left, right, disparities, groups, scale))
