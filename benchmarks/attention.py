"""The workloads of deformable attention, and its peers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

import matchops

from .fields import pixels
from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled, in_float32

_POINTS = 4


@dataclass(frozen=True)
class _Case:
    """Points lie around their query with a standard deviation of two cells of each level."""

    batch: int
    levels: tuple[tuple[int, int], ...]
    queries: int | None = None  # so many at random places, or one at each cell
    heads: int = 8
    depth: int = 32
    kind: str = ""  # or "random", "colliding", or "tensor" for shapes on the device

    def cells(self) -> int:
        return sum(height * width for height, width in self.levels)

    def __str__(self) -> str:
        words = [f"{self.batch}x{self.cells()}x{self.queries or self.cells()}"]
        words += [f"m{self.heads}d{self.depth}"] * ((self.heads, self.depth) != (8, 32))
        return " ".join([*words, "attn", self.kind]).strip()

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        sizes = torch.tensor(self.levels)
        own = [(pixels(size).flatten(1).T + 0.5) / torch.tensor(size) for size in self.levels]
        centres = torch.cat(own).flip(1) if self.queries is None else torch.rand(self.queries, 2)
        each = self.batch, len(centres), self.heads, len(sizes), _POINTS
        location = centres[:, None, None, None] + 2 * torch.randn(*each, 2) / sizes.flip(1)[:, None]
        if self.kind == "random":
            location = torch.rand_like(location)
        elif self.kind == "colliding":
            location = 0.5 + 1e-3 * torch.rand_like(location)
        value = torch.randn(self.batch, self.cells(), self.heads, self.depth)
        return value, location, torch.randn(each)

    def plain(self, value: Tensor, location: Tensor, logits: Tensor) -> Tensor:
        """As detection libraries do it where their kernel has not been compiled."""
        maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in self.levels], 2)
        grids = (2 * location - 1).transpose(1, 2).flatten(0, 1).unbind(2)
        samples = [
            grid_sample(cells.unflatten(2, size), grid, align_corners=False)
            for cells, size, grid in zip(maps, self.levels, grids, strict=True)
        ]
        weight = logits.flatten(3).softmax(3).transpose(1, 2).flatten(0, 1)[:, None]
        return (torch.cat(samples, 3) * weight).sum(3).view(len(value), -1, logits.shape[1]).mT

    def shapes(self) -> tuple[Tensor, Tensor]:
        shapes = torch.tensor(self.levels, device="cuda" if torch.cuda.is_available() else "cpu")
        return shapes, pad(shapes.prod(1).cumsum(0), (1, 0))[:-1]

    def triton(self) -> Function:
        run, shapes = import_module("deformops.backends.triton.msda").msda_triton, self.shapes()
        return lambda value, location, logits: run(
            value, *shapes, location, logits.flatten(3).softmax(3).view_as(logits), fp32acc=False
        )

    def flash(self) -> Function:
        apply, shapes = import_module("DCNv4").FlashDeformAttnFunction.apply, self.shapes()
        return lambda value, packed: apply(value, *shapes, packed, 64, _POINTS)

    def workload(self, dtype: str) -> Workload:
        peers = {"deformops": Peer(self.triton), "flash": Peer(self.flash, _packed)}
        if dtype == "f32" and not self.kind:
            peers = {"PyTorch": Peer(lambda: self.plain), **peers}
        if self in _HEADLINE:
            peers[COMPILED] = compiled(in_float32(self.plain))
        levels = self.shapes()[0] if self.kind == "tensor" else self.levels
        return Workload(
            f"{self} {dtype}",
            self.inputs,
            DTYPES[dtype],
            lambda value, x, w: matchops.deform_attention(value, levels, x, w, softmax=True),
            peers,
            headline=_HEADLINE.get(self, ""),
        )


def _packed(value: Tensor, location: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return value, torch.cat([location.flatten(3), logits.flatten(3)], 3)


_ENCODER = _Case(2, ((100, 167), (50, 84), (25, 42), (13, 21)))
_HEADLINE = {
    _ENCODER: "Deformable attention: an encoder",
    _Case(16, ((80, 80), (40, 40), (20, 20)), 300): "Deformable attention: a decoder",
}

_AROUND = [
    *(replace(case, kind="tensor") for case in _HEADLINE),
    *(replace(_ENCODER, kind=kind) for kind in ("random", "colliding")),
    replace(_ENCODER, queries=900),
    _Case(1, ((32, 64), (64, 128), (128, 256))),
    _Case(4, ((61, 93), (31, 47), (16, 24)), heads=6, depth=64),
]


def workloads() -> Iterator[Workload]:
    return (case.workload(dtype) for case in (*_HEADLINE, *_AROUND) for dtype in DTYPES)
