"""The approximate Earth Mover's Distance, and its plan."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _clouds
from .._clouds import Lengths
from .._native import Launch
from .._operator import Grads, Operator, only_needed, other_outputs
from ._cloud_gradient import CloudGradient


class _ApproxEmd(Operator):
    """The costs, and their gradients for the clouds in ``output_mask``.

    The sweeps have what the gradients need at hand, so forward computes them and backward only
    scales them.
    """

    schema = (
        f"approx_emd({_clouds.SCHEMA}, bool squared, bool[2] output_mask, "
        "bool classic=False) -> (Tensor, Tensor, Tensor)"
    )
    keep = staticmethod(other_outputs)

    @staticmethod
    def allocate(x: Tensor, y: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
        x_lengths, y_lengths, _, mask = rest[:4]
        dtype = _clouds.check("approx_emd", x, y, x_lengths, y_lengths)
        _checks.output_mask("approx_emd", mask, 2)
        return (
            x.new_empty(x.shape[0], dtype=dtype),
            x.new_empty(x.shape if mask[0] else 0, dtype=dtype),
            y.new_empty(y.shape if mask[1] else 0, dtype=dtype),
        )

    @staticmethod
    def compute(outputs: Sequence[Tensor], *args: Any) -> Launch | None:
        results = *only_needed(outputs, (True, *args[5])), None
        return _clouds.run("approx_emd", "approx_emd", args[:4], results, (args[4], any(args[6:])))

    @staticmethod
    def gradients(
        needed: Sequence[bool], grads: Sequence[Tensor], slopes: Sequence[Tensor], *args: Any
    ) -> Grads:
        # An exported program keeps the mask of the inputs that it was traced with.
        if any(wanted and not known for wanted, known in zip(needed, args[5], strict=False)):
            with torch.no_grad():
                slopes = _ApproxEmd.call(*args[:5], needed[:2], *args[6:])[1:]
        grad_x, grad_y = (
            CloudGradient.call(grads[0], args[i], slopes[i]) if needed[i] else None for i in (0, 1)
        )
        return grad_x, grad_y, None, None


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.inf


class _ApproxMatch(Operator):
    schema = f"approx_match({_clouds.SCHEMA}) -> Tensor"
    differentiable = False

    @staticmethod
    def allocate(x: Tensor, y: Tensor, *lengths: Tensor | None) -> Tensor:
        dtype = _clouds.check("approx_match", x, y, *lengths)
        shape = x.shape[0], x.shape[1], y.shape[1]
        size = shape[0] * shape[1] * shape[2] * dtype.itemsize
        if type(size) is int and size > (room := _memory_of(x.device)):
            raise ValueError(
                f"approx_match: the plan must fit the {room / 2**30:.1f} GiB of {x.device}, got "
                f"{shape}, which is {size / 2**30:.1f} GiB. approx_emd needs no plan"
            )
        return x.new_empty(shape, dtype=dtype)

    @staticmethod
    def compute(plan: Tensor, *args: Any) -> Launch | None:
        return _clouds.run(
            "approx_match", "approx_emd", args, (None, None, None, plan), (True, False)
        )


_emd_op, _match_op = _ApproxEmd.call, _ApproxMatch.call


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
    return _distance(x, y, x_lengths, y_lengths, squared, classic=False)


def classic_emd(x: Tensor, y: Tensor, squared: bool) -> Tensor:
    """:func:`approx_emd` as in Fan's code: with whole-number masses, and never scaled."""
    return _distance(x, y, None, None, squared, classic=True)


def _distance(
    x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths, squared: bool, classic: bool
) -> Tensor:
    clouds = _clouds.parse("approx_emd", x, y, x_lengths, y_lengths)
    recording = torch.is_grad_enabled()
    mask = recording and x.requires_grad, recording and y.requires_grad
    return _emd_op(*clouds, _checks.flag("approx_emd", "squared", squared), mask, classic)[0]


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
    return _match_op(*_clouds.parse("approx_match", x, y, x_lengths, y_lengths))
