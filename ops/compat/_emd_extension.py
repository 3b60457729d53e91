"""Two modules are called ``emd``, and this has the names of both: PyTorchEMD's Python module, and
MSN's compiled one, which writes into its arguments."""

from typing import Any

import torch
from torch import Tensor

from ..functions._matches import MATCH_GRADIENT, MatchOptions
from .emd import EarthMoverDistanceFunction, earth_mover_distance, emdFunction

__all__ = ["EarthMoverDistanceFunction", "backward", "earth_mover_distance", "forward"]

_SUCCESS = 1


@torch.no_grad()
def forward(xyz1: Tensor, xyz2: Tensor, dist: Tensor, assignment: Tensor, *rest: Any) -> int:
    """``rest`` is the original's scratch memory, and then ``eps`` and ``iters``."""
    squares, match = emdFunction.compute(xyz1, xyz2, *rest[-2:])
    dist.copy_(squares)
    assignment.copy_(match)
    return _SUCCESS


@torch.no_grad()
def backward(xyz1: Tensor, xyz2: Tensor, gradxyz: Tensor, graddist: Tensor, idx: Tensor) -> int:
    """Adds the gradient of ``xyz1`` to ``gradxyz``."""
    rest = None, None, MatchOptions(squared=True), (True, False)
    gradxyz += MATCH_GRADIENT(graddist, idx.long(), xyz1, xyz2, *rest)[0]
    return _SUCCESS
