"""Registers an operator with torch: schema, kernel, fake, autograd and autocast."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch.autograd import forward_ad

from . import _dispatch

_LIBRARY = torch.library.Library("matchops", "DEF")


class Operator(torch.autograd.Function):
    """Subclass this to define ``torch.ops.matchops.<name>``, and run it with ``call(*args)``.

    A subclass gives ``schema``, whose tensors come first, and three static methods:

    - ``allocate(*args)`` checks the arguments and returns uninitialised outputs. It is also the
      fake implementation, so it must work on symbolic sizes.
    - ``compute(outputs, *args)`` fills them.
    - ``gradients(needed, grads, *args)`` returns one gradient or None for each tensor argument. It
      is made of operators, so that it can be differentiated in turn. An entry of ``grads`` is None
      if its output was not used; at least one is not.

    Never use ``apply``: traced, it loses gradients.
    """

    schema: ClassVar[str]
    autocast: ClassVar[tuple[int, ...]] = ()  # the positions of the arguments that autocast casts
    allocate: ClassVar[Callable[..., Any]]
    compute: ClassVar[Callable[..., None]]
    gradients: ClassVar[Callable[..., tuple[Tensor | None, ...]]]
    call: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        name = _LIBRARY.define(cls.schema, tags=[torch.Tag.needs_fixed_stride_order])
        op = getattr(torch.ops.matchops, name).default
        count = sum("Tensor" in str(argument.type) for argument in op._schema.arguments)
        allocate, compute, gradients = cls.allocate, cls.compute, cls.gradients
        # Without the wrapper that serves torch.func, which never comes this way.
        bare_apply = super(torch.autograd.Function, cls).apply  # type: ignore[misc]

        def kernel(*args: Any) -> Any:
            outputs = allocate(*args)
            compute(outputs, *args)
            return outputs

        def below_autograd(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args)

        def forward(ctx: Any, *args: Any) -> Any:
            """Takes the op's arguments and then what runs it."""
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*args[:count])
            ctx.options = args[count:-1]
            return args[-1](*args[:-1])

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            needed, found = ctx.needs_input_grad, ()
            if any(grad is not None for grad in grads):
                with torch._C._DisableAutocast():
                    found = gradients(needed[:count], grads, *ctx.saved_tensors, *ctx.options)
            return found + (None,) * (len(needed) - len(found))

        def autograd(*args: Any) -> Any:
            if _differentiating(args[:count]):
                return cls.apply(*args, below_autograd)
            return below_autograd(*args)

        def call(*args: Any) -> Any:
            """The op, without the dispatcher's cost where that would only come straight back."""
            if torch.compiler.is_compiling():
                return op(*args)
            tensors = args[:count]
            layers = _dispatch.active_layers(tensors)
            if layers & _dispatch.OTHERS or (layers & _dispatch.AUTOCAST and cls.autocast):
                return op(*args)
            if layers & _dispatch.AUTOGRAD and _differentiating(tensors):
                return bare_apply(*args, kernel)
            return kernel(*args)

        cls.forward = staticmethod(forward)  # type: ignore[method-assign]
        cls.backward = staticmethod(backward)  # type: ignore[method-assign]
        cls.call = staticmethod(call)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, autograd, "Autograd")
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        if cls.autocast:
            for device, key in _dispatch.AUTOCAST_KEYS.items():
                _LIBRARY.impl(name, partial(_autocast, cls, device), key.name)


def _differentiating(tensors: tuple[Tensor | None, ...]) -> bool:
    """Forward mode counts too, so that ``apply`` refuses a tangent instead of its being dropped."""
    recording = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
    return recording or forward_ad._current_level >= 0


def _autocast(operator: type[Operator], device: str, *args: Any) -> Any:
    """Call an operator with its features in autocast's dtype. As in torch, float64 stays."""
    cast, dtype = list(args), torch.get_autocast_dtype(device)
    for position in operator.autocast:
        value = cast[position]
        if value.dtype not in (dtype, torch.float64) and value.is_floating_point():
            cast[position] = value.to(dtype)
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_dispatch.AUTOCAST_KEYS[device])):
        return operator.call(*cast)
