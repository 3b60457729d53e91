"""Lets the many lookups in a pyramid share one backward pass for its maps.

Autograd would take a new gradient from each lookup and add it, which costs memory and three passes
over it. A map made by ``accumulating`` instead has a backlog for each backward pass. Its lookups
leave their positions and their results' gradients there, and tell autograd of no gradient. Once all
have done so, one kernel sums them, and the sum goes on as the gradient.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import native, private

_MOST_WAITING = 24  # as in kernels/matching/shared/lookups.h

# Takes the maps, their sums (None where not wanted), each lookup's position and gradient one after
# another, the options, and whether the sums hold something to add to.
AddUp: TypeAlias = Callable[[list[Tensor], list[Tensor | None], list[Tensor], Any, bool], None]


class _Backlog:
    def __init__(
        self, add_up: AddUp, maps: Sequence[Tensor], wanted: Sequence[bool], options: Hashable
    ) -> None:
        self._add_up, self._wanted, self._options = add_up, wanted, options
        self._maps = [tensor.detach() for tensor in maps]  # their nodes hold this object
        self._sums: list[Tensor | None] = []
        self._waiting: list[Tensor] = []

    def put(self, position: Tensor, grad: Tensor) -> None:
        self._waiting += position.detach(), grad
        # The CPU's kernels gain nothing by waiting.
        if grad.is_cpu or len(self._waiting) == 2 * _MOST_WAITING:
            self._run()

    def take(self, index: int) -> Tensor | None:
        self._run()
        total, self._sums[index] = self._sums[index], None
        return total

    def _run(self) -> None:
        if not self._waiting:
            return
        add = bool(self._sums)
        if not add:
            pairs = zip(self._maps, self._wanted, strict=True)
            self._sums = [torch.empty_like(tensor) if wanted else None for tensor, wanted in pairs]
        self._add_up(self._maps, self._sums, self._waiting, self._options, add)
        self._waiting = []


# A map's backlogs in one pass, each with the map's index in it. Only like lookups share one.
_Backlogs: TypeAlias = dict[Hashable, tuple[_Backlog, int]]


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.matchops_backlogs, ctx.stream = {}, native.stream(tensor.get_device())
        return copy(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        """``grad`` is from the lookups that went the usual way."""
        if ctx.matchops_backlogs:
            for backlog, index in ctx.matchops_backlogs.pop(private.backward_pass(), {}).values():
                total = backlog.take(index)
                grad = total if grad is None else grad + total
        return grad, None


_accumulate = private.bare_apply(_Accumulate)


def accumulating(tensor: Tensor, copy: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
    """The same values as a plain tensor's. ``copy`` runs outside autograd. Its result must be
    dense, and nothing else may hold it, as a change to it would go unnoticed."""
    return _accumulate(tensor, copy) if tensor.requires_grad else copy(tensor)


def _backlogs_of(tensor: Tensor) -> _Backlogs | None:
    """Those of the running pass, or None if the tensor's gradient has to be returned."""
    node: Any = tensor.grad_fn
    passes = getattr(node, "matchops_backlogs", None)
    # Autograd orders two streams only for the gradients that it is given.
    if (
        passes is None
        or not private.backward_pass
        or node.stream != native.stream(tensor.get_device())
    ):
        return None
    task = private.backward_pass()
    if task not in passes:
        if task < 0 or not private.will_execute(node):
            return None
        passes[task] = {}
    return passes[task]


def defer(
    add_up: AddUp,
    grad: Tensor | None,
    inputs: Sequence[Tensor],
    options: Hashable,
    needed: Sequence[bool],
) -> Sequence[bool]:
    """Take over the maps' gradients of one lookup, as far as possible, and return which gradients
    are still needed. The inputs are the maps, and then the position."""
    *maps, position = inputs
    if grad is None or torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
        return needed
    if not (private.is_plain((grad, *inputs)) and all(map(Tensor.numel, inputs))):
        return needed
    each = [_backlogs_of(tensor) for tensor in maps]
    taken = tuple(backlogs is not None for backlogs in each)
    key, backlog = (options, taken, position.dtype), None
    for index, backlogs in enumerate(each):
        if backlogs is not None:
            if key not in backlogs:
                backlogs[key] = backlog or _Backlog(add_up, maps, taken, options), index
            backlog = backlogs[key][0]
    if backlog:
        backlog.put(position, grad)
    return tuple(need and not done for need, done in zip(needed, (*taken, False), strict=True))
