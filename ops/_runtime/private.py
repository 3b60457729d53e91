"""Every private name of torch that matchops uses, each with a public way to do without it.

They only save time, or reach further under ``torch.func``. Each is looked up once, so a torch that
lacks one still imports matchops. ``MATCHOPS_PRIVATE_TORCH=0`` switches them all off.
"""

import os
from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

ENABLED = os.environ.get("MATCHOPS_PRIVATE_TORCH") != "0"


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return attrgetter(path)(torch) if ENABLED else otherwise
    except AttributeError:
        return otherwise


def _stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


any_autocast = _find("_C._is_any_autocast_enabled", lambda: True)
deterministic = _find(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
current_device = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _find("_C._cuda_getCurrentRawStream", _stream)

# What compiled graphs allocate with, in a third of torch.empty's time. These may be None.
empty_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_cuda = _find("_C._dynamo.guards._empty_strided_cuda")

# The caching allocator without a tensor around its block, in half the time. These may be None.
raw_delete = _find("_C._cuda_cudaCachingAllocator_raw_delete")
raw_alloc = raw_delete and _find("_C._cuda_cudaCachingAllocator_raw_alloc")

# Which backward pass is running, and whether it will reach a node. These may be None.
will_execute = _find("_C._will_engine_execute_node")
backward_pass = will_execute and _find("_C._current_graph_task_id")


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its ``apply``, without the Python wrapper that serves ``torch.func``."""
    base = _find("_C._FunctionBase")
    if base and issubclass(function, base):
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return function.apply


_key_set = _find("_C.DispatchKeySet")
_bits_of = _find("_C.DispatchKeySet.raw_repr")
_keys_of = _find("_C._dispatch_keys")
_thread_keys = _find("_C._dispatch_tls_local_include_set")
_transforming = _find("_C._are_functorch_transforms_active", lambda: True)
# A key set has one bit for each device and one for each layer, so AutogradCUDA stands for the
# device CUDA and for autograd on any device. A ROCm build calls its GPUs CUDA too.
_PLAIN_KEYS = [
    _find(f"_C.DispatchKey.{name}")
    for name in (
        *("CPU", "AutogradCPU" if torch.version.hip else "AutogradCUDA"),
        *("BackendSelect", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"),
    )
]
_SEES_KEYS = None not in (
    *(_key_set, _bits_of, _keys_of, _thread_keys, *_PLAIN_KEYS),
    _find("autograd.profiler._is_profiler_enabled"),
    _find("autograd.forward_ad._current_level"),
)
# Tracers, modes, subclasses, transforms, lazy negation, other devices, and all that torch may add.
_OTHER_KEYS = ~_bits_of(reduce(or_, map(_key_set, _PLAIN_KEYS))) if _SEES_KEYS else 0


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether it is certain that nothing but reverse-mode autograd and autocast would come between
    an op and its kernel, so that a call may skip the dispatcher."""
    if (
        not _SEES_KEYS
        or has_torch_function(tensors)
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    ):
        return False
    bits = _bits_of(_thread_keys())
    for tensor in tensors:
        if tensor is not None:
            bits |= _bits_of(_keys_of(tensor))
    return not bits & _OTHER_KEYS


def forward_mode_is_off() -> bool:
    """Whether it is certain that no ``jvp`` will be called."""
    return _SEES_KEYS and forward_ad._current_level < 0 and not _transforming()


_top_transform = _find("_functorch.pyfunctorch.retrieve_current_functorch_interpreter")
_FUNCTIONALIZE = _find("_C._functorch.TransformType.Functionalize")
_Functionalizer = _find("_subclasses.functional_tensor.FunctorchFunctionalizeAPI")
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
# The dispatch key that an op meets first under torch.func. With a kernel there, transforms reach
# the ops in compiled and exported graphs too. Without, they reach only Python's calls.
TRANSFORMS_KEY = (
    None
    if None
    in (_find(f"_C.DispatchKey.{_TRANSFORMS}"), _top_transform, _FUNCTIONALIZE, _Functionalizer)
    else _TRANSFORMS
)


def is_functionalizing() -> bool:
    """In that kernel, whether the innermost transform is ``functionalize``, the one that an
    ``autograd.Function`` cannot pass."""
    return _top_transform().key() == _FUNCTIONALIZE


def pass_functionalize(op: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run an op that changes no input below that transform."""
    transform = _Functionalizer(_top_transform())
    unwrapped = transform.unwrap_tensors(args)
    with transform.redispatch_to_next():
        return transform.wrap_tensors(op(*unwrapped))
