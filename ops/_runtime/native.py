"""The only importer of ``_C``: turns tensors into pointers, sizes, a device and a stream."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch  # before _C, so that the two share torch's OpenMP runtime
from torch import Tensor

from . import private

try:
    from .. import _C
except ImportError as error:
    raise ImportError(
        "matchops: the compiled module is missing, or was built for another Python. "
        "In a checkout run `make build`; otherwise reinstall matchops."
    ) from error

# In the order of DType in kernels/common/scalar.h.
DTYPES = {torch.float64: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}

# A kernel knows which of its tensors hold integers.
_CODES = {**DTYPES, torch.int64: -1, torch.int32: -1}

CUDA_VERSION = _C.cuda_version  # 12080 for 12.8; None in a CPU-only build
CUDA_ARCHITECTURES = _C.cuda_architectures
NO_CUDA = (
    "this matchops was built without CUDA. Install the CUDA toolkit, put its nvcc on PATH or set "
    "CUDA_HOME, and in the checkout run `MATCHOPS_CUDA=1 pip install --no-build-isolation .`"
)

_UNLIMITED = 2**31 - 1

Layout: TypeAlias = tuple[Sequence[int], Sequence[int], torch.dtype]  # shape, strides and dtype


def _empty(index: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    device = "cpu" if index < 0 else f"cuda:{index}"
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def stream(index: int) -> int:
    """The current one of a CUDA device, or zero for the CPU's -1."""
    return 0 if index < 0 else private.current_stream(index)


# The scratch memory that kernels hold as tensors, by address.
_borrowed: dict[int, Tensor] = {}


def _take(empty: Callable[..., Tensor], size: int, stream: int) -> int:
    block = empty((size,), (1,), torch.uint8)
    _borrowed[address := block.data_ptr()] = block
    return address


class Launch(NamedTuple):
    """A call of ``_C`` that has been made."""

    function: Callable[..., _C.Call]
    tensors: Sequence[Tensor | None]
    options: Sequence[Any]
    listed: int = 0  # how many of the last tensors are one argument, a list

    def prepare(self, places: Iterable[int]) -> _C.Call:
        """For tensors like these, whose addresses will be at those places of a list."""
        slots: list[Any] = [
            None if t is None else (place, _CODES[t.dtype], t.shape, t.stride())
            for t, place in zip(self.tensors, places, strict=True)
        ]
        if self.listed:
            slots[-self.listed :] = [slots[-self.listed :]]
        return self.function(*slots, *self.options)


class _Memory(NamedTuple):
    """The fastest ways to get memory on a CUDA device, or on the CPU for the index -1."""

    empty: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
    take: Callable[[int, int], int]  # a kernel's scratch memory: from bytes and stream, an address
    give_back: Callable[[int], object]

    @staticmethod
    def of(index: int, is_current: bool) -> "_Memory":
        fast = private.empty_cpu if index < 0 else is_current and private.empty_cuda
        empty = fast or partial(_empty, index)
        if index >= 0 and is_current and private.raw_alloc:
            return _Memory(empty, private.raw_alloc, private.raw_delete)
        return _Memory(empty, partial(_take, empty), _borrowed.pop)


def launcher(
    call: _C.Call, index: int, layouts: Sequence[Layout | None] = ()
) -> Callable[[list[int]], Any]:
    """A function that allocates outputs in these layouts, runs the call on the current stream with
    the addresses that it is given and then the outputs', and returns one output or their tuple."""
    as_current, as_other = _Memory.of(index, True), _Memory.of(index, False)
    single = len(layouts) == 1 and layouts[0]
    run, current_device, current_stream = call.run, private.current_device, private.current_stream

    def launch(addresses: list[int]) -> Any:
        empty, take, give_back = as_current if index < 0 or index == current_device() else as_other
        if single:
            result: Any = empty(*single)
            addresses.append(result.data_ptr())
        else:
            result = ()
            for layout in layouts:
                out = empty(*layout) if layout else None
                result += (out,)
                addresses.append(0 if out is None else out.data_ptr())
        if index < 0:
            run(addresses, index, 0, torch.get_num_threads(), take, give_back)
        else:
            run(addresses, index, current_stream(index), 1, take, give_back)
        return result

    return launch


def run(
    kernel: str,
    like: Tensor,
    tensors: Sequence[Tensor | None],
    options: Sequence[Any],
    listed: int = 0,
) -> Launch:
    """Run ``_C.<kernel>(*tensors, *options)`` on the device of ``like`` and its current stream.
    The last ``listed`` tensors go as one list.

    Nothing is checked: the caller vouches for shapes, dtypes and devices, and for no empty tensor.
    """
    if like.is_cuda:
        if CUDA_VERSION is None:
            raise RuntimeError(f"{kernel}: got a CUDA tensor, but {NO_CUDA}")
    elif not like.is_cpu:
        raise ValueError(f"{kernel}: tensors must be on the CPU or on CUDA, got {like.device}")
    launch = Launch(getattr(_C, kernel), tensors, options, listed)
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    launcher(launch.prepare(range(len(tensors))), like.get_device())(addresses)
    return launch


def zero(*outputs: Tensor) -> Launch | None:
    """What an op does in place of a launch where there is nothing to sum."""
    for output in outputs:
        output.zero_()
    return None


def cuda_arch(index: int) -> int:
    """The architecture of the code that runs on a GPU. Raises, with advice, if there is none."""
    return _C.cuda_arch(index)


def cuda_shared_memory(index: int) -> int:
    """The most bytes that a block can have on a GPU."""
    return _C.cuda_shared_memory(index)


class Card(NamedTuple):
    arch: int
    shared_memory: int


def card_of(tensor: Tensor) -> Card | None:
    """The GPU whose kernels a call on the tensor would launch, for an op that chooses in Python."""
    if _dry_run:
        return _dry_run[-1]
    if not tensor.is_cuda or CUDA_VERSION is None:
        return None
    return Card(cuda_arch(tensor.get_device()), cuda_shared_memory(tensor.get_device()))


def deform_conv_part_channels(dtype: torch.dtype, weight_group: int, offset_group: int) -> int:
    """The channels that the kernels sample together, from those of both kinds of group."""
    return _C.deform_conv_part_channels(DTYPES[dtype], weight_group, offset_group)


def deform_conv_shared_memory(dtype: torch.dtype, outputs: int) -> int:
    """The bytes that the backward pass needs, for a weight group with so many outputs."""
    return _C.deform_conv_shared_memory(DTYPES[dtype], min(outputs, 2**16))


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


_limits: list[tuple[int, ...]] = [(_UNLIMITED,) * 5]
_dry_run: list[Card] = []
choices: list[dict[Any, Any]] = []  # what has been remembered for the present limits


def _apply_limits() -> None:
    _C.set_limits(*_limits[-1])
    for remembered in choices:
        remembered.clear()


@contextmanager
def limits(
    shared_memory: int = _UNLIMITED,
    multiprocessors: int = _UNLIMITED,
    cuda_arch: int = _UNLIMITED,
    cpu_vector: int = _UNLIMITED,
    indices: int = _UNLIMITED,
) -> Iterator[None]:
    """Choose kernels as for lesser hardware. For tests; it holds for the whole process. Within
    another, the lower limits count."""
    wanted = shared_memory, multiprocessors, cuda_arch, cpu_vector, indices
    _limits.append(tuple(map(min, _limits[-1], wanted)))
    _apply_limits()
    try:
        yield
    finally:
        _limits.pop()
        _apply_limits()


class DryLaunch(NamedTuple):
    strategy: str
    blocks: int
    threads: int
    shared_memory: int  # dynamic, in bytes


@contextmanager
def dry_run(cuda_arch: int, multiprocessors: int, shared_memory: int) -> Iterator[list[DryLaunch]]:
    """Yield a list that afterwards has the kernels that calls on CPU tensors would launch on such a
    card. None runs, so the results are not written. For tests; it holds for the whole process."""
    launches: list[DryLaunch] = []
    with limits(shared_memory, multiprocessors, cuda_arch):
        _C.set_dry_run(True)
        _dry_run.append(Card(_limits[-1][2], _limits[-1][0]))
        try:
            yield launches
        finally:
            _dry_run.pop()
            _C.set_dry_run(False)
            launches += map(DryLaunch._make, _C.take_dry_launches())
