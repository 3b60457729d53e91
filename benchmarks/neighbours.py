"""The workloads of the point-cloud neighbourhoods, and their peers."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import matchops

from .cloud_kinds import KINDS, surface
from .clouds import all_squares, bvh_squares, scipy_neighbours
from .race import COMPILED, Function, Peer, Workload, compiled

_MAX_PAIRS = 2**31  # for a peer that stores them


def _subset(kind: str, batch: int, queries: int, size: int) -> tuple[Tensor, Tensor]:
    """The queries are some of the points, as in a point-cloud network."""
    cloud = KINDS[kind](batch, size, size)[1]
    return cloud[:, :queries].clone(), cloud


def _squares_at(x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    neighbours = y[torch.arange(len(y), device=y.device)[:, None, None], index]
    return (x[:, :, None] - neighbours).square().sum(3)


def _from_all_pairs(x: Tensor, y: Tensor, k: int) -> Tensor:
    with torch.no_grad():
        index = all_squares(x, y).topk(k, largest=False).indices
    return _squares_at(x, y, index)


def _knn_peers(batch: int, queries: int, size: int, k: int, headline: bool) -> dict[str, Peer]:
    def pytorch3d() -> Function:
        search = import_module("chamferdist.chamfer").knn_points
        return lambda x, y: search(x, y, K=k).dists

    def scipy() -> Function:
        search = scipy_neighbours()
        return lambda x, y: _squares_at(x, y, search(x, y, k))

    def cdist(x: Tensor, y: Tensor) -> Tensor:
        return torch.cdist(x, y).topk(k, largest=False).values.square()

    peers = {"PyTorch": Peer(lambda: cdist)} if batch * queries * size < _MAX_PAIRS else {}
    if queries * size < 10**11:
        peers["pytorch3d"] = Peer(pytorch3d)
    if size > 10_000:
        peers["cupy-knn"] = Peer(partial(bvh_squares, k), forward_only=True)
    if headline:
        peers |= {"SciPy": Peer(scipy), COMPILED: compiled(partial(_from_all_pairs, k=k))}
    return peers


def knn() -> Iterator[Workload]:
    def workload(sizes: tuple[int, int, int], k: int, kind: str = "", words: str = "") -> Workload:
        return Workload(
            f"{'x'.join(map(str, sizes))} knn k{k}{kind}",
            partial(_subset, kind, *sizes),
            torch.float32,
            lambda x, y: matchops.knn(x, y, k)[0],
            _knn_peers(*sizes, k, bool(words)),
            words and f"{k} nearest neighbours: {words}",
        )

    yield workload((32, 2048, 2048), 16, words="32 clouds of 2,048 points")
    yield workload((64, 512, 8192), 32, words="512 of 8,192 points, 64 times")
    yield workload((4, 40960, 40960), 16)
    yield workload((1, 120_000, 120_000), 16, " lidar")
    yield workload((1, 1_000_000, 1_000_000), 4)
    for kind in " outlier", " duplicates":
        yield workload((4, 40960, 40960), 16, kind)
    yield workload((32, 1024, 1024), 20, " 64 axes")
    yield workload((4, 1024, 8192), 1024)


def ball_query() -> Iterator[Workload]:
    def workload(sizes: tuple[int, int, int], radius: float, k: int) -> Workload:
        def padded(index: Tensor) -> Tensor:
            return index.masked_fill(
                (index == index[..., :1]) & (index.new_ones(k).cumsum(0) > 1), -1
            )

        def pointnet2() -> Function:
            query = import_module("pointnet2_ops.pointnet2_utils").ball_query
            return lambda x, y: query(radius, k, y, x)

        def scipy() -> Function:
            tree = import_module("scipy.spatial").KDTree

            def one(x: Tensor, y: Tensor) -> Tensor:
                hits = tree(y).query_ball_point(
                    x, radius, workers=torch.get_num_threads(), return_sorted=True
                )
                return torch.tensor([[*found, *[-1] * k][:k] for found in hits])

            return lambda x, y: torch.stack(list(map(one, x.cpu(), y.cpu()))).to(x.device)

        peers = {"pointnet2": Peer(pointnet2, finish=padded)}
        if sizes[1] < 10_000:
            peers["SciPy"] = Peer(scipy)
        return Workload(
            f"{'x'.join(map(str, sizes))} ball k{k}" + " of all" * (radius > 1),
            partial(_subset, "", *sizes),
            torch.float32,
            lambda x, y: matchops.ball_query(x, y, radius, k),
            peers,
            learned=0,
            on_cpu=sizes[1] < 10_000,
        )

    yield workload((32, 512, 1024), 0.1, 32)
    yield workload((8, 2048, 20_000), 0.04, 64)
    yield workload((2, 30_000, 120_000), 0.02, 32)
    yield workload((2, 30_000, 120_000), 2, 32)


def _plain_farthest(x: Tensor, count: int) -> Tensor:
    """The loop that projects carry in place of a kernel."""
    clearance, taken = torch.full_like(x[..., 0], torch.inf), [x.new_zeros(len(x), 1).long()]
    for _ in range(count - 1):
        squares = (x - x.take_along_dim(taken[-1][..., None], 1)).square().sum(2)
        clearance = clearance.minimum(squares)
        taken.append(clearance.argmax(1, keepdim=True))
    return torch.cat(taken, 1)


def farthest() -> Iterator[Workload]:
    def workload(batch: int, size: int, count: int, kind: str = "") -> Workload:
        def pointnet2() -> Function:
            sample = import_module("pointnet2_ops.pointnet2_utils").furthest_point_sample
            return lambda x: sample(x, count)

        def torch_fps() -> Function:
            sample = import_module("torch_fps").farthest_point_sampling
            every = torch.ones(batch, size, dtype=torch.bool)
            masks = {"cpu": every, "cuda": every.cuda() if torch.cuda.is_available() else None}
            return lambda x: sample(
                x, masks[x.device.type], count, random_start=False, validate=False
            )

        peers = {"pointnet2": Peer(pointnet2), "torch-fps": Peer(torch_fps)} if size < 10**6 else {}
        if count <= 2048:
            peers["PyTorch"] = Peer(lambda: partial(_plain_farthest, count=count))
        return Workload(
            f"{batch}x{size}x{count} farthest{kind}",
            lambda: KINDS[kind](batch, 1, size)[1:],
            torch.float32,
            lambda x: matchops.farthest_points(x, count),
            peers,
            learned=0,
            on_cpu=size in (2048, 20_000) and not kind,
        )

    for sizes in (32, 2048, 512), (64, 8192, 1024), (8, 20_000, 2048), (2, 120_000, 16384):
        yield workload(*sizes)
    yield workload(1, 1_000_000, 16384)
    yield workload(8, 20_000, 2048, " lidar")


def gather() -> Iterator[Workload]:
    def workload(batch: int, size: int, rows: int, k: int, channels: int, planar: bool) -> Workload:
        def inputs() -> list[Tensor]:
            cloud = surface(batch, size)
            shape = (batch, channels, size) if planar else (batch, size, channels)
            return [torch.randn(shape), matchops.knn(cloud[:, :rows], cloud, k)[1].int()]

        def with_torch(features: Tensor, index: Tensor) -> Tensor:
            if planar:
                return features.gather(2, index.expand(-1, channels, -1))
            return features.gather(1, index.mT.expand(-1, -1, channels))

        def for_torch(features: Tensor, index: Tensor) -> list[Tensor]:
            return [features, index.long().view(batch, 1, -1)]

        peers = {"PyTorch": Peer(lambda: with_torch, for_torch)}
        if planar:
            peers["pointnet2"] = Peer(
                lambda: import_module("pointnet2_ops.pointnet2_utils").grouping_operation
            )
        return Workload(
            f"{batch}x{size}x{rows} gather k{k}c{channels}" + " rows" * (not planar),
            inputs,
            torch.float32,
            matchops.compat.pointnet2.grouping_operation if planar else matchops.gather_points,
            peers,
            features=1,
            learned=1,
            on_cpu=True,
        )

    for planar in True, False:
        yield workload(32, 1024, 512, 32, 128, planar)
        yield workload(8, 20_000, 2048, 64, 32, planar)
