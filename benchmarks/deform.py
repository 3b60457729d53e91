"""The workloads of deformable sampling, and its peers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from matchops.compat import deformops

from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled, in_float32

_SPREAD = 1.5


@dataclass(frozen=True)
class _Case:
    shape: tuple[int, int, int, int]
    groups: int
    offsets: float | Literal["random", "colliding"] = _SPREAD  # a standard deviation in pixels
    kernel: int = 3
    stride: int = 1

    def __str__(self) -> str:
        words = ["x".join(map(str, self.shape)), f"g{self.groups}"]
        words += [f"k{self.kernel}"] * (self.kernel != 3) + [f"s{self.stride}"] * (self.stride > 1)
        if self.offsets != _SPREAD:
            words.append(self.offsets if isinstance(self.offsets, str) else f"sd{self.offsets}")
        return " ".join(words)

    def arguments(self) -> tuple[float, ...]:
        """As DCNv4 takes them, up to ``im2col_step``."""
        pairs = [size for size in (self.kernel, self.stride, self.kernel // 2, 1) for _ in "hw"]
        return *pairs, self.groups, self.shape[3] // self.groups, 1.0

    def grid(self, device: torch.device | None = None) -> Tensor:
        """``[Ho, Wo, 1, K, 2]``: where the points are with no offset."""
        rows, columns = (torch.arange(0, n, self.stride, device=device) for n in self.shape[1:3])
        taps = torch.arange(self.kernel, device=device) - self.kernel // 2
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        return cells[:, :, None, None] + torch.cartesian_prod(taps, taps)

    def inputs(self) -> tuple[Tensor, Tensor]:
        grid, (batch, height, width, _) = self.grid(), self.shape
        each = batch, *grid.shape[:2], self.groups, self.kernel**2
        if self.offsets == "random":
            offset = torch.rand(*each, 2) * torch.tensor([width, height]) - grid
        elif self.offsets == "colliding":
            offset = 0.25 + 0.5 * torch.rand(*each, 2) + torch.tensor([width, height]) // 2 - grid
        else:
            offset = self.offsets * torch.randn(*each, 2)
        packed = torch.cat([offset.flatten(4), torch.randn(each)], -1).flatten(3)
        return torch.randn(self.shape), pad(packed, (0, -packed.shape[3] % 8))

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        points = self.kernel**2
        groups = packed[..., : 3 * points * self.groups].unflatten(3, (self.groups, -1))
        return groups[..., : 2 * points].unflatten(4, (points, 2)), groups[..., 2 * points :]

    def plain(self, value: Tensor, packed: Tensor) -> Tensor:
        """Several times faster than ``matchops.reference``, but it rounds the positions."""
        offset, weight = self.unpack(packed)
        size = torch.tensor(self.shape[2:0:-1], device=value.device)
        grid = ((2 * (self.grid(value.device) + offset) + 1) / size - 1).movedim(3, 1)
        images = value.unflatten(3, (self.groups, -1)).permute(0, 3, 4, 1, 2).flatten(0, 1)
        samples = grid_sample(images, grid.flatten(0, 1).flatten(1, 2), align_corners=False)
        out = (samples * weight.movedim(3, 1).flatten(0, 1).flatten(1, 2)[:, None]).sum(3)
        return out.view(len(value), -1, *packed.shape[1:3]).permute(0, 2, 3, 1)

    def dcnv4(self) -> Function:
        apply = import_module("DCNv4").DCNv4Function.apply
        return lambda value, packed: apply(value, packed, *self.arguments(), 256, False)

    def triton(self) -> Function:
        import_module("deformops.backends.triton.attn_query_tiled")
        space = import_module("deformops.backends.triton._attn_bridge").OP_NAMESPACE
        forward = getattr(torch.ops, space).attn_query_tiled_forward
        return lambda value, points: forward(value, points, *self.arguments(), False)

    def interleave(self, value: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
        """deformops 3 keeps each point's offset and weight together."""
        offset, weight = self.unpack(packed)
        return value, torch.cat([offset, weight[..., None]], -1).flatten(3)

    def workload(self, dtype: str) -> Workload:
        peers = {"DCNv4": Peer(self.dcnv4), "deformops": Peer(self.triton, self.interleave)}
        if dtype == "f32" and self.offsets == _SPREAD:
            peers = {"PyTorch": Peer(lambda: self.plain), **peers}
        if self in _HEADLINE:
            peers[COMPILED] = compiled(in_float32(self.plain))
        forward: Function = deformops.forward
        arguments = *self.arguments(), 256
        return Workload(
            f"{self} {dtype}",
            self.inputs,
            DTYPES[dtype],
            lambda value, packed: forward(value, packed, *arguments),
            peers,
            headline=_HEADLINE.get(self, ""),
        )


_FIRST_STAGE = _Case((64, 56, 56, 128), 4)
_HEADLINE = {
    _FIRST_STAGE: "Deformable sampling: 56x56 maps",
    _Case((64, 14, 14, 512), 16): "Deformable sampling: 14x14 maps",
    _Case((2, 200, 320, 128), 8): "Deformable sampling: 200x320 maps",
}

_AROUND = [
    *(replace(case, offsets=offsets) for offsets in (0, 8) for case in _HEADLINE),
    replace(_FIRST_STAGE, offsets="random"),
    _Case((2, 200, 320, 128), 8, "random"),
    replace(_FIRST_STAGE, offsets="colliding"),
    _Case((1, 101, 167, 256), 16),
    _Case((32, 28, 28, 256), 4),
    _Case((64, 7, 7, 512), 32),
    _Case((16, 56, 56, 128), 4, kernel=5),
    _Case((32, 56, 56, 128), 4, stride=2),
]


def workloads() -> Iterator[Workload]:
    return (case.workload(dtype) for case in (*_HEADLINE, *_AROUND) for dtype in DTYPES)
