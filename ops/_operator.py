"""Registers an operator with torch: schema, kernel, fake, autograd and autocast."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("matchops", "DEF")
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


class Operator(torch.autograd.Function):
    """Subclass this to define ``torch.ops.matchops.<name>``, which is then its ``op``.

    A subclass gives ``schema``, whose tensors come first, and three static methods:

    - ``allocate(*args)`` checks the arguments and returns uninitialised outputs. It is also the
      fake implementation, so it must work on symbolic sizes.
    - ``compute(outputs, *args)`` fills them.
    - ``gradients(needed, grads, *args)`` returns one gradient or None for each tensor argument. It
      is made of ops, so that it can be differentiated in turn. A gradient in ``grads`` is None if
      its output was not used; at least one is not.

    Always call ``op``, never ``apply``: a traced ``apply`` loses gradients under export.
    """

    schema: ClassVar[str]
    autocast: ClassVar[tuple[int, ...]] = ()  # the positions of the arguments that autocast casts
    allocate: ClassVar[Callable[..., Any]]
    compute: ClassVar[Callable[..., None]]
    gradients: ClassVar[Callable[..., tuple[Tensor | None, ...]]]
    op: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        name = _LIBRARY.define(cls.schema, tags=[torch.Tag.needs_fixed_stride_order])
        cls.op = op = getattr(torch.ops.matchops, name).default
        tensors = sum("Tensor" in str(argument.type) for argument in op._schema.arguments)
        allocate, compute, gradients = cls.allocate, cls.compute, cls.gradients

        def kernel(*args: Any) -> Any:
            outputs = allocate(*args)
            compute(outputs, *args)
            return outputs

        def below_autograd(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args)

        def forward(ctx: Any, *args: Any) -> Any:
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*args[:tensors])
            ctx.options = args[tensors:]
            return below_autograd(*args)

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if all(grad is None for grad in grads):
                return (None,) * len(ctx.needs_input_grad)
            needed = list(ctx.needs_input_grad[:tensors])
            with torch._C._DisableAutocast():
                found = gradients(needed, grads, *ctx.saved_tensors, *ctx.options)
            return (*found, *[None] * len(ctx.options))

        def autograd(*args: Any) -> Any:
            recording = torch.is_grad_enabled() and torch._C._any_requires_grad(*args[:tensors])
            # Forward-mode tangents go to `apply` too, which refuses them instead of dropping them.
            if recording or forward_ad._current_level >= 0:
                return cls.apply(*args)
            return below_autograd(*args)

        cls.forward = staticmethod(forward)  # type: ignore[method-assign]
        cls.backward = staticmethod(backward)  # type: ignore[method-assign]
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, autograd, "Autograd")
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        if cls.autocast:
            for device, key in _AUTOCAST_KEYS.items():
                _LIBRARY.impl(name, partial(_autocast, op, cls.autocast, device), key.name)


def _autocast(op: Any, positions: tuple[int, ...], device: str, *args: Any) -> Any:
    """Call ``op`` with some arguments in autocast's dtype. As in torch, float64 stays."""
    cast = list(args)
    for position in positions:
        value = cast[position]
        if value.is_floating_point() and value.dtype != torch.float64:
            cast[position] = value.to(torch.get_autocast_dtype(device))
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_AUTOCAST_KEYS[device])):
        return op(*cast)
