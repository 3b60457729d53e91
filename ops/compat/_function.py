"""The base of the drop-ins' ``autograd.Function`` classes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor


class DropInFunction(torch.autograd.Function):
    """A Function that is made of matchops' operators, which ``compute`` calls.

    ``apply`` is just ``compute``, and so has every derivative and export that they have. A user's
    subclass that overrides ``forward`` or ``backward`` runs as any Function does, and may call
    those of this class as it would the original's.
    """

    compute: ClassVar[Callable[..., Any]]

    @classmethod
    def apply(cls, *args: Any, **named: Any) -> Any:
        inherited = all(
            getattr(getattr(cls, name), "__func__", None) is vars(DropInFunction)[name].__func__
            for name in ("forward", "backward")
        )
        return cls.compute(*args, **named) if inherited else super().apply(*args, **named)

    @classmethod
    def forward(cls, ctx: Any, *args: Any) -> Any:
        ctx.arguments = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        return cls.compute(*args)

    @classmethod
    def backward(cls, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Runs ``compute`` again, as a Function's forward pass records no graph."""
        args = [
            a if t is None else t for a, t in zip(ctx.arguments, ctx.saved_tensors, strict=True)
        ]
        places = [place for place, needed in enumerate(ctx.needs_input_grad) if needed]

        def floating_results(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(places, tensors, strict=True))
            result = cls.compute(*(given.get(place, arg) for place, arg in enumerate(args)))
            return (
                [result]
                if isinstance(result, Tensor)
                else list(filter(torch.is_floating_point, result))
            )

        _, pull_back, *_ = torch.func.vjp(floating_results, *(args[place] for place in places))
        found = dict(
            zip(places, pull_back(list(filter(torch.is_floating_point, grads))), strict=True)
        )
        return tuple(found.get(place) for place in range(len(args)))
