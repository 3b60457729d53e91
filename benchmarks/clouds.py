"""The workloads of the point-cloud losses, and their peers."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import matchops

from .cloud_kinds import KINDS
from .race import COMPILED, Function, Peer, Workload, compiled

_MAX_PAIRS = 2**31  # for a peer, as they store the plan
_TAUS = [4.0**power for power in range(7, -2, -1)] + [0.0]


def _plain(x: Tensor, y: Tensor) -> Tensor:
    """``matchops.reference``, written for speed: with matrix products, for clouds of unit size."""
    (batch, n, _), m = x.shape, y.shape[1]
    distances = torch.cdist(x, y)
    with torch.no_grad():
        squares, plan = distances.square(), torch.zeros_like(distances)
        left = x.new_full((batch, n, 1), max(n, m) / n)
        room = x.new_full((batch, 1, m), max(n, m) / m)
        for tau in _TAUS:
            e = (-tau * squares).clamp_min_(-60).exp_()  # smaller numbers slow a CPU down
            u = left / (1e-9 + e @ room.mT)
            offered = room * (u.mT @ e)
            v = room * (room / (offered + 1e-9)).clamp_max(1)
            left, room = (left - u * (e @ v.mT)).clamp_min(0), (room - offered).clamp_min(0)
            plan.addcmul_(e.mul_(u), v)
    return (plan * distances).sum((1, 2))


def all_squares(x: Tensor, y: Tensor) -> Tensor:
    """``[B, N, M]``, in a form that the compiler works out inside each kernel that reads it."""
    return sum((x[:, :, None, i] - y[:, None, :, i]).square() for i in range(3))  # type: ignore[return-value]


def _fusable(x: Tensor, y: Tensor) -> Tensor:
    """The same with sums in place of matrix products, for the compiler."""
    (batch, n, _), m = x.shape, y.shape[1]
    with torch.no_grad():
        squares, factors = all_squares(x, y), []
        left = x.new_full((batch, n, 1), max(n, m) / n)
        room = x.new_full((batch, 1, m), max(n, m) / m)
        for tau in _TAUS:
            e = (-tau * squares).exp()
            u = left / (1e-9 + (e * room).sum(2, keepdim=True))
            offered = room * (u * e).sum(1, keepdim=True)
            v = room * (room / (offered + 1e-9)).clamp_max(1)
            left = (left - u * (e * v).sum(2, keepdim=True)).clamp_min(0)
            room = (room - offered).clamp_min(0)
            factors.append((tau, u, v))
        plan = sum((-tau * squares).exp() * u * v for tau, u, v in factors)
    return (plan * all_squares(x, y).clamp_min(1e-30).sqrt()).sum((1, 2))


def _in_words(what: str, batch: int, size: int) -> str:
    return f"{what}: {batch} pair{'s' * (batch > 1)} of {size:,} points"


def _original() -> Function:
    """The gist's kernels, if a module on the path wraps them: see docs/performance.md."""
    return import_module("original_kernels").approx_emd


def _workload(sizes: tuple[int, int, int], kind: str = "", headline: bool = False) -> Workload:
    peers = {"PyTorch": Peer(lambda: _plain), "original": Peer(_original)}
    if headline:
        peers[COMPILED] = compiled(_fusable)
    return Workload(
        "x".join(map(str, sizes)) + kind,
        partial(KINDS[kind], *sizes),
        torch.float32,
        matchops.approx_emd,
        peers if sizes[0] * sizes[1] * sizes[2] < _MAX_PAIRS else {},
        _in_words("Approximate Earth Mover's", *sizes[:2]) if headline else "",
    )


def approx_emd() -> Iterator[Workload]:
    for sizes in (32, 2048, 2048), (1, 2048, 2048), (8, 8192, 8192), (128, 512, 512):
        yield _workload(sizes, headline=True)
    for kind in " cube", " apart":
        yield _workload((32, 2048, 2048), kind)
    for sizes in (16, 3000, 1000), (1024, 100, 100), (1, 200_000, 200_000):
        yield _workload(sizes)


def _scipy() -> Function:
    """The optimum, on one core."""
    solve = import_module("scipy.optimize").linear_sum_assignment

    def total(x: Tensor, y: Tensor) -> Tensor:
        table = torch.cdist(x.double(), y.double()).cpu()
        return table[solve(table)].sum().to(x)

    return lambda x, y: torch.stack(list(map(total, x, y)))


def _assignment() -> Function:
    """The optimum, from a table of all pairs."""
    solve = import_module("torch_linear_assignment").batch_linear_assignment

    def totals(x: Tensor, y: Tensor) -> Tensor:
        table = torch.cdist(x, y)
        return table.gather(2, solve(table)[..., None]).sum((1, 2))

    return totals


def emd() -> Iterator[Workload]:
    def workload(batch: int, size: int, kind: str = "", **options: Any) -> Workload:
        words = [f"{batch}x{size}x{size} emd{kind}", *(f"{k}={v}" for k, v in options.items())]
        usual = size == 2048 and not kind and not options
        peers = {"assignment": Peer(_assignment, forward_only=True)} if usual else {}
        if usual and batch == 1:  # it would take minutes for a batch
            peers["SciPy"] = Peer(_scipy, forward_only=True)
        return Workload(
            " ".join(words),
            partial(KINDS[kind], batch, size, size),
            torch.float32,
            partial(matchops.emd, **options),
            peers,
            on_cpu=usual or (batch == 1 and size <= 16384),
        )

    yield from (workload(32, 2048), workload(1, 2048))
    for kind in " identical", " duplicates", " lattice", " clusters", " one point", " decoder":
        yield workload(32, 2048, kind)
    yield from (workload(32, 2048, squared=True), workload(32, 2048, tolerance=0.001))
    yield from (workload(512, 512), workload(8, 8192), workload(1, 16384), workload(1, 131072))
    shapes = " cube", " outlier", " line", " helix", " arc", " rod", " plane", " moved lattice"
    for kind in *shapes, " unequal clusters", " magnitudes", " decoder", " apart":
        yield from (workload(1, 2048, kind), workload(1, 16384, kind))
    for kind in " cube", " line", " arc", " rod":
        yield workload(1, 16384, kind, squared=True)


def _cdist(x: Tensor, y: Tensor) -> Tensor:
    """With matrix products, and so inaccurate far from the origin. A sample at a time is faster."""
    with torch.no_grad():
        tables = (torch.cdist(a, b) for a, b in zip(x, y, strict=True))
        found = zip(*((table.argmin(1), table.argmin(0)) for table in tables), strict=True)
    return _matched(x, y, *map(torch.stack, found))


def _all_pairs(x: Tensor, y: Tensor) -> Tensor:
    """For the compiler, which stores no table."""
    with torch.no_grad():
        found = all_squares(x, y).argmin(2), all_squares(y, x).argmin(2)
    return _matched(x, y, *found)


def _matched(x: Tensor, y: Tensor, *found: Tensor) -> Tensor:
    there, back = (
        (ours - theirs.take_along_dim(index[..., None], 1)).square().sum(2).mean(1)
        for ours, theirs, index in zip((x, y), (y, x), found, strict=True)
    )
    return there + back


def _chamferdist() -> Function:
    knn = import_module("chamferdist.chamfer").knn_points
    return lambda x, y: knn(x, y).dists.mean((1, 2)) + knn(y, x).dists.mean((1, 2))


def scipy_neighbours() -> Callable[[Tensor, Tensor, int], Tensor]:
    """SciPy's trees are built on one core, and searched with as many threads as torch has."""
    tree = import_module("scipy.spatial").KDTree

    def search(x: Tensor, y: Tensor, k: int) -> Tensor:
        pairs = zip(x.detach().cpu(), y.detach().cpu(), strict=True)
        found = (tree(b).query(a, k, workers=torch.get_num_threads())[1] for a, b in pairs)
        return torch.stack(list(map(torch.from_numpy, found))).to(x.device)

    return search


def _kd_tree() -> Function:
    search = scipy_neighbours()
    return lambda x, y: _matched(x, y, search(x, y, 1), search(y, x, 1))


def bvh_squares(k: int) -> Function:
    """cupy-knn's squared distances, a sample at a time and with the time to build its tree."""
    as_cupy = import_module("cupy").from_dlpack
    tree = import_module("cupy_knn").LBVHIndex(
        leaf_size=32, compact=True, shrink_to_fit=True, sort_queries=True
    )
    tree.build(as_cupy(torch.rand(100, 3, device="cuda")))
    tree.prepare_knn_default(k)

    def one(x: Tensor, y: Tensor) -> Tensor:
        tree.build(as_cupy(y))
        return torch.from_dlpack(tree.query_knn(as_cupy(x))[1])  # type: ignore[attr-defined]

    return lambda x, y: torch.stack(list(map(one, x, y)))


def _bvh() -> Function:
    squares = bvh_squares(1)
    return lambda x, y: squares(x, y).mean((1, 2)) + squares(y, x).mean((1, 2))


def chamfer() -> Iterator[Workload]:
    def workload(sizes: tuple[int, int, int], kind: str = "", headline: bool = False) -> Workload:
        peers = {"PyTorch": Peer(lambda: _cdist)} if sizes[1] * sizes[2] < _MAX_PAIRS else {}
        if sizes[1] < 10**6:
            peers["chamferdist"] = Peer(_chamferdist)
        if sizes[1] > 10**5:
            peers["cupy-knn"] = Peer(_bvh, forward_only=True)
        if headline:
            peers |= {"SciPy": Peer(_kd_tree), COMPILED: compiled(_all_pairs)}
        words = _in_words("Chamfer distance", *sizes[:2]) if headline else ""
        label, inputs = f"{'x'.join(map(str, sizes))} chamfer{kind}", partial(KINDS[kind], *sizes)
        return Workload(label, inputs, torch.float32, matchops.chamfer, peers, words)

    for sizes in (32, 2048, 2048), (8, 16384, 16384):
        yield workload(sizes, headline=True)
    for kind in " cube", " apart", " one point", " duplicates", " clusters":
        yield workload((8, 16384, 16384), kind)
    for sizes in (1, 2048, 2048), (16, 3000, 1000), (128, 100, 100), (1, 200_000, 200_000):
        yield workload(sizes)
    yield workload((1, 120_000, 120_000), " lidar")
    yield workload((1, 200_000, 200_000), " outlier")
    yield workload((1, 2_000_000, 2_000_000))
