"""The Earth Mover's Distance of a one-to-one matching that is certified to be nearly the best."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _clouds
from .._clouds import Lengths
from .._native import Launch
from .._operator import Grads, Operator, other_outputs
from . import _matches

_ARGUMENTS = "Tensor x, Tensor y, Tensor? lengths, bool squared, Scalar tolerance"

_MAX_POINTS = 2**15  # time grows as the square, and this many take seconds


def _allocate(
    op: str, x: Tensor, y: Tensor, lengths: Tensor | None, *options: Any
) -> Sequence[Tensor]:
    dtype, tolerance = _clouds.check(op, x, y, None, None), options[1]
    batch, size, _ = x.shape
    if y.shape[1] != size:
        raise ValueError(
            f"{op}: y must have {size} points like x, got {y.shape[1]}. "
            "approx_emd takes any two sizes"
        )
    if type(size) is int and size > _MAX_POINTS:
        raise ValueError(f"{op}: x must have at most {_MAX_POINTS} points, got {size}")
    if lengths is not None:
        _checks.integers(op, "lengths", lengths, "x", x, (batch,))
    if type(tolerance) in (float, int) and not 0 < tolerance < math.inf:
        raise ValueError(f"{op}: tolerance must be positive and finite, got {tolerance}")
    return x.new_empty(batch, dtype=dtype), x.new_empty(batch, size, dtype=torch.int64)


class _Emd(Operator):
    schema = f"emd({_ARGUMENTS}) -> (Tensor, Tensor)"
    keep = staticmethod(other_outputs)

    @staticmethod
    def allocate(*args: Any) -> Sequence[Tensor]:
        return _allocate("emd", *args)

    @staticmethod
    def compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
        return _clouds.run("emd", "emd", args[:3], outputs, args[3:])

    @staticmethod
    def gradients(needed: Sequence[bool], grads: Any, kept: Any, *args: Any) -> Grads:
        x, y, lengths, squared, _ = args
        clouds = x, y, lengths, lengths
        return *_matches.gradients(needed, grads[0], kept[0], *clouds, squared, False), None


class _EmdMatch(Operator):
    schema = f"emd_match({_ARGUMENTS}) -> Tensor"
    differentiable = False

    @staticmethod
    def allocate(*args: Any) -> Tensor:
        return _allocate("emd_match", *args)[1]

    @staticmethod
    def compute(match: Tensor, *args: Any) -> Launch | None:
        return _clouds.run("emd_match", "emd", args[:3], (None, match), args[3:])


_emd_op, _match_op = _Emd.call, _EmdMatch.call


def _parse(
    op: str, x: Tensor, y: Tensor, lengths: Lengths, squared: bool, tolerance: float
) -> Sequence[Any]:
    _checks.tensor(op, "x", x)
    _checks.tensor(op, "y", y)
    options = _checks.flag(op, "squared", squared), _checks.number(op, "tolerance", tolerance)
    return x, y, _clouds.parse_lengths(op, "lengths", lengths), *options


def emd(
    x: Tensor, y: Tensor, *, squared: bool = False, tolerance: float = 0.01, lengths: Lengths = None
) -> Tensor:
    """The total distance of a one-to-one matching, at most ``1 + tolerance`` times the least.

    That is proved for each sample by a lower bound, at any scale, up to rounding. It is a total and
    not a mean. Both clouds get gradients, which hold the matching constant and are zero between
    coincident points. There are no second derivatives.

    An empty sample gives 0, and one with a point that is not finite gives NaN. So does one that
    cannot be certified, which takes a tolerance below ``N * 3e-8``, or in float64 ``N * 5e-13``.

    Args:
        x: ``[B, N, D]``, with ``D`` 2 or 3, and ``N`` at most 32,768.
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
    return _emd_op(*_parse("emd", x, y, lengths, squared, tolerance))[0]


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
    return _match_op(*_parse("emd_match", x, y, lengths, squared, tolerance))
