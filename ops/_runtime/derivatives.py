"""Forward mode and higher derivatives, for every op.

All follow from an op's tangent, the derivative of its result in a direction ``u`` of its inputs.
Where the op is linear in an input, that is the op itself with ``u`` in the input's place, and so
runs on the kernels. For the other inputs it comes from the op's plain form.

A backward op returns ``J(x)ᵀ grad``. Its product with ``u`` is that of ``grad`` with the tangent
``J(x) u``, so the tangent and the tangent's gradient are all that its own derivatives need.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import checks, dtypes, plain_form
from .function import Grads, OpFunction, Tensors, fold_into_batch, mark_constant, save, subclass
from .layout import empty_in_layout, is_channels_last
from .native import Launch
from .operator import Op


def _first(outputs: Any) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def _replaced(inputs: Sequence[Any], others: Mapping[int, Any]) -> list[Any]:
    return [others.get(position, value) for position, value in enumerate(inputs)]


def pull_back(
    function: Callable[..., Tensor], inputs: Sequence[Any], positions: Sequence[int]
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, ...]]]:
    """``torch.func.vjp`` for the inputs at some positions."""

    def of_chosen(*chosen: Tensor) -> Tensor:
        return function(*_replaced(inputs, dict(zip(positions, chosen, strict=True))))

    return torch.func.vjp(of_chosen, *(inputs[p] for p in positions))  # type: ignore[return-value]


def plain_tangent(function: Callable[..., Tensor], inputs: Tensors, tangents: Tensors) -> Tensor:
    """The tangent of plain PyTorch code. Forward mode cannot be nested inside itself, so this runs
    reverse mode over the backward pass, which is linear in its incoming gradient."""
    positions = [position for position, given in enumerate(tangents) if given is not None]
    result, backward = pull_back(function, inputs, positions)
    transposed = torch.func.vjp(backward, torch.zeros_like(result))[1]
    return transposed(tuple(tangents[position] for position in positions))[0]


def tangent(op: Op, inputs: Tensors, tangents: Tensors, options: Any) -> Tensor:
    """That of the op's first result. At least one input must have a tangent."""
    linear = op.linear(options)
    terms = [
        _first(dtypes.without_autocast(op, *_replaced(inputs, {position: given}), options))
        for position, given in enumerate(tangents)
        if given is not None and position in linear
    ]
    others = [None if position in linear else given for position, given in enumerate(tangents)]
    if any(given is not None for given in others):

        def plain(*tensors: Tensor) -> Tensor:
            return _first(plain_form.evaluate(op, (*tensors, options)))

        terms.append(plain_tangent(plain, inputs, others))
    return sum(terms[1:], terms[0])


@contextmanager
def forward_mode(ctx: Any) -> Iterator[Sequence[Any]]:
    """For the body of a ``jvp``; it yields the saved tensors without their tangents.

    Torch switches forward mode off there, so that in ``jacfwd(jacfwd(f))`` the outer transform
    would see zeros. Leaving inference mode is the public way to switch it on again.
    """
    recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        yield [None if t is None else unpack_dual(t).primal for t in ctx.saved_tensors]


def empty_gradients(
    op: str, inputs: Sequence[Any], mask: Sequence[bool], in_layout: bool = False
) -> tuple[Tensor, ...]:
    """A backward op's results: contiguous or in the inputs' layouts, and empty if not asked for."""
    checks.output_mask(op, mask, len(inputs))
    return tuple(
        empty_in_layout(t, t.shape, in_layout and is_channels_last(t))
        if wanted
        else inputs[0].new_empty(0)
        for t, wanted in zip(inputs, mask, strict=True)
    )


def only_needed(grads: Tensors, needed: Sequence[bool]) -> Grads:
    """A backward op's results, with None for the empty tensors that it was not asked to fill."""
    return tuple([grad if wanted else None for grad, wanted in zip(grads, needed, strict=True)])


class BackwardOp(Op):
    """The op that gives the gradients of the op ``of``, and takes their mask after its options.

    Its tensors are the incoming gradient, ``saved`` outputs of the forward pass, and that pass's
    inputs. Its results are the gradients of the first of those inputs, one for each entry of the
    mask. In the schema, options that were added after a release follow the mask, with defaults.
    A subclass that overrides ``primal`` and ``tangent`` needs no ``of``.
    """

    def __init__(
        self,
        schema: str,
        options: Callable[..., tuple[Any, ...]],
        allocate: Callable[..., Any],
        compute: Callable[..., Launch | None],
        of: Any = None,
        *,
        saved: int = 0,
        vmap: Callable[..., Any] = fold_into_batch,
    ) -> None:
        self.of, self.leading = of, 1 + saved
        self._mask_at = schema[: schema.index("output_mask")].count(",")
        function = subclass(_BackwardFunction, schema.partition("(")[0], vmap=classmethod(vmap))
        unbatched = {self.leading + p: name for p, name in of.unbatched.items()} if of else None
        super().__init__(
            schema, options, allocate, compute, self._plain, function, unbatched=unbatched
        )

    def gradients(self, *args: Any) -> Grads:
        """The call for a Function's ``backward``. It gives None where the mask asks for nothing,
        and everywhere if the incoming gradient is None."""
        mask = args[-1]
        if args[0] is None or True not in mask:
            return (None,) * len(mask)
        grads = self.__call__(*args)
        return only_needed(grads, mask) if False in mask else grads

    def primal(self, leading: Tensors, inputs: Tensors, options: Any) -> Tensor:
        """The forward pass in plain PyTorch. ``leading`` are the tensors before its inputs."""
        return _first(plain_form.evaluate(self.of, (*inputs, options)))

    def tangent(self, leading: Tensors, inputs: Tensors, tangents: Tensors, options: Any) -> Tensor:
        """That of the forward pass."""
        return tangent(self.of, inputs, tangents, options)

    def second_order(
        self, tensors: Sequence[Any], direction: Tensors, options: Any, needed: Sequence[bool]
    ) -> tuple[Tensor, Grads]:
        """The tangent in a direction of the inputs, and its gradients for the needed inputs."""
        leading, inputs = tensors[: self.leading], tensors[self.leading :]
        return _value_and_gradients(
            lambda *at: self.tangent(leading, at, direction, options), inputs, tensors[0], needed
        )

    def _plain(self, *args: Any) -> Grads:
        *tensors, options, mask = args
        leading, inputs = tensors[: self.leading], tensors[self.leading :]
        return _value_and_gradients(
            lambda *at: self.primal(leading, at, options), inputs, tensors[0], mask
        )[1]

    def _flat(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        *others, mask = super()._flat(args)
        return *others[: self._mask_at], mask, *others[self._mask_at :]

    def _grouped(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        others = flat[: self._mask_at] + flat[self._mask_at + 1 :]
        return *super()._grouped(others), tuple(flat[self._mask_at])


def _value_and_gradients(
    function: Callable[..., Tensor], inputs: Tensors, grad: Tensor, needed: Sequence[bool]
) -> tuple[Tensor, Grads]:
    nothing = [None] * len(needed)
    if not (positions := [position for position, wanted in enumerate(needed) if wanted]):
        return function(*inputs), tuple(nothing)
    value, backward = pull_back(function, inputs, positions)
    return value, tuple(_replaced(nothing, dict(zip(positions, backward(grad), strict=True))))


class _BackwardFunction(OpFunction):
    """Saved outputs get no derivative, as those for the inputs are total derivatives."""

    op: ClassVar[BackwardOp]

    @classmethod
    def forward(cls, *inputs: Any) -> Grads:
        return cls.op.forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Grads) -> None:
        *tensors, ctx.options, ctx.mask = inputs
        mark_constant(ctx, *only_needed(output, [not wanted for wanted in ctx.mask]))
        save(ctx, *tensors)

    @classmethod
    def backward(cls, ctx: Any, *direction: Tensor | None) -> Grads:
        needed, start = ctx.needs_input_grad, cls.op.leading
        grads: list[Tensor | None] = [None] * len(needed)
        inputs, direction = slice(start, start + len(ctx.mask)), only_needed(direction, ctx.mask)
        if any(given is not None for given in direction):
            grads[0], grads[inputs] = cls.op.second_order(
                ctx.saved_tensors, direction, ctx.options, needed[inputs]
            )
        return tuple(grads)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Grads:
        start, options, mask = cls.op.leading, ctx.options, ctx.mask
        direction = tangents[start : start + len(mask)]
        with forward_mode(ctx) as tensors:
            of_grad = cls.op.gradients(tangents[0], *tensors[1:], options, mask)
            if all(given is None for given in direction):
                return of_grad
            of_inputs = cls.op.second_order(tensors, direction, options, mask)[1]
            return tuple(
                b if a is None or b is None else a + b
                for a, b in zip(of_grad, of_inputs, strict=True)
            )
