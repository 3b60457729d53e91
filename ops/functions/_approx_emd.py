"""The approximate Earth Mover's Distance, and its plan."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks
from .._runtime.checks import Lengths
from .._runtime.derivatives import forward_mode, only_needed, pull_back
from .._runtime.dtypes import promoted, widened
from .._runtime.function import Grads, OpFunction, Tensors, fold_into_batch, mark_constant, save
from .._runtime.native import Launch
from .._runtime.operator import Op
from .._runtime.tracing import jit_tracing
from ..reference._approx_emd import LEVELS, cost, plan_of
from . import _clouds
from ._cloud_gradient import cloud_gradient


class Options(NamedTuple):
    squared: bool
    output_mask: tuple[bool, bool]  # for which clouds to find the slopes
    classic: bool = False  # whole-number masses and no scaling, as in Fan's code
    levels: int = LEVELS  # how many of the first move mass


class PlanOptions(NamedTuple):
    classic: bool = False


class ApproxEMDFunction(OpFunction):
    """:func:`matchops.approx_emd` as a Function.

    The sweeps have what the gradients need at hand. So ``forward`` also returns the slopes, each
    sample's gradients for both clouds, and ``backward`` only scales them.
    """

    @classmethod
    def apply(
        cls,
        x: Tensor,
        y: Tensor,
        squared: bool = False,
        x_lengths: Lengths = None,
        y_lengths: Lengths = None,
    ) -> Tensor:
        return cls.run(*_parse(x, y, squared, x_lengths, y_lengths))[0]

    @staticmethod
    def forward(
        x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
    ) -> Tensors:
        return _APPROX_EMD.forward(x, y, x_lengths, y_lengths, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        (x, y, x_lengths, y_lengths, ctx.options), (_, x_slopes, y_slopes) = inputs, output
        mark_constant(ctx, x_slopes, y_slopes)
        save(ctx, x, y, x_lengths, y_lengths, x_slopes, y_slopes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Grads:
        if grad is None:
            return (None,) * 5
        needed = ctx.needs_input_grad[:2]
        return *_gradients(grad, ctx.saved_tensors, ctx.options, needed), None, None, None

    @staticmethod
    def jvp(ctx: Any, d_x: Tensor | None, d_y: Tensor | None, *_: Any) -> Grads:
        with forward_mode(ctx) as saved:
            x, given = saved[0], (d_x is not None, d_y is not None)
            ones = torch.ones(x.shape[0], dtype=promoted(x.dtype), device=x.device)
            terms = [
                (widened(slopes) * direction).sum((1, 2))
                for slopes, direction in zip(
                    _gradients(ones, saved, ctx.options, given), (d_x, d_y), strict=True
                )
                if direction is not None
            ]
            return sum(terms[1:], terms[0]), None, None

    vmap = classmethod(fold_into_batch)


def _gradients(
    grad: Tensor, saved: Sequence[Any], options: Options, needed: tuple[bool, bool]
) -> Grads:
    x, y, x_lengths, y_lengths, x_slopes, y_slopes = saved
    (for_x, for_y), (has_x, has_y) = needed, options.output_mask
    # Forward cannot always tell: an exported program keeps the mask that it was traced with.
    if for_x > has_x or for_y > has_y:
        clouds = x.detach(), y.detach(), x_lengths, y_lengths
        _, x_slopes, y_slopes = _APPROX_EMD(*clouds, options._replace(output_mask=needed))
    return (
        cloud_gradient(grad, x, x_slopes) if for_x else None,
        cloud_gradient(grad, y, y_slopes) if for_y else None,
    )


def _parse(
    x: Tensor,
    y: Tensor,
    squared: bool,
    x_lengths: Lengths,
    y_lengths: Lengths,
    classic: bool = False,
    levels: int = LEVELS,
) -> Sequence[Any]:
    clouds = _clouds.parse("approx_emd", x, y, x_lengths, y_lengths)
    # torch.jit.trace runs a second time without gradients, and expects the same arguments.
    recording = torch.is_grad_enabled() and not jit_tracing()
    mask = recording and x.requires_grad, recording and y.requires_grad
    return *clouds, Options(checks.flag("approx_emd", "squared", squared), mask, classic, levels)


def _allocate(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = _clouds.check("approx_emd", x, y, x_lengths, y_lengths)
    checks.output_mask("approx_emd", options.output_mask, 2)
    checks.within("approx_emd", "levels", options.levels, 1, LEVELS)
    for_x, for_y = options.output_mask
    return (
        x.new_empty(x.shape[:1], dtype=dtype),
        x.new_empty(x.shape if for_x else 0, dtype=dtype),
        y.new_empty(y.shape if for_y else 0, dtype=dtype),
    )


def _compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
    *clouds, options = args
    results = *only_needed(outputs, (True, *options.output_mask)), None
    flags = options.squared, options.classic, options.levels
    return _clouds.run("approx_emd", "approx_emd", clouds, results, flags)


def _plain(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: Options
) -> Tensors:
    squared, mask, classic, levels = options

    def costs(x: Tensor, y: Tensor) -> Tensor:
        return cost(x, y, x_lengths, y_lengths, squared=squared, classic=classic, levels=levels)

    if not any(mask) or (torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)):
        return (costs(x, y),)  # autograd records it, and nothing will read the slopes
    out, backward = pull_back(costs, (x, y), (0, 1))
    return out, *only_needed(backward(torch.ones_like(out)), mask)


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.inf


def _allocate_plan(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, _: PlanOptions
) -> Tensor:
    dtype = _clouds.check("approx_match", x, y, x_lengths, y_lengths)
    shape = x.shape[0], x.shape[1], y.shape[1]
    size = shape[0] * shape[1] * shape[2] * dtype.itemsize
    if type(size) is int and size > (room := _memory_of(x.device)):
        raise ValueError(
            f"approx_match: the plan must fit the {room / 2**30:.1f} GiB of {x.device}, got "
            f"{shape}, which is {size / 2**30:.1f} GiB. approx_emd needs no plan"
        )
    return x.new_empty(shape, dtype=dtype)


def _compute_plan(plan: Tensor, *args: Any) -> Launch | None:
    *clouds, options = args
    results, squared = (None, None, None, plan), True
    flags = squared, options.classic, LEVELS
    return _clouds.run("approx_match", "approx_emd", clouds, results, flags)


def _plain_plan(
    x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None, options: PlanOptions
) -> Tensor:
    return plan_of(x, y, x_lengths, y_lengths, options.classic)


_NO_ONNX = (
    "on standard operators each of its ten sweeps would hold several N x M matrices. Leave the "
    "loss out of the exported model, or use chamfer"
)
_APPROX_EMD = Op(
    f"approx_emd({_clouds.SCHEMA}, bool squared, bool[2] output_mask, bool classic=False, "
    f"int levels={LEVELS}) -> (Tensor, Tensor, Tensor)",
    Options,
    _allocate,
    _compute,
    _plain,
    ApproxEMDFunction,
    no_onnx=_NO_ONNX,
)
_APPROX_MATCH = Op(
    f"approx_match({_clouds.SCHEMA}, bool classic=False) -> Tensor",
    PlanOptions,
    _allocate_plan,
    _compute_plan,
    _plain_plan,
    no_onnx=_NO_ONNX,
)


def approx_emd(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = False,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """The approximate Earth Mover's Distance that point-cloud papers report, in O(N + M) memory.

    It is ``sum(plan * distance)`` with the plan of :func:`approx_match`: a total and not a mean, so
    divide by the larger number of points to compare sizes. It is typically 20 to 40% above the true
    distance. Identical clouds need not give exactly 0.

    Both clouds get gradients, which hold the plan constant and are zero between coincident points.
    There are no second derivatives. An empty cloud is infinitely far from one that is not, and a
    sample with a point that is not finite gives NaN.

    Args:
        x: ``[B, N, D]``, with ``D`` 2 or 3.
        y: ``[B, M, D]``. Either both clouds are float64 or neither is.
        squared: Whether the cost of a match is its squared distance. The plan is the same.
        x_lengths: How many points of each ``x`` count, as a list or an integer tensor; the rest is
            ignored. A length out of range raises, or on the GPU makes its sample NaN.
        y_lengths: The same for ``y``.

    Returns:
        ``[B]``, in float32, or float64 for float64. Autocast does not change it.

    Example:
        >>> x = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]])
        >>> round(matchops.approx_emd(x, x + torch.tensor([0.0, 0.25])).item(), 4)
        0.5
    """
    return _APPROX_EMD(*_parse(x, y, squared, x_lengths, y_lengths))[0]


def classic_emd(x: Tensor, y: Tensor, squared: bool, levels: int = LEVELS) -> Tensor:
    """:func:`approx_emd` as in Fan's code: with whole-number masses, and never scaled."""
    return _APPROX_EMD(*_parse(x, y, squared, None, None, True, levels))[0]


def classic_match(x: Tensor, y: Tensor) -> Tensor:
    """The plan behind that."""
    return _APPROX_MATCH(*_clouds.parse("approx_match", x, y, None, None), PlanOptions(True))


def approx_match(
    x: Tensor, y: Tensor, *, x_lengths: Lengths = None, y_lengths: Lengths = None
) -> Tensor:
    """The plan behind :func:`approx_emd`, whose arguments these are.

    With ``n`` and ``m`` points, each of ``x`` has the mass ``max(n, m) / n`` and each of ``y``
    takes ``max(n, m) / m``.

    Returns:
        ``[B, N, M]``: the mass that moves from each ``x`` to each ``y``, and 0 for padding. It has
        no gradient. A plan larger than the device's memory is refused before any work.

    Example:
        >>> x = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]])
        >>> matchops.approx_match(x, x.flip(1)).round().tolist()
        [[[0.0, 1.0], [1.0, 0.0]]]
    """
    return _APPROX_MATCH(*_clouds.parse("approx_match", x, y, x_lengths, y_lengths), PlanOptions())
