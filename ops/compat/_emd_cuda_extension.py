"""The compiled module ``emd_cuda`` of PyTorchEMD, whose functions hand each other the whole plan.

Reading that plan is most of their time, so ``compat.emd``, which stores none, is faster.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..functions._approx_emd import classic_match

__all__ = ["approxmatch_forward", "matchcost_backward", "matchcost_forward"]

_PAIRS_AT_ONCE = 2**26


def approxmatch_forward(xyz1: Tensor, xyz2: Tensor) -> Tensor:
    """The plan, as ``[B, M, N]``."""
    return classic_match(xyz1, xyz2).mT.contiguous()


def _moves(xyz1: Tensor, xyz2: Tensor, match: Tensor) -> Iterator[tuple[slice, int, Tensor]]:
    """For a few samples and one axis at a time, ``xyz1 - xyz2`` of all pairs. Matrix products would
    need no such table, but lose small distances to rounding."""
    expected = xyz1.shape[0], xyz2.shape[1], xyz1.shape[1]
    if match.shape != expected:
        raise ValueError(f"emd_cuda: match must have shape {expected}, got {tuple(match.shape)}")
    step = max(1, _PAIRS_AT_ONCE // max(1, expected[1] * expected[2]))
    for some in (slice(first, first + step) for first in range(0, len(match), step)):
        for axis in range(xyz1.shape[2]):
            yield some, axis, xyz1[some, None, :, axis].to(match) - xyz2[some, :, None, axis]


@torch.no_grad()
def matchcost_forward(xyz1: Tensor, xyz2: Tensor, match: Tensor) -> Tensor:
    """The total of squared distances under that plan, ``[B]``."""
    cost = match.new_zeros(len(match))
    for some, _, apart in _moves(xyz1, xyz2, match):
        cost[some] += apart.square_().mul_(match[some]).sum((1, 2))
    return cost


@torch.no_grad()
def matchcost_backward(
    grad_cost: Tensor, xyz1: Tensor, xyz2: Tensor, match: Tensor
) -> list[Tensor]:
    """The gradients of both clouds."""
    first, second = match.new_empty(xyz1.shape), match.new_empty(xyz2.shape)
    for some, axis, apart in _moves(xyz1, xyz2, match):
        pulls = apart.mul_(match[some])
        first[some, :, axis], second[some, :, axis] = pulls.sum(1), -pulls.sum(2)
    factor = 2 * grad_cost[:, None, None]
    return [(factor * first).to(xyz1.dtype), (factor * second).to(xyz2.dtype)]
