"""The only importer of ``_C``: turns tensors into pointers, sizes, a device and a stream."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch  # before _C, so that the two share torch's OpenMP runtime
from torch import Tensor, UntypedStorage

try:
    from . import _C
except ImportError as error:
    raise ImportError(
        "matchops: the compiled module is missing, or was built for another Python. "
        "In a checkout run `make build`; otherwise reinstall matchops."
    ) from error

# In the order of DType in kernels/common/scalar.h.
DTYPES = {torch.float64: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}

_CODES = {**DTYPES, torch.int64: -1}  # a kernel knows which of its tensors hold integers

CUDA_VERSION = _C.cuda_version  # 12080 for 12.8; None in a CPU-only build
CUDA_ARCHITECTURES = _C.cuda_architectures
NO_CUDA = (
    "this matchops was built without CUDA. Install the CUDA toolkit, put its nvcc on PATH or set "
    "CUDA_HOME, and rebuild with `MATCHOPS_CUDA=1 pip install --no-cache-dir .` in the checkout"
)

_UNLIMITED = 2**31 - 1


@cache
def _allocator(index: int) -> Callable[[int], tuple[UntypedStorage, int]]:
    """How a kernel on a CUDA device, or on the CPU for -1, borrows scratch memory."""
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)

    def allocate(size: int) -> tuple[UntypedStorage, int]:
        # Unlike a tensor, it costs no dispatch, and deterministic mode does not fill it.
        block = UntypedStorage(size, device=device)
        return block, block.data_ptr()

    return allocate


def run(
    kernel: str, like: Tensor, tensors: Sequence[Tensor | None], options: Sequence[Any]
) -> None:
    """Run ``_C.<kernel>(*tensors, *options)`` on the device of ``like`` and its current stream.

    Nothing is checked: the caller vouches for shapes, dtypes and devices, and for no empty tensor.
    """
    args: list[Any]
    if like.is_cuda:
        if CUDA_VERSION is None:
            raise RuntimeError(f"{kernel}: got a CUDA tensor, but {NO_CUDA}")
        index = like.get_device()
        args = [index, torch._C._cuda_getCurrentRawStream(index), 1, _allocator(index)]
    elif like.is_cpu:
        args = [-1, 0, torch.get_num_threads(), _allocator(-1)]
    else:
        raise ValueError(f"{kernel}: tensors must be on the CPU or on CUDA, got {like.device}")
    for t in tensors:
        args.append(None if t is None else (t.data_ptr(), _CODES[t.dtype], t.shape, t.stride()))
    getattr(_C, kernel)(*args, *options)


def cuda_arch(index: int) -> int:
    """The architecture of the code that runs on a GPU. Raises, with advice, if there is none."""
    return _C.cuda_arch(index)


def cpu_vector_bytes() -> int:
    """The width of the vectors that the CPU kernels use here."""
    return _C.cpu_vector_bytes()


@contextmanager
def strategies() -> Iterator[set[str]]:
    """Yield a set that afterwards names the kernel strategies that ran, in any thread."""
    names: set[str] = set()
    before = Counter(_C.recorded())
    yield names
    names.update(Counter(_C.recorded()) - before)


@contextmanager
def limits(
    shared_memory: int = _UNLIMITED,
    multiprocessors: int = _UNLIMITED,
    cuda_arch: int = _UNLIMITED,
    cpu_vector: int = _UNLIMITED,
    indices: int = _UNLIMITED,
) -> Iterator[None]:
    """Choose kernels as for lesser hardware. For tests; it holds for the whole process."""
    _C.set_limits(shared_memory, multiprocessors, cuda_arch, cpu_vector, indices)
    try:
        yield
    finally:
        _C.set_limits(_UNLIMITED, _UNLIMITED, _UNLIMITED, _UNLIMITED, _UNLIMITED)
