"""Runs an op in plain PyTorch: for ONNX, on devices without kernels, and for some derivatives."""

import warnings
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import dtypes, layout
from .tracing import exporting_to_onnx

if TYPE_CHECKING:
    from .operator import Op


def has_kernels(tensor: Tensor) -> bool:
    """A ROCm build calls its GPUs CUDA too. Meta tensors count, as they need only shapes."""
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip) or tensor.is_meta


def is_needed(tensor: Tensor) -> bool:
    return not has_kernels(tensor) or exporting_to_onnx()


def stands_in(op: "Op", tensor: Tensor) -> bool:
    return is_needed(tensor) if op.plain else exporting_to_onnx()


@cache
def _warn_once(device: str) -> None:
    warnings.warn(
        f"matchops has no kernels for this {device} device, and runs its operators there in plain "
        "PyTorch, which takes more time and memory",
        stacklevel=1,
    )


def announce(tensor: Tensor) -> None:
    """Say once for each kind of device that it has no kernels."""
    if not (torch.compiler.is_dynamo_compiling() or exporting_to_onnx()):
        _warn_once(tensor.device.type)


def in_layout(result: Tensor, channels_last: bool) -> Tensor:
    """Dense, as a kernel's result is. ONNX knows no layouts."""
    if exporting_to_onnx():
        return result
    return layout.channels_last_copy(result) if channels_last else result.contiguous()


def _as_allocated(result: Tensor | None, allocated: Tensor) -> Tensor:
    if result is None:  # only the kernels' backward pass would read it
        return torch.full_like(allocated, torch.nan)
    result = result.to(allocated.dtype)
    if not (exporting_to_onnx() or allocated.is_contiguous() or allocated.stride(1) == 1):
        return result.movedim(-1, 1).contiguous().movedim(1, -1)  # a transposed [B, C, N, k]
    return in_layout(result, layout.is_channels_last(allocated))


def evaluate(op: "Op", args: Sequence[Any]) -> Any:
    """The op's outputs, after its checks, summed in float32 or better, and differentiable."""
    assert op.plain
    allocated = op.allocate(*args)
    results = dtypes.without_autocast(op.plain, *map(dtypes.widened, args))
    if isinstance(allocated, Tensor):
        return _as_allocated(results, allocated)
    results = (results,) if isinstance(results, Tensor) else results
    return tuple(_as_allocated(*pair) for pair in zip_longest(results, allocated))


def run(op: "Op", args: tuple[Any, ...]) -> Any:
    """Stand in for a call of the op."""
    if op.no_onnx and exporting_to_onnx():
        raise NotImplementedError(f"{op.name} cannot be exported to ONNX: {op.no_onnx}")
    announce(args[0])
    return evaluate(op, dtypes.autocast(args, op.autocast))
