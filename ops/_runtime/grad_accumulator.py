"""Lets the many users of one tensor add their gradients into one buffer.

Autograd would take a new tensor from each and add it, which costs memory and three passes over it.
A tensor made by ``accumulating`` instead has an accumulator for each backward pass. Its users'
kernels add to that and tell autograd of no gradient; once all have run, the sum goes on as the
gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import native, private


@dataclass
class Accumulator:
    sum: Tensor | None = None  # until its first user puts a gradient here


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.matchops_accumulators, ctx.stream = {}, native.stream(tensor.get_device())
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        """``grad`` is from the users that went the usual way."""
        if not ctx.matchops_accumulators:
            return grad
        total = ctx.matchops_accumulators.pop(private.backward_pass(), Accumulator()).sum
        if total is None or grad is None:
            return grad if total is None else total
        return total + grad


_accumulate = private.bare_apply(_Accumulate)


def accumulating(tensor: Tensor) -> Tensor:
    """The same values. The tensor must be a plain one that nothing else holds, as a change to it
    would go unnoticed."""
    return _accumulate(tensor) if tensor.requires_grad and private.backward_pass else tensor


def is_plain_backward(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a ``backward`` may use accumulators. Its incoming gradient comes first."""
    if tensors[0] is None or torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
        return False
    return private.is_plain(tensors)


def accumulator_of(tensor: Tensor) -> Accumulator | None:
    """In a plain backward pass, where to add the tensor's gradient, or None to return it."""
    node: Any = tensor.grad_fn
    accumulators = getattr(node, "matchops_accumulators", None)
    # Autograd orders two streams only for the gradients that it is given.
    if accumulators is None or node.stream != native.stream(tensor.get_device()):
        return None
    task = private.backward_pass()
    if task not in accumulators:
        if task < 0 or not private.will_execute(node):
            return None
        accumulators[task] = Accumulator()
    return accumulators[task]
