"""Registers an operator with torch: schema, kernel, fake, autograd and autocast."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch.autograd import forward_ad

from . import _checks, _dispatch
from ._layout import empty_in_layout, is_channels_last
from ._native import Launch
from ._replay import replaying

Grads: TypeAlias = tuple[Tensor | None, ...]

_LIBRARY = torch.library.Library("matchops", "DEF")


class Operator(torch.autograd.Function):
    """Subclass this to define ``torch.ops.matchops.<name>``, and run it with ``call(*args)``.

    A subclass gives ``schema``, whose tensors come first, and three static methods:

    - ``allocate(*args)`` checks the arguments and returns uninitialised outputs. It is also the
      fake implementation, so it must work on symbolic sizes.
    - ``compute(outputs, *args)`` fills them. If one ``_native.run`` is all that it did to them and
      it read no tensor's values, it returns that launch, which like calls then replay. An output
      that a replay does not write, being an empty stand-in, comes as None.
    - ``gradients(needed, grads, *args)`` returns one gradient or None for each tensor argument. It
      is made of operators, so that it can be differentiated in turn. An entry of ``grads`` is None
      if its output was not used; at least one is not. Without this method, differentiating raises.

    Where those need some of the outputs, ``keep(outputs, *args)`` picks them, and ``gradients``
    gets them as one argument after ``grads``. Only the first output is then differentiable.
    An op that is ``linear`` keeps no tensor, and its ``gradients`` gets their shapes instead.

    Never use ``apply``: traced, it loses gradients. And give ``call`` a name in the module, as
    torch.compile can follow a plain function but no attribute of an autograd.Function.
    """

    schema: ClassVar[str]
    autocast: ClassVar[tuple[int, ...]] = ()  # the positions of the arguments that autocast casts
    differentiable: ClassVar[bool] = True  # if not, its results never require a gradient
    linear: ClassVar[bool] = False
    allocate: ClassVar[Callable[..., Any]]
    compute: ClassVar[Callable[..., Launch | None]]
    gradients: ClassVar[Callable[..., Grads] | None] = None
    keep: ClassVar[Callable[..., Sequence[Tensor | None]] | None] = None
    call: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        name = _LIBRARY.define(cls.schema, tags=[torch.Tag.needs_fixed_stride_order])
        op = getattr(torch.ops.matchops, name).default
        count = sum("Tensor" in str(argument.type) for argument in op._schema.arguments)
        allocate, compute, gradients, casts = cls.allocate, cls.compute, cls.gradients, cls.autocast
        keep, differentiable, linear = cls.keep, cls.differentiable, cls.linear
        # Without the wrapper that serves torch.func, which never comes this way.
        bare_apply = super(torch.autograd.Function, cls).apply  # type: ignore[misc]

        def kernel(*args: Any) -> Any:
            outputs = allocate(*args)
            compute(outputs, *args)
            return outputs

        direct = replaying(allocate, compute, count)

        def below_autograd(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args)

        def forward(ctx: Any, job: tuple[Any, tuple[Any, ...]], *tensors: Tensor | None) -> Any:
            """``job`` is what to run and its arguments, packed as each costs ``apply`` time."""
            run, args = job
            ctx.set_materialize_grads(False)
            ctx.options = args[count:]
            outputs = run(*args)
            if linear:
                ctx.options = *(tensor.shape for tensor in args[:count]), *ctx.options
                return outputs
            if keep:
                ctx.mark_non_differentiable(*[out for out in outputs[1:] if out is not None])
                tensors = *tensors, *keep(outputs, *args)
            ctx.save_for_backward(*tensors)
            return outputs

        def backward(ctx: Any, *grads: Tensor | None) -> Grads:
            needed = ctx.needs_input_grad[1:]
            if all(grad is None for grad in grads):
                return (None,) * (1 + count)
            if gradients is None:
                raise NotImplementedError(
                    f"{name}: this gradient cannot be differentiated again. For second "
                    "derivatives use the operator's twin in matchops.reference"
                )
            saved = () if linear else ctx.saved_tensors
            if keep:
                saved = saved[count:], *saved[:count]
            with torch._C._DisableAutocast():
                return None, *gradients(needed, grads, *saved, *ctx.options)

        def autograd(*args: Any) -> Any:
            if differentiable and _differentiating(args[:count]):
                return cls.apply((below_autograd, args), *args[:count])
            return below_autograd(*args)

        def call(*args: Any) -> Any:
            """The op, without the dispatcher's cost where that would only come straight back."""
            tensors = args[:count]
            if torch.compiler.is_compiling() or not _dispatch.is_plain(tensors):
                return op(*args)
            if casts and torch._C._is_any_autocast_enabled():
                device = "cuda" if args[0].is_cuda else "cpu"
                if torch.is_autocast_enabled(device):
                    args = _cast(args, casts, device)
                    tensors = args[:count]
            if differentiable and _differentiating(tensors):
                return bare_apply((direct, args), *tensors)
            return direct(*args)

        def autocast(device: str, *args: Any) -> Any:
            args = _cast(args, casts, device)
            with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_dispatch.AUTOCAST_KEYS[device])):
                return op(*args)

        cls.forward = staticmethod(forward)  # type: ignore[method-assign]
        cls.backward = staticmethod(backward)  # type: ignore[method-assign]
        cls.call = staticmethod(call)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, autograd, "Autograd")
        torch.library.register_fake(op, allocate, lib=_LIBRARY)
        if casts:
            for device, key in _dispatch.AUTOCAST_KEYS.items():
                _LIBRARY.impl(name, partial(autocast, device), key.name)


def empty_gradients(
    op: str, inputs: Sequence[Any], mask: Sequence[bool], in_layout: bool = False
) -> tuple[Tensor, ...]:
    """A backward op's results: contiguous or in the inputs' layouts, and empty if not asked for."""
    _checks.output_mask(op, mask, len(inputs))
    return tuple(
        empty_in_layout(t, t.shape, in_layout and is_channels_last(t))
        if wanted
        else inputs[0].new_empty(0)
        for t, wanted in zip(inputs, mask, strict=True)
    )


def other_outputs(outputs: Sequence[Tensor], *args: Any) -> Sequence[Tensor]:
    """A ``keep`` for all but the first."""
    return outputs[1:]


def only_needed(grads: Sequence[Tensor], needed: Sequence[bool]) -> Grads:
    """A backward op's results, with None for the empty tensors that it was not asked to fill."""
    return tuple(grad if wanted else None for grad, wanted in zip(grads, needed, strict=True))


def zero(*outputs: Tensor) -> Launch | None:
    """What ``compute`` does where there is nothing to sum."""
    for output in outputs:
        output.zero_()
    return None


def autocast_features(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as an op would receive them."""
    device = tensors[0].device.type
    if device in _dispatch.AUTOCAST_KEYS and torch.is_autocast_enabled(device):
        return _cast(tensors, tuple(range(len(tensors))), device)
    return tensors


def _differentiating(tensors: Sequence[Tensor | None]) -> bool:
    """Forward mode counts too, so that ``apply`` refuses a tangent instead of its being dropped."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return not torch.is_inference_mode_enabled()
    return forward_ad._current_level >= 0


def _cast(args: tuple[Any, ...], positions: tuple[int, ...], device: str) -> tuple[Any, ...]:
    """The arguments with some in autocast's dtype. As in torch, float64 stays."""
    cast, dtype = list(args), torch.get_autocast_dtype(device)
    for position in positions:
        value = cast[position]
        if value.dtype not in (dtype, torch.float64) and value.is_floating_point():
            cast[position] = value.to(dtype)
    return tuple(cast)
