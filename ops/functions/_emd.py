"""The Earth Mover's Distance of a one-to-one matching that is certified to be nearly the best."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import checks, plain_form
from .._runtime.checks import Lengths
from .._runtime.derivatives import forward_mode
from .._runtime.function import Grads, OpFunction, fold_into_batch, save
from .._runtime.native import Launch
from .._runtime.operator import Op
from ..reference._nearest import matched_distances
from . import _clouds, _matches
from ._matches import MATCH_GRADIENT, MatchOptions

_MAX_POINTS = 2**18  # up to which float32 is certain to reach the default tolerance


class Options(NamedTuple):
    squared: bool
    tolerance: float


class EMDFunction(OpFunction):
    """:func:`matchops.emd` as a Function. Its ``forward`` also returns the matching."""

    @classmethod
    def apply(
        cls,
        x: Tensor,
        y: Tensor,
        squared: bool = False,
        tolerance: float = 0.01,
        lengths: Lengths = None,
    ) -> Tensor:
        return cls.run(*_parse("emd", x, y, lengths, squared, tolerance))[0]

    @staticmethod
    def forward(
        x: Tensor, y: Tensor, lengths: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        return _EMD.forward(x, y, lengths, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        (x, y, lengths, options), (_, match) = inputs, output
        ctx.options = MatchOptions(options.squared)
        save(ctx, match, x, y, lengths, lengths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Grads:
        needed = ctx.needs_input_grad[:2]
        return *MATCH_GRADIENT.gradients(grad, *ctx.saved_tensors, ctx.options, needed), None, None

    @staticmethod
    def jvp(ctx: Any, d_x: Tensor | None, d_y: Tensor | None, *_: Any) -> Grads:
        with forward_mode(ctx) as (match, *clouds):
            return _matches.tangent(match, clouds, (d_x, d_y), ctx.options, total=True), None

    vmap = classmethod(fold_into_batch)


def _parse(
    op: str, x: Tensor, y: Tensor, lengths: Lengths, squared: bool, tolerance: float
) -> Sequence[Any]:
    checks.tensor(op, "x", x)
    checks.tensor(op, "y", y)
    options = Options(
        checks.flag(op, "squared", squared), checks.number(op, "tolerance", tolerance)
    )
    return x, y, _clouds.parse_lengths(op, "lengths", lengths, x), options


def _check(op: str, x: Tensor, y: Tensor, lengths: Tensor | None, tolerance: float) -> torch.dtype:
    """Return the dtype of the distance."""
    dtype = _clouds.check(op, x, y, None, None)
    batch, size, _ = x.shape
    if y.shape[1] != size:
        raise ValueError(
            f"{op}: y must have {size} points like x, got {y.shape[1]}. "
            "approx_emd takes any two sizes"
        )
    if type(size) is int and size > _MAX_POINTS:
        raise ValueError(f"{op}: x must have at most {_MAX_POINTS} points, got {size}")
    if lengths is not None:
        checks.integers(op, "lengths", lengths, "x", x, (batch,))
    if type(tolerance) in (float, int) and not 0 < tolerance < math.inf:
        raise ValueError(f"{op}: tolerance must be positive and finite, got {tolerance}")
    return dtype


def _allocate(
    x: Tensor, y: Tensor, lengths: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    dtype = _check("emd", x, y, lengths, options.tolerance)
    return x.new_empty(x.shape[:1], dtype=dtype), x.new_empty(x.shape[:2], dtype=torch.int64)


def _compute(
    outputs: Sequence[Tensor], x: Tensor, y: Tensor, lengths: Tensor | None, options: Options
) -> Launch | None:
    return _clouds.run("emd", "emd", (x, y, lengths), outputs, options)


def _plain(x: Tensor, y: Tensor, lengths: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    match = _MATCH(x.detach(), y.detach(), lengths, options)
    each = matched_distances(
        match, x, y, lengths, lengths, squared=options.squared, unmatched=math.nan
    )
    return each.sum(1), match


def _allocate_match(x: Tensor, y: Tensor, lengths: Tensor | None, options: Options) -> Tensor:
    _check("emd_match", x, y, lengths, options.tolerance)
    return x.new_empty(x.shape[:2], dtype=torch.int64)


def _compute_match(
    match: Tensor, x: Tensor, y: Tensor, lengths: Tensor | None, options: Options
) -> Launch | None:
    """The auction has no plain form, so the CPU runs it for a device without kernels."""
    if plain_form.has_kernels(x):
        return _clouds.run("emd_match", "emd", (x, y, lengths), (None, match), options)
    clouds = [None if tensor is None else tensor.cpu() for tensor in (x, y, lengths)]
    found = torch.empty(match.shape, dtype=match.dtype, device="cpu")
    _clouds.run("emd_match", "emd", clouds, (None, found), options)
    match.copy_(found)
    return None


_ARGUMENTS = "Tensor x, Tensor y, Tensor? lengths, bool squared, Scalar tolerance"
_NO_ONNX = (
    "its matching comes from an auction of unknown length, which no standard operator runs. Leave "
    "the loss out of the exported model, or use chamfer"
)
_EMD = Op(
    f"emd({_ARGUMENTS}) -> (Tensor, Tensor)",
    Options,
    _allocate,
    _compute,
    _plain,
    EMDFunction,
    no_onnx=_NO_ONNX,
)
_MATCH = Op(
    f"emd_match({_ARGUMENTS}) -> Tensor",
    Options,
    _allocate_match,
    _compute_match,
    None,
    no_onnx=_NO_ONNX,
)


def emd(
    x: Tensor, y: Tensor, *, squared: bool = False, tolerance: float = 0.01, lengths: Lengths = None
) -> Tensor:
    """The total distance of a one-to-one matching, at most ``1 + tolerance`` times the least.

    That is proved for each sample by a lower bound, at any scale, up to rounding. It is a total and
    not a mean. Both clouds get gradients, which hold the matching constant and are zero between
    coincident points.

    An empty sample gives 0, and one with a point that is not finite gives NaN. So does one that
    cannot be certified, which takes a tolerance below ``N * 3e-8``, or in float64 ``N * 5e-13``.

    Args:
        x: ``[B, N, D]``, with ``D`` 2 or 3, and ``N`` at most 262,144.
        y: ``[B, N, D]``. Either both clouds are float64 or neither is.
        squared: Whether the cost of a match is its squared distance. That changes the matching.
        tolerance: Positive. A smaller one takes longer.
        lengths: How many points of both clouds count, as a list or an integer tensor; the rest is
            ignored. A length out of range raises, or on the GPU makes its sample NaN.

    Returns:
        ``[B]``, in float32, or float64 for float64. Autocast does not change it.

    Example:
        >>> x = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]])
        >>> matchops.emd(x, x.flip(1) + torch.tensor([0.0, 0.25]))
        tensor([0.5000])
    """
    return _EMD(*_parse("emd", x, y, lengths, squared, tolerance))[0]


def emd_match(
    x: Tensor, y: Tensor, *, squared: bool = False, tolerance: float = 0.01, lengths: Lengths = None
) -> Tensor:
    """The matching behind :func:`emd`, whose arguments these are.

    Returns:
        ``[B, N]`` in int64: for each point of ``x`` its point of ``y``, a permutation. It is -1 for
        padding, and for a sample whose distance is NaN.

    Example:
        >>> x = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]])
        >>> matchops.emd_match(x, x.flip(1))
        tensor([[1, 0]])
    """
    return _MATCH(*_parse("emd_match", x, y, lengths, squared, tolerance))
