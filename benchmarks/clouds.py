"""The workloads of the point-cloud losses, and their peers."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import normalize

import matchops

from .race import Function, Peer, Workload

_MOST_PAIRS = 2**31  # for a peer, as they store the plan


def _surface(batch: int, size: int) -> Tensor:
    """Points on randomly stretched, jittered spheres inside the unit cube."""
    radii = 0.2 + 0.3 * torch.rand(batch, 1, 3)
    return normalize(torch.randn(batch, size, 3), dim=2) * radii + 0.01 * torch.randn(
        batch, size, 3
    )


_KINDS: dict[str, Callable[[int, int, int], tuple[Tensor, Tensor]]] = {
    "": lambda b, n, m: (_surface(b, n), _surface(b, m)),
    " cube": lambda b, n, m: (torch.rand(b, n, 3), torch.rand(b, m, 3)),
    # Here no pair is far enough apart to be left out, and no point fills up early.
    " collapsed": lambda b, n, m: (1e-3 * _surface(b, n), 1e-3 * _surface(b, m)),
    " apart": lambda b, n, m: (_surface(b, n), _surface(b, m) + 1),
}


def _plain(x: Tensor, y: Tensor) -> Tensor:
    """``matchops.reference``, written for speed: with matrix products, and for equal lengths."""
    (batch, n, _), m = x.shape, y.shape[1]
    distances = torch.cdist(x, y)
    with torch.no_grad():
        squares, plan = distances.square(), torch.zeros_like(distances)
        left = x.new_full((batch, n, 1), max(n, m) // n)
        room = x.new_full((batch, 1, m), max(n, m) // m)
        for tau in [4.0**power for power in range(7, -2, -1)] + [0.0]:
            e = (-tau * squares).clamp_min_(-60).exp_()  # smaller numbers slow a CPU down
            u = left / (1e-9 + e @ room.mT)
            offered = room * (u.mT @ e)
            v = room * (room / (offered + 1e-9)).clamp_max(1)
            left, room = (left - u * (e @ v.mT)).clamp_min(0), (room - offered).clamp_min(0)
            plan.addcmul_(e.mul_(u), v)
    return (plan * distances).sum((1, 2))


def _original() -> Function:
    """The gist's kernels, if a module on the path wraps them: see docs/performance.md."""
    return import_module("original_kernels").approx_emd


def _workload(sizes: tuple[int, int, int], kind: str = "", headline: bool = False) -> Workload:
    peers = {"PyTorch": Peer(lambda: _plain), "original": Peer(_original)}
    return Workload(
        "x".join(map(str, sizes)) + kind,
        partial(_KINDS[kind], *sizes),
        torch.float32,
        matchops.approx_emd,
        peers if sizes[0] * sizes[1] * sizes[2] < _MOST_PAIRS else {},
        headline,
    )


def approx_emd() -> Iterator[Workload]:
    for sizes in (32, 2048, 2048), (1, 2048, 2048), (8, 8192, 8192), (128, 512, 512):
        yield _workload(sizes, headline=True)
    for kind in list(_KINDS)[1:]:
        yield _workload((32, 2048, 2048), kind)
    for sizes in (16, 3000, 1000), (1024, 100, 100), (1, 200_000, 200_000):
        yield _workload(sizes)
