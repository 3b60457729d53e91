"""Clocks. All times are in microseconds."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

Step = Callable[[], object]


def _wall_seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


@cache
def _larger_than_l2() -> torch.Tensor:
    return torch.ones(40_000_000, device="cuda")


def gpu_time(step: Step) -> float:
    """The median GPU time with a cold L2 cache, and with the host's time hidden behind a sleep."""
    step()
    torch.cuda.synchronize()
    host = _wall_seconds(step)
    total = host + _wall_seconds(torch.cuda.synchronize)
    if total > 0.1:  # beside which neither matters
        return total * 1e6
    times = []
    for _ in range(max(2, min(15, int(0.3 / total)))):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _larger_than_l2().sum()
        torch.cuda._sleep(int(2e9 * min(0.03, 5e-4 + 1.5 * host)))
        start.record()
        step()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def cpu_time(step: Step) -> float:
    """The median wall time after a warm-up. A step that takes many seconds needs none."""
    seconds = _wall_seconds(step)
    if seconds < 5:
        runs = max(1, min(15, int(4 / seconds)))
        seconds = statistics.median(_wall_seconds(step) for _ in range(runs))
    return seconds * 1e6


def wall_times(steps: Sequence[Step]) -> list[float]:
    """What each step takes in a training loop, be the GPU or the host the slower: the median of 9
    runs of 3. They take turns, as the host's speed drifts."""

    def run(step: Step) -> None:
        for _ in range(3):
            step()
        torch.cuda.synchronize()

    turns = [[_wall_seconds(partial(run, step)) for step in steps] for _ in range(1 + 9)]
    return [statistics.median(times) * 1e6 / 3 for times in zip(*turns[1:], strict=True)]


def busy_time(step: Step) -> float:
    """How long the GPU spends in a step's kernels and copies. Later launches may be slower."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages())


def host_time(step: Step, calls: int = 1) -> float:
    """What each of a step's calls costs the host while the GPU's queue has room: the median of 25
    runs of about 10 calls."""
    times, steps = [], max(1, 10 // calls)
    for _ in range(25):
        torch.cuda.synchronize()
        step()
        times.append(_wall_seconds(lambda: [step() is None for _ in range(steps)]))
    return statistics.median(times) * 1e6 / (steps * calls)


def peak_mib(step: Step) -> float:
    """The most GPU memory that a step holds, beyond what was there before it."""
    gc.collect()  # or tensors that are freed during the step would hide its own
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
