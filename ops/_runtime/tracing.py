"""What ``torch.jit.trace`` and the ONNX exporters need.

Under ``torch.jit.trace`` a tensor's sizes, and every number computed from them, are tensors without
dimensions. They stay tensors here, so that a trace follows the sizes of its inputs.
"""

import linecache
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

# The checks compare sizes, which the tracer warns of although they decide nothing in a trace.
warnings.filterwarnings("ignore", "Converting a tensor to a Python boolean", module=r"matchops\.")


def exporting_to_onnx() -> bool:
    """Whether either exporter is running. Dynamo cannot tell, and so records the ops."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def jit_tracing() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_traced_number(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and jit_tracing() and value.ndim == 0 and not value.requires_grad
    )


def call_scripted(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Under the tracer. torch 2.16 keeps that for ONNX, but has no ``torch.jit.script``."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated, which the tracer has said
        return torch.jit.script_if_tracing(function)(*tensors)


@cache
def _from_source(name: str, source: str) -> Callable[..., Any]:
    """TorchScript reads a function's source, and saves only one that has a module."""
    path, names = f"<matchops {hash(source)}>", {"__name__": "matchops", "torch": torch}
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), names)
    return cast(Callable[..., Any], names[name])


def call_traced(name: str, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> Any:
    """Call an op through a line of TorchScript, as the tracer itself can record neither a list of
    bools nor an option that is computed from sizes."""
    passed: list[Tensor] = []

    def variable(tensor: Tensor) -> str:
        passed.append(tensor)
        return f"t{len(passed) - 1}"

    def option(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{'float' if value.is_floating_point() else 'int'}({variable(value)})"
        if isinstance(value, tuple):
            items = ", ".join(map(option, value))
            return f"[{items}]" if value else "torch.jit.annotate(list[int], [])"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return repr(str(value) if isinstance(value, str) else value)

    arguments = [*("None" if t is None else variable(t) for t in tensors), *map(option, options)]
    parameters = ", ".join(f"t{index}" for index in range(len(passed)))
    call = f"torch.ops.matchops.{name}({', '.join(arguments)})"
    source = f"def {name}({parameters}):\n    return {call}\n"
    return call_scripted(_from_source(name, source), *passed)
