"""The point clouds of the workloads."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize


def surface(batch: int, size: int) -> Tensor:
    """Points on randomly stretched, jittered spheres inside the unit cube."""
    radii = 0.2 + 0.3 * torch.rand(batch, 1, 3)
    directions = normalize(torch.randn(batch, size, 3), dim=2)
    return directions * radii + 0.01 * torch.randn(batch, size, 3)


def lidar(batch: int, size: int) -> Tensor:
    """In metres: ground that thins out from 2 to 80, and a wavy wall with a third of the points."""
    angle, spread, height, choice = torch.rand(4, batch, size)
    angle, on_wall = 2 * math.pi * angle, choice < 1 / 3
    distance = torch.where(on_wall, 12 + 6 * (5 * angle).sin(), 2 * 40**spread)
    points = [distance * angle.cos(), distance * angle.sin(), 3 * height * on_wall]
    return torch.stack(points, 2) + 0.02 * torch.randn(batch, size, 3)


def _outlier(batch: int, size: int) -> Tensor:
    return surface(batch, size).index_fill(1, torch.tensor([0]), 1e6)


def _repeated(batch: int, size: int, places: int) -> Tensor:
    return surface(batch, places)[:, torch.arange(size) % places]


def _lattice(batch: int, size: int) -> Tensor:
    return torch.randint(13, (batch, size, 3)) / 12


def _clusters(batch: int, size: int) -> Tensor:
    return surface(batch, size) + 1000 * (torch.arange(size) % 4)[:, None]


def _moved_along(
    batch: int, size: int, curve: Callable[[Tensor], list[Tensor]]
) -> tuple[Tensor, Tensor]:
    """Evenly spaced points, and the same one step further on and shuffled."""
    points = torch.stack(curve(torch.arange(size + 1) / size), 1).repeat(batch, 1, 1)
    return points[:, :-1].contiguous(), points[:, 1 + torch.randperm(size)]


def _arc(batch: int, size: int) -> Tensor:
    angle = torch.rand(batch, size)
    return torch.stack([angle.cos(), angle.sin(), angle / 4], 2)


def _rod(batch: int, size: int, noise: float) -> Tensor:
    return torch.cat([torch.rand(batch, size, 1), noise * torch.randn(batch, size, 2)], 2)


def _moved_lattice(batch: int, size: int) -> tuple[Tensor, Tensor]:
    side, index = math.ceil(size ** (1 / 3)), torch.arange(size)
    points = torch.stack([index % side, index // side % side, index // side**2], 1) / side
    points = points.repeat(batch, 1, 1)
    return points, points[:, torch.randperm(size)] + torch.tensor([1 / side, 0, 0])


def _unequal_clusters(batch: int, size: int) -> Tensor:
    """Three points have left their clusters for the last."""
    cluster = (torch.arange(size) % 4).index_fill(0, torch.arange(3), 3)
    return surface(batch, size) + 1000 * cluster[:, None]


def _magnitudes(batch: int, size: int) -> Tensor:
    return torch.randn(batch, size, 3) * 1e-8 ** torch.rand(batch, size, 1)


# By the end of a workload's label: from (B, N, M), the two clouds.
KINDS: dict[str, Callable[[int, int, int], tuple[Tensor, Tensor]]] = {
    "": lambda b, n, m: (surface(b, n), surface(b, m)),
    " cube": lambda b, n, m: (torch.rand(b, n, 3), torch.rand(b, m, 3)),
    " apart": lambda b, n, m: (surface(b, n), surface(b, m) + 1),
    " identical": lambda b, n, m: (x := surface(b, n), x[:, torch.randperm(n)]),
    " duplicates": lambda b, n, m: (_repeated(b, n, 8), _repeated(b, m, 5)),
    " lattice": lambda b, n, m: (_lattice(b, n), _lattice(b, m)),
    " clusters": lambda b, n, m: (_clusters(b, n), _clusters(b, m)),
    " one point": lambda b, n, m: (torch.zeros(b, n, 3), surface(b, m)),
    " decoder": lambda b, n, m: (0.02 * torch.randn(b, n, 3), surface(b, m)),
    " lidar": lambda b, n, m: (lidar(b, n), lidar(b, m)),
    " outlier": lambda b, n, m: (_outlier(b, n), _outlier(b, m)),
    " line": lambda b, n, _: _moved_along(b, n, lambda t: [t, 0 * t, 0 * t]),
    " helix": lambda b, n, _: _moved_along(b, n, lambda t: [(12 * t).cos(), (12 * t).sin(), t]),
    " arc": lambda b, n, m: (_arc(b, n), _arc(b, m)),
    " rod": lambda b, n, m: (_rod(b, n, 1e-3), _rod(b, m, 1e-3)),
    " plane": lambda b, n, m: (torch.rand(b, n, 2), torch.rand(b, m, 2)),
    " moved lattice": lambda b, n, _: _moved_lattice(b, n),
    " unequal clusters": lambda b, n, m: (_clusters(b, n), _unequal_clusters(b, m)),
    " magnitudes": lambda b, n, m: (_magnitudes(b, n), _magnitudes(b, m)),
    " 64 axes": lambda b, n, m: (torch.randn(b, n, 64), torch.randn(b, m, 64)),
}
