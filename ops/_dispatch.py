"""Whether a call needs torch's dispatcher.

Each trip from Python through the dispatcher and back costs more than a kernel launch, and a call
makes one for each active layer. Where only autograd is active, ``Operator.call`` makes none.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import profiler

AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}

_PLAIN_KEYS = (
    DispatchKeySet(DispatchKey.CPU)
    | DispatchKeySet(DispatchKey.AutogradCUDA)
    | DispatchKeySet(DispatchKey.BackendSelect)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
    | DispatchKeySet(DispatchKey.AutocastCPU)
    | DispatchKeySet(DispatchKey.AutocastCUDA)
)
# Tracers, modes, subclasses, transforms, lazy negation, other devices, and all that torch may add.
_OTHERS = ~_PLAIN_KEYS.raw_repr()

_has_torch_function = torch._C._has_torch_function
_included_keys = torch._C._dispatch_tls_local_include_set
_keys_of = torch._C._dispatch_keys
_bits_of = DispatchKeySet.raw_repr


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing but autograd and autocast would come between an op and its kernel."""
    if _has_torch_function(tensors) or profiler._is_profiler_enabled:
        return False
    bits = _bits_of(_included_keys())
    for tensor in tensors:
        if tensor is not None:
            bits |= _bits_of(_keys_of(tensor))
    return not bits & _OTHERS
