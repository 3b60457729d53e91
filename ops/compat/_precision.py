"""The dtypes of the drop-ins.

Most originals are compiled code that autocast does not see, and their users rely on that when they
call ``.float()`` first. So a drop-in runs its operator with autocast switched off.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


def under_autocast(tensor: Any) -> bool:
    """Whether autocast is on for the tensor's device. Anything else is left to the operator's
    checks, as in the functions below."""
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def without_autocast(function: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
    """Call it with autocast off for the device of its first argument."""
    if not under_autocast(args[0]):
        return function(*args, **options)
    with torch.autocast(args[0].device.type, enabled=False):
        return function(*args, **options)


def is_half(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def widened(tensor: Any) -> Any:
    """In float32 if it has a half type."""
    return tensor.float() if is_half(tensor) else tensor


def alike(first: Any, second: Any) -> tuple[Any, Any]:
    """Two feature maps, in float32 where autocast has given them different dtypes."""
    if not (under_autocast(first) and isinstance(second, Tensor)) or first.dtype == second.dtype:
        return first, second
    return widened(first), widened(second)


def beside(features: Any, positions: Any) -> Any:
    """Positions or weights in a dtype that the operators take beside those features."""
    same = getattr(features, "dtype", None) == getattr(positions, "dtype", None)
    return positions if same else widened(positions)
