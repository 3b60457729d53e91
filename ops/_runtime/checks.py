"""Argument checks. Every error names the operator, the argument, what it must be and what it is."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from .dtypes import promoted
from .native import DTYPES
from .tracing import is_traced_number

Size2: TypeAlias = int | Sequence[int]
Lengths: TypeAlias = Tensor | Sequence[int] | None
LevelShapes: TypeAlias = Tensor | Sequence[Sequence[int]]

MAX_SIZE = 2**30  # of a size argument, so that the product of two fits the kernels' integers
_TENSORS = Tensor, torch.fx.Proxy
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def tensor(op: str, name: str, value: Any) -> None:
    if not isinstance(value, _TENSORS):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")


def number(op: str, name: str, value: Any) -> float:
    """A real number. A tensor is refused, as it would get no gradient."""
    # Not isinstance(value, float): np.float64 passes that, and the ops' checks of values would
    # then take it for a symbol.
    if type(value) is float or isinstance(value, torch.SymFloat):
        return value  # type: ignore[return-value]
    if isinstance(value, torch.SymInt):
        return cast(float, torch.sym_float(value))
    if isinstance(value, numbers.Real):
        return float(value)
    if is_traced_number(value):
        return cast(float, value)
    raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")


def flag(op: str, name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    raise TypeError(f"{op}: {name} must be True or False, got {value!r}")


def choice(op: str, name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ValueError(f"{op}: {name} must be {listed} or {choices[-1]!r}, got {value!r}")


def is_integer(value: Any) -> bool:
    if is_traced_number(value):
        return value.dtype in _INTEGERS
    return isinstance(value, (int, numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def within(op: str, name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ValueError(f"{op}: {name} must be from {least} to {most}, got {value}")


def count(op: str, name: str, value: Any, least: int = 1, most: int = MAX_SIZE) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if not is_integer(value):
        raise TypeError(f"{op}: {name} must be an int, got {value!r}")
    within(op, name, value, least, most)
    return operator.index(value)


def pair(op: str, name: str, value: Any) -> tuple[int, int]:
    """An int or ``(height, width)`` as the latter."""
    if type(value) is int and -MAX_SIZE <= value <= MAX_SIZE:
        return value, value
    both = value if isinstance(value, (tuple, list)) else (value, value)
    height, width = both if len(both) == 2 else (None, None)
    if type(height) is not int or type(width) is not int:
        if not (is_integer(height) and is_integer(width)):
            raise TypeError(f"{op}: {name} must be an int or a pair of ints, got {value!r}")
        height, width = operator.index(both[0]), operator.index(both[1])
    if not (-MAX_SIZE <= height <= MAX_SIZE and -MAX_SIZE <= width <= MAX_SIZE):
        raise ValueError(f"{op}: {name} must be within ±{MAX_SIZE}, got {value!r}")
    return height, width


def size(op: str, name: str, value: Sequence[int], least: int = 1) -> None:
    """A pair as an op receives it."""
    if len(value) != 2:
        raise ValueError(f"{op}: {name} must be (height, width), got {tuple(value)}")
    if not (least <= value[0] <= MAX_SIZE and least <= value[1] <= MAX_SIZE):
        raise ValueError(f"{op}: {name} must be from {least} to {MAX_SIZE}, got {tuple(value)}")


def output_mask(op: str, value: Sequence[bool], length: int) -> None:
    if len(value) != length:
        raise ValueError(f"{op}: output_mask must have {length} entries, got {len(value)}")


def features(op: str, name: str, value: Tensor, dims: Sequence[str]) -> None:
    """A strided floating-point tensor with the named dimensions."""
    if value.dtype not in DTYPES:
        raise TypeError(
            f"{op}: {name} must be float64, float32, float16 or bfloat16, got {value.dtype}"
        )
    if value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be a dense tensor, got {value.layout}")
    if value.ndim != len(dims):
        raise ValueError(
            f"{op}: {name} must have shape [{', '.join(dims)}], got {tuple(value.shape)}"
        )


def sides(op: str, name: str, value: Tensor) -> None:
    """For kernels that count along each dimension but the batch in 32 bits."""
    if torch.compiler.is_dynamo_compiling():  # where a symbol passes for an int
        return
    if any(type(size) is int and size > MAX_SIZE for size in value.shape[1:]):
        raise ValueError(
            f"{op}: {name} must have no side over {MAX_SIZE}, got {tuple(value.shape)}"
        )


def channels(op: str, name: str, value: Any) -> int:
    """What to divide by for a mean over the channels of a ``[B, C, H, W]`` map."""
    tensor(op, name, value)
    features(op, name, value, "BCHW")
    return value.shape[1] if value.shape[1] > 0 else 1


def shape(op: str, name: str, value: Tensor, expected: Sequence[int | str]) -> None:
    """A name among the sizes stands for one that is not known, and matches nothing."""
    if value.shape != tuple(expected):
        sizes = ", ".join(map(str, expected)) + "," * (len(expected) == 1)
        raise ValueError(f"{op}: {name} must have shape ({sizes}), got {tuple(value.shape)}")


def integers(
    op: str, name: str, value: Tensor, other_name: str, other: Tensor, sizes: Sequence[int]
) -> None:
    """A few integers that describe another tensor, on its device or on the CPU."""
    if value.dtype not in _INTEGERS or value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be a dense tensor of integers, got {value.dtype}")
    shape(op, name, value, sizes)
    if not value.is_cpu and value.device != other.device:
        raise ValueError(
            f"{op}: {name} must be on the CPU or on {other.device} like {other_name}, "
            f"got {value.device}"
        )


def indices(
    op: str, name: str, value: Tensor, other_name: str, other: Tensor, narrow: bool = False
) -> None:
    """An int64 tensor on the device of another, or with ``narrow`` also an int32 one."""
    if value.dtype != torch.int64 and not (narrow and value.dtype == torch.int32):
        allowed = "torch.int64" + " or torch.int32" * narrow
        raise TypeError(f"{op}: {name} must be {allowed}, got {value.dtype}")
    beside(op, name, value, other_name, other)


def like(
    op: str, name: str, value: Tensor, other_name: str, other: Tensor, shape: Sequence[int] = ()
) -> None:
    """A tensor with another's dtype, device and shape, or with ``shape`` if that is given."""
    if value.dtype != other.dtype:
        raise TypeError(f"{op}: {name} must be {other.dtype} like {other_name}, got {value.dtype}")
    beside(op, name, value, other_name, other)
    if value.shape != (shape or other.shape):
        expected = tuple(shape) if shape else f"{tuple(other.shape)} like {other_name}"
        raise ValueError(f"{op}: {name} must have shape {expected}, got {tuple(value.shape)}")


def positions(op: str, name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    """A tensor on the device of some features, with their dtype or float32 beside a half type."""
    if value.dtype != other.dtype and not (value.dtype == torch.float32 and other.itemsize == 2):
        wide = " or torch.float32" if other.itemsize == 2 else ""
        raise TypeError(
            f"{op}: {name} must be {other.dtype} like {other_name}{wide}, got {value.dtype}"
        )
    beside(op, name, value, other_name, other)


def wide(
    op: str, name: str, value: Tensor, other_name: str, other: Tensor, sizes: Sequence[int]
) -> None:
    """A tensor on the device of another, in the dtype in which that is summed."""
    if value.dtype != (dtype := promoted(other.dtype)):
        raise TypeError(f"{op}: {name} must be {dtype}, got {value.dtype}")
    beside(op, name, value, other_name, other)
    shape(op, name, value, sizes)


def beside(op: str, name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.layout is not torch.strided:
        raise TypeError(f"{op}: {name} must be a dense tensor, got {value.layout}")
    if value.device != other.device:
        raise ValueError(
            f"{op}: {name} must be on {other.device} like {other_name}, got {value.device}"
        )
