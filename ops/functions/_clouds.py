"""The arguments that the point-cloud operators share: two batches of clouds, and their lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks, native
from .._runtime.checks import Lengths

SCHEMA = "Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths"

MAX_K = 4096
_MAX_POINTS = 2**27


def parse_lengths(op: str, name: str, value: Any, cloud: Tensor) -> Tensor | None:
    """A cloud's lengths as the ops take them."""
    if value is None or isinstance(value, (Tensor, torch.fx.Proxy)):
        return value  # type: ignore[return-value]
    if not isinstance(value, (list, tuple)):
        kind = type(value).__name__
        raise TypeError(f"{op}: {name} must be a list of ints or a tensor, got {kind}")
    size = cloud.shape[1] if isinstance(cloud, Tensor) and cloud.ndim == 3 else None
    for length in value:
        if not checks.is_integer(length):
            raise TypeError(f"{op}: {name} must hold ints, got {length!r}")
        if type(length) is int and not 0 <= length <= _MAX_POINTS:
            raise ValueError(f"{op}: {name} must be from 0 to the number of points, got {length}")
        if type(length) is int and type(size) is int and length > size:
            raise ValueError(f"{op}: {name} must be from 0 to {size}, got {length}")
    if any(isinstance(length, Tensor) for length in value):  # sizes under torch.jit.trace
        return torch.stack([torch.as_tensor(length) for length in value])
    return torch.tensor(value, dtype=torch.int64, device="cpu")


def parse(op: str, x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths) -> Sequence[Any]:
    """The arguments that SCHEMA declares."""
    checks.tensor(op, "x", x)
    checks.tensor(op, "y", y)
    return (
        x,
        y,
        parse_lengths(op, "x_lengths", x_lengths, x),
        parse_lengths(op, "y_lengths", y_lengths, y),
    )


def check_cloud(op: str, name: str, cloud: Tensor, any_dims: bool) -> None:
    checks.features(op, name, cloud, "BND")
    _, size, dims = cloud.shape
    if any_dims and dims == 0:
        raise ValueError(f"{op}: {name} must have at least one axis, got {tuple(cloud.shape)}")
    if not any_dims and dims != 2 and dims != 3:
        raise ValueError(
            f"{op}: {name} must have shape [B, N, 2 or 3], got {tuple(cloud.shape)}"
            + _advice(name, cloud)
        )
    if type(size) is int and size > _MAX_POINTS:
        raise ValueError(f"{op}: {name} must have at most {_MAX_POINTS} points, got {size}")


def _advice(name: str, cloud: Tensor) -> str:
    return f". Transpose it: {name}.transpose(1, 2)" if cloud.shape[1] in (2, 3) else ""


def check(
    op: str,
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    any_dims: bool = False,
) -> torch.dtype:
    """Check all but the values of the lengths, and return the dtype of the results."""
    for name, cloud, lengths in ("x", x, x_lengths), ("y", y, y_lengths):
        check_cloud(op, name, cloud, any_dims)
        if lengths is not None:
            checks.integers(op, f"{name}_lengths", lengths, name, cloud, cloud.shape[:1])
    double = x.dtype is torch.float64
    if (y.dtype is torch.float64) != double:
        others = "" if double else " or another of float32, float16 and bfloat16"
        raise TypeError(f"{op}: y must be {x.dtype} like x{others}, got {y.dtype}")
    checks.beside(op, "y", y, "x", x)
    batch, _, dims = x.shape
    if y.shape[0] != batch or y.shape[2] != dims:
        raise ValueError(
            f"{op}: y must have shape ({batch}, M, {dims}) like x, got {tuple(y.shape)}"
            + _advice("y", y)
        )
    return torch.float64 if double else torch.float32


def check_k(op: str, x: Tensor, k: int) -> None:
    """How many points of the other cloud each point of ``x`` gets."""
    checks.within(op, "k", k, 1, MAX_K)
    if type(pairs := x.shape[1] * k) is int and pairs > checks.MAX_SIZE:
        raise ValueError(f"{op}: N * k must be at most {checks.MAX_SIZE}, got {pairs}")


def readable_lengths(op: str, name: str, cloud: Tensor, lengths: Tensor | None) -> Tensor | None:
    """Lengths as the kernels take them. Those on the CPU are checked, which needs no sync."""
    if lengths is None:
        return None
    if lengths.is_cpu and (values := lengths.tolist()):
        for length in min(values), max(values):
            if not 0 <= length <= cloud.shape[1]:
                raise ValueError(f"{op}: {name} must be from 0 to {cloud.shape[1]}, got {length}")
    return lengths.long().contiguous()


def run(
    op: str,
    kernel: str,
    clouds: Sequence[Any],
    others: Sequence[Tensor | None],
    options: Sequence[Any],
) -> native.Launch | None:
    """Run a kernel that takes ``clouds``, other tensors, whether each of the lengths is on the
    host, and options. ``clouds`` are what SCHEMA declares, or have one ``lengths`` for both."""
    x, y, *given = clouds
    names = ["lengths"] if len(given) == 1 else ["x_lengths", "y_lengths"]
    lengths = [readable_lengths(op, *each) for each in zip(names, (x, y), given, strict=False)]
    on_host = [length is not None and length.is_cpu for length in lengths]
    if not x.shape[0]:
        return None
    launch = native.run(kernel, x, (x, y, *lengths, *others), (*on_host, *options))
    return None if any(on_host) else launch  # as those are checked in every call
