"""The base of the operators' ``autograd.Function`` classes."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from . import dtypes, private

if TYPE_CHECKING:
    from .operator import Op

Tensors: TypeAlias = Sequence[Tensor | None]
Grads: TypeAlias = tuple[Tensor | None, ...]


class OwnApply(FunctionMeta):
    """The metaclass of a Function that overrides ``apply``. Given torch's own metaclass,
    torch.compile would skip the override and trace ``forward`` and ``backward``."""


class OpFunction(torch.autograd.Function, metaclass=OwnApply):
    """A Function whose ``forward`` takes an op's tensors, and then its options in a NamedTuple.

    ``apply`` takes the public function's arguments instead. It parses them for ``run``, which calls
    the op: tracers must see that, as a traced Function loses its gradients under export. The op
    comes back to this class for its derivatives. In a user's subclass ``run`` is torch's ``apply``,
    so that overridden methods take effect.
    """

    op: ClassVar["Op"]
    run: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if "run" not in vars(cls):
            cls.run = classmethod(apply_as_torch_does)  # type: ignore[assignment]


def subclass(function: type[OpFunction], name: str, **members: Any) -> type[OpFunction]:
    return cast(type[OpFunction], OwnApply(name, (function,), members))


@cache
def _with_torchs_apply(function: type[OpFunction]) -> Any:
    """A subclass for ``torch.func``, which calls ``apply`` with the arguments of ``forward``."""
    apply = vars(torch.autograd.Function)["apply"]
    return subclass(function, function.__name__, apply=apply, run=staticmethod(function.run))


def apply_as_torch_does(function: type[OpFunction], *inputs: Any) -> Any:
    return _with_torchs_apply(function).apply(*dtypes.autocast(inputs, function.op.autocast))


def recorder(function: type[OpFunction], run: Callable[..., Any]) -> Callable[..., Any]:
    """An ``apply`` that records ``run`` in the autograd graph, with the Function's derivatives.

    It calls ``setup_context`` itself, as torch takes 10 µs longer for a Function that has one.
    """
    setup_context = function.setup_context

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        setup_context(ctx, inputs, output)
        return output

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return private.bare_apply(type(function.__name__, (torch.autograd.Function,), members))


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Save tensors for ``backward`` and ``jvp``, which then get None in place of zeros."""
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    if not private.forward_mode_is_off():
        ctx.save_for_forward(*tensors)


def mark_constant(ctx: Any, *outputs: Tensor | None) -> None:
    ctx.mark_non_differentiable(*[output for output in outputs if output is not None])


def fold_into_batch(
    function: type[OpFunction], info: Any, in_dims: Sequence[Any], *inputs: Any
) -> tuple[Any, Any]:
    """The usual rule for ``vmap``: one call, on a batch that is that many times as large."""
    op, copies, folded = function.op, info.batch_size, list(inputs)
    for position, (tensor, dim) in enumerate(zip(inputs[: op.count], in_dims, strict=False)):
        if position in op.unbatched:
            if dim is not None:
                raise ValueError(f"{op.name}: {op.unbatched[position]} must not vary under vmap")
        elif tensor is not None:
            stacked = (
                tensor.expand(copies, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            )
            batch, folded[position] = stacked.shape[1], stacked.flatten(0, 1)

    def unfold(output: Tensor | None) -> tuple[Tensor | None, int | None]:
        if output is None or output.shape[0] != copies * batch:  # one that was not asked for
            return output, None
        return output.unflatten(0, (copies, batch)), 0

    outputs = function.run(*folded)
    if isinstance(outputs, Tensor):
        return unfold(outputs)
    unfolded, out_dims = zip(*map(unfold, outputs), strict=True)
    return unfolded, out_dims


class ConstantFunction(OpFunction):
    """The Function of an op whose one result has no derivative."""

    @classmethod
    def forward(cls, *inputs: Any) -> Tensor:
        return cls.op.forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        return None

    vmap = classmethod(fold_into_batch)
