"""The base of the drop-ins' ``autograd.Function`` classes."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime.derivatives import pull_back
from .._runtime.function import OwnApply


class DropInFunction(torch.autograd.Function, metaclass=OwnApply):
    """A Function that is made of matchops' operators, which ``compute`` calls.

    ``apply`` is just ``compute``, and so has every derivative and export that they have. A user's
    subclass that overrides ``forward`` or ``backward`` runs as any Function does, and may call
    those of this class as it would the original's.
    """

    compute: ClassVar[Callable[..., Any]]
    _overridden: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls._overridden = cls._overridden or "forward" in vars(cls) or "backward" in vars(cls)

    @classmethod
    def apply(cls, *args: Any, **named: Any) -> Any:
        return super().apply(*args, **named) if cls._overridden else cls.compute(*args, **named)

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

        def floating_results(*at: Any) -> Any:
            result = cls.compute(*at)
            return _floating([result] if isinstance(result, Tensor) else result)

        backward: Any = pull_back(floating_results, args, places)[1]
        found = dict(zip(places, backward(_floating(grads)), strict=True))
        return tuple(found.get(place) for place in range(len(args)))


def _floating(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point()]
