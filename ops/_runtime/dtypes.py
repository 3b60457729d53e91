"""Promotion of floating-point dtypes, and autocast."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")

_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"


def promoted(one: torch.dtype, other: torch.dtype = torch.float32) -> torch.dtype:
    """The least dtype that holds both.

    Not by ``torch.promote_types``: torch 2.6 exports that call, and then cannot load the program.
    """
    if one == other:
        return one
    return torch.float64 if torch.float64 in (one, other) else torch.float32


def is_half(tensor: Any) -> bool:
    """Anything but a tensor is left to the operator's checks, here and in the functions below."""
    return isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def widened(tensor: Any) -> Any:
    """In float32 if it has a half type."""
    return tensor.float() if is_half(tensor) else tensor


def _autocast_device(tensor: Any) -> str | None:
    if not isinstance(tensor, Tensor):
        return None
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return device if device in _AUTOCAST_DEVICES and torch.is_autocast_enabled(device) else None


def under_autocast(tensor: Any) -> bool:
    """Whether autocast is on for the tensor's device."""
    return _autocast_device(tensor) is not None


def without_autocast(function: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
    """Call it with autocast off for the device of its first argument."""
    if (device := _autocast_device(args[0])) is None:
        return function(*args, **options)
    with torch.autocast(device, enabled=False):
        return function(*args, **options)


def autocast(args: tuple[Any, ...], positions: Sequence[int]) -> tuple[Any, ...]:
    """The arguments, with some in autocast's dtype if that is on. As in torch, float64 stays."""
    if (device := _autocast_device(args[0])) is None:
        return args
    cast, dtype = list(args), torch.get_autocast_dtype(device)
    for position in positions:
        value = cast[position]
        if (
            value is not None
            and value.dtype not in (dtype, torch.float64)
            and value.is_floating_point()
        ):
            cast[position] = value.to(dtype)
    return tuple(cast)
