"""The arguments that the point-cloud operators share: two batches of clouds, and their lengths."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _checks

Lengths: TypeAlias = Tensor | Sequence[int] | None

_MAX_POINTS = 2**27
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def parse_lengths(op: str, name: str, value: Any) -> Tensor | None:
    """Lengths as the ops take them."""
    if value is None or isinstance(value, (Tensor, torch.fx.Proxy)):
        return value  # type: ignore[return-value]
    if not isinstance(value, (list, tuple)):
        kind = type(value).__name__
        raise TypeError(f"{op}: {name} must be a list of ints or a tensor, got {kind}")
    for length in value:
        if not _checks.is_integer(length):
            raise TypeError(f"{op}: {name} must hold ints, got {length!r}")
        if type(length) is int and not 0 <= length <= _MAX_POINTS:
            raise ValueError(f"{op}: {name} must be from 0 to the number of points, got {length}")
    return torch.tensor(value, dtype=torch.int64, device="cpu")


def _check_cloud(op: str, name: str, cloud: Tensor, lengths: Tensor | None) -> tuple[int, int]:
    """Return ``B`` and ``D``."""
    _checks.features(op, name, cloud, "BND")
    batch, size, dims = cloud.shape
    if dims != 2 and dims != 3:
        advice = f". Transpose it: {name}.transpose(1, 2)" if size in (2, 3) else ""
        raise ValueError(
            f"{op}: {name} must have shape [B, N, 2 or 3], got {tuple(cloud.shape)}{advice}"
        )
    if type(size) is int and size > _MAX_POINTS:
        raise ValueError(f"{op}: {name} must have at most {_MAX_POINTS} points, got {size}")
    if lengths is not None:
        _check_lengths(op, name, cloud, lengths)
    return batch, dims


def _check_lengths(op: str, name: str, cloud: Tensor, lengths: Tensor) -> None:
    if lengths.dtype not in _INTEGERS or lengths.layout is not torch.strided:
        raise TypeError(
            f"{op}: {name}_lengths must be a dense tensor of integers, got {lengths.dtype}"
        )
    if lengths.shape != (batch := cloud.shape[0],):
        raise ValueError(
            f"{op}: {name}_lengths must have shape ({batch},), got {tuple(lengths.shape)}"
        )
    if not lengths.is_cpu and lengths.device != cloud.device:
        raise ValueError(
            f"{op}: {name}_lengths must be on the CPU or on {cloud.device} like {name}, "
            f"got {lengths.device}"
        )


def check(
    op: str, x: Tensor, y: Tensor, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> torch.dtype:
    """Check all but the values of the lengths, and return the dtype of the results."""
    batch, dims = _check_cloud(op, "x", x, x_lengths)
    y_batch, y_dims = _check_cloud(op, "y", y, y_lengths)
    double = x.dtype is torch.float64
    if (y.dtype is torch.float64) != double:
        others = "" if double else " or another of float32, float16 and bfloat16"
        raise TypeError(f"{op}: y must be {x.dtype} like x{others}, got {y.dtype}")
    _checks.beside(op, "y", y, "x", x)
    if y_batch != batch or y_dims != dims:
        raise ValueError(
            f"{op}: y must have shape ({batch}, M, {dims}) like x, got {tuple(y.shape)}"
        )
    return torch.float64 if double else torch.float32


def readable_lengths(op: str, name: str, cloud: Tensor, lengths: Tensor | None) -> Tensor | None:
    """Lengths as the kernels take them. Those on the CPU are checked, which needs no sync."""
    if lengths is None:
        return None
    if lengths.is_cpu and (values := lengths.tolist()):
        for length in min(values), max(values):
            if not 0 <= length <= cloud.shape[1]:
                raise ValueError(
                    f"{op}: {name}_lengths must be from 0 to {cloud.shape[1]}, got {length}"
                )
    return lengths.long().contiguous()
