"""Which layers of torch's dispatcher a call would pass through.

Each trip from Python through the dispatcher and back costs about as much as a kernel launch, and a
call makes one for each layer. Where only autograd is active, ``Operator.call`` makes none.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import profiler

AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}


def _bits(*keys: DispatchKey) -> int:
    bits = 0
    for key in keys:
        bits |= DispatchKeySet(key).raw_repr()
    return bits


_BACKENDS = _bits(
    DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView
)
AUTOCAST = _bits(*AUTOCAST_KEYS.values())
AUTOGRAD = _bits(DispatchKey.AutogradCPU) & ~_BACKENDS
# Tracers, modes, subclasses, transforms, lazy negation, other devices, and all that torch may add.
OTHERS = ~(_BACKENDS | AUTOCAST | AUTOGRAD)


def active_layers(tensors: Sequence[Tensor | None]) -> int:
    """The dispatch keys of a call with these tensors, as bits. Its observers count as OTHERS."""
    if torch._C._has_torch_function(tensors) or profiler._is_profiler_enabled:
        return OTHERS
    bits = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            bits |= torch._C._dispatch_keys(tensor).raw_repr()
    return bits & ~(torch._C._dispatch_tls_local_exclude_set().raw_repr() & (AUTOCAST | AUTOGRAD))
