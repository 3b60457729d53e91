"""The backward pass of the point-cloud operators that match each point with a single other one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _clouds
from .._native import Launch
from .._operator import Grads, Operator, empty_gradients, only_needed


class _MatchGradient(Operator):
    """``index`` is ``[B, N]``, and ``grad`` that of those distances or of their total. With
    ``both`` it is ``[B, N + M]``, and ``grad`` is that of the sum of the two clouds' means."""

    schema = (
        f"match_gradient(Tensor grad, Tensor index, {_clouds.SCHEMA}, bool squared, bool both, "
        "bool[2] output_mask) -> (Tensor, Tensor)"
    )

    @staticmethod
    def allocate(grad: Tensor, index: Tensor, x: Tensor, y: Tensor, *rest: Any) -> Sequence[Tensor]:
        op, (x_lengths, y_lengths, _, both, mask) = "match_gradient", rest
        _clouds.check(op, x, y, x_lengths, y_lengths)
        batch, size = x.shape[:2]
        _checks.wide(
            op, "grad", grad, "x", x, (batch, size) if grad.ndim > 1 and not both else (batch,)
        )
        if index.dtype != torch.int64:
            raise TypeError(f"{op}: index must be torch.int64, got {index.dtype}")
        _checks.beside(op, "index", index, "x", x)
        _checks.shape(op, "index", index, (batch, size + y.shape[1] if both else size))
        return empty_gradients(op, (x, y), mask)

    @staticmethod
    def compute(
        outputs: Sequence[Tensor], grad: Tensor, index: Tensor, *args: Any
    ) -> Launch | None:
        others = grad, index.contiguous(), *only_needed(outputs, args[-1])
        return _clouds.run("match_gradient", "match_gradient", args[:4], others, args[4:6])


def gradients(needed: Sequence[bool], grad: Tensor, index: Tensor, *args: Any) -> Grads:
    """Those of the two clouds. ``args`` are as the op above takes them, from ``x`` to ``both``."""
    return only_needed(_MatchGradient.call(grad, index, *args, needed[:2]), needed[:2])
