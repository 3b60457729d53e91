"""Lets the many users of one tensor add their gradients into one buffer.

Autograd would take a new tensor from each and add it, which costs memory and three passes over it.
A tensor made by ``collecting`` instead has a total for each backward pass. Its users' kernels add
to that and tell autograd of no gradient; once all have run, the total goes on as the gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _native


@dataclass
class Total:
    sum: Tensor | None = None  # until its first user puts a gradient here


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.matchops_totals, ctx.stream = {}, _native.stream(tensor.get_device())
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        """``grad`` is from the users that went the usual way."""
        if not ctx.matchops_totals:
            return grad
        total = ctx.matchops_totals.pop(torch._C._current_graph_task_id(), Total()).sum
        if total is None or grad is None:
            return grad if total is None else total
        return total + grad


def collecting(tensor: Tensor) -> Tensor:
    """The same values. Nothing else may hold ``tensor``, as a change to it would go unnoticed."""
    if not tensor.requires_grad or torch.compiler.is_compiling():
        return tensor
    return _Collect.apply(tensor) if _dispatch.is_plain((tensor,)) else tensor


def total_of(tensor: Tensor) -> Total | None:
    """In a plain backward pass, where to add the tensor's gradient, or None to return it."""
    node: Any = tensor.grad_fn
    totals = getattr(node, "matchops_totals", None)
    # Autograd orders two streams only for the gradients that it is given.
    if totals is None or node.stream != _native.stream(tensor.get_device()):
        return None
    task = torch._C._current_graph_task_id()
    if task not in totals:
        if task < 0 or not torch._C._will_engine_execute_node(node):
            return None
        totals[task] = Total()
    return totals[task]
