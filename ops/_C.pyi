"""The compiled kernels. They trust every pointer: call them through _native alone."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

_Tensor: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...]] | None
_Allocate: TypeAlias = Callable[[int], tuple[object, int]]

cuda_version: int | None
cuda_architectures: str

def cuda_arch(device: int, /) -> int: ...
def cpu_vector_bytes() -> int: ...
def recorded() -> dict[str, int]: ...
def set_limits(shared_memory: int, cuda_arch: int, cpu_vector: int, /) -> None: ...
def correlation(
    device: int,
    stream: int,
    threads: int,
    allocate: _Allocate,
    volume: _Tensor,
    first: _Tensor,
    second: _Tensor,
    geometry: Sequence[Sequence[int]],
    scale: float,
    /,
) -> None: ...
def correlation_backward(
    device: int,
    stream: int,
    threads: int,
    allocate: _Allocate,
    grad_first: _Tensor,
    grad_second: _Tensor,
    volume: _Tensor,
    first: _Tensor,
    second: _Tensor,
    geometry: Sequence[Sequence[int]],
    scale: float,
    /,
) -> None: ...
