"""Runs the contenders of one workload on the same inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor

from . import timing

Function = Callable[..., Tensor]

OURS, COMPILED = "matchops", "compile"
_HOST_MATTERS = 5000  # microseconds on the GPU; beside a longer call the host is not timed
DTYPES = {"f32": torch.float32, "f16": torch.float16}


@dataclass(frozen=True)
class Peer:
    load: Callable[[], Function]  # raises ImportError if the peer is not installed
    arrange: Callable[..., Sequence[Tensor]] = lambda *inputs: inputs  # as it wants them, untimed
    forward_only: bool = False
    finish: Callable[[Tensor], Tensor] = lambda out: out  # its result as matchops has it, untimed


def in_float32(function: Function) -> Function:
    """For ``grid_sample``, whose positions no half type can hold. The compiler fuses the casts."""
    return lambda *tensors: function(*(t.float() for t in tensors)).to(tensors[0].dtype)


def compiled(function: Function) -> Peer:
    """``torch.compile`` of plain PyTorch. Give it a name that begins with ``COMPILED``."""

    def load() -> Function:
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)

    return Peer(load)


@dataclass(frozen=True)
class Workload:
    label: str
    inputs: Callable[[], Sequence[Tensor]]  # in float32, on the default device
    dtype: torch.dtype
    function: Function
    peers: dict[str, Peer] = field(default_factory=dict)
    headline: str = ""  # what it is in plain words, if it is a headline row
    channels_first: bool = False  # whether its inputs also come as channels-last
    features: int | None = None  # how many of the first inputs take `dtype`, if not all
    learned: int | None = None  # how many of the first inputs get gradients, if not all
    calls: int = 1  # of the operator in `function`
    bare: Callable[..., object] | None = None  # those calls alone, if `function` does more
    on_cpu: bool = False  # whether it is timed there too, as the headline rows are

    def cast(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        features = [tensor.to(dtype) for tensor in inputs[: self.features]]
        return [*features, *inputs[len(features) :]]

    def leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        learned = [tensor.detach().requires_grad_() for tensor in inputs[: self.learned]]
        return [*learned, *inputs[len(learned) :]]


def normal(*shapes: Sequence[int]) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randn(*shape) for shape in shapes]


class Figures(TypedDict, total=False):
    forward: float  # microseconds
    both: float  # forward and backward
    wall: float  # the same in a loop of eager steps, where a small call waits for the host
    busy: float  # the part of a model's step in which the GPU works
    peak: float  # MiB in a training step
    results: float  # MiB of its output and gradients
    error: float  # relative distance from matchops' output
    host: float  # microseconds of a forward call
    recording: float  # the same if it records a graph for autograd


class Row(TypedDict):
    label: str
    headline: str
    ours: dict[str, Figures]  # matchops, and its variants
    peers: dict[str, Figures]
    untimed: list[str]  # the peers that offer the workload, but were left out or not installed


@contextmanager
def _deterministic() -> Iterator[None]:
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _variants(
    workload: Workload, inputs: list[Tensor]
) -> Iterator[tuple[str, list[Tensor], AbstractContextManager[None]]]:
    yield OURS, inputs, nullcontext()
    if workload.channels_first:
        channels_last = [tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in inputs]
        yield "channels-last", channels_last, nullcontext()
    if inputs[0].dtype == torch.float16:
        yield "bfloat16", workload.cast(inputs, torch.bfloat16), nullcontext()
    if inputs[0].is_cuda:
        yield "deterministic", inputs, _deterministic()
    else:
        yield "1 thread", inputs, _one_thread()


def distance(out: Tensor, expected: Tensor) -> float:
    difference = out.float().reshape(expected.shape) - expected
    return difference.norm().item() / (expected.norm().item() or 1)


def _step(
    workload: Workload, function: Function, inputs: Sequence[Tensor], out: Tensor
) -> timing.Step:
    """Forward and backward. ``out`` is a result of the function."""
    leaves, grad = workload.leaves(inputs), torch.randn_like(out)
    return lambda: torch.autograd.grad(function(*leaves), leaves[: workload.learned], grad)


def _measure(
    workload: Workload,
    function: Function,
    inputs: Sequence[Tensor],
    expected: Tensor,
    peer: Peer | None = None,
) -> Figures:
    clock = timing.gpu_time if expected.is_cuda else timing.cpu_time
    with torch.no_grad():
        out = function(*inputs)
        forward = clock(partial(function, *inputs))
    error = distance(peer.finish(out) if peer else out, expected)
    if workload.learned == 0 or (peer and peer.forward_only):
        return Figures(forward=forward, error=error)
    step, learned = _step(workload, function, inputs, out), inputs[: workload.learned]
    figures = Figures(forward=forward, both=clock(step), error=error)
    if expected.is_cuda:
        figures["peak"] = timing.peak_mib(step)
        figures["results"] = sum(tensor.nbytes for tensor in (out, *learned)) / 2**20
    return figures


def show(label: str, name: str, figures: Figures) -> None:
    times = f"{figures.get('forward', torch.nan):11.1f} {figures.get('both', torch.nan):11.1f}"
    memory = f"{figures['peak']:7.0f} MiB" if "peak" in figures else ""
    print(f"{label:36} {name:14} {times} {figures.get('error', 0):7.0e} {memory}", flush=True)


@contextmanager
def attempt(label: str, name: str) -> Iterator[None]:
    """Other people's code that is missing or fails must not end the run."""
    try:
        yield
    except Exception as failure:
        reason = str(failure).partition("\n")[0][:80]
        print(f"{label:36} {name:14} {type(failure).__name__}: {reason}", flush=True)


def race(workload: Workload, device: str, wanted: Callable[[str], bool]) -> Row:
    """Time matchops and each peer whose name is ``wanted``, printing as it goes."""
    torch.manual_seed(0)
    with torch.device(device):
        inputs = workload.cast(workload.inputs(), workload.dtype)
    expected = workload.function(*inputs).float()
    row = Row(label=workload.label, headline=workload.headline, ours={}, peers={}, untimed=[])
    for name, arranged, context in _variants(workload, inputs):
        with context:
            row["ours"][name] = _measure(workload, workload.function, arranged, expected)
        show(workload.label, name, row["ours"][name])
    if expected.is_cuda and row["ours"][OURS]["forward"] < _HOST_MATTERS * workload.calls:
        host, recording = (
            timing.host_time(partial(workload.bare or workload.function, *tensors), workload.calls)
            for tensors in (inputs, workload.leaves(inputs))
        )
        row["ours"][OURS] |= Figures(host=host, recording=recording)
        print(f"{workload.label:36} {'host':14} {host:11.1f} {recording:11.1f}", flush=True)
    if expected.is_cuda and workload.headline:
        step = _step(workload, workload.function, inputs, workload.function(*inputs))
        (row["ours"][OURS]["wall"],) = timing.wall_times([step])
    row["untimed"] += workload.peers
    for name in filter(wanted, workload.peers):
        peer = workload.peers[name]
        with attempt(workload.label, name):
            function = peer.load()
            row["untimed"].remove(name)  # if it now fails, it does not offer the workload
            row["peers"][name] = _measure(workload, function, peer.arrange(*inputs), expected, peer)
            show(workload.label, name, row["peers"][name])
    return row
