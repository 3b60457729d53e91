"""The workloads of forward warping, and its peers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

import matchops

from .fields import pixels, smooth_flow
from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled


@dataclass(frozen=True)
class _Case:
    """A volume is warped as DSR-Net does it, and an image as softsplat does."""

    shape: tuple[int, ...]
    mode: Literal["mean", "softmax"]
    flow: Literal["smooth", "random", "colliding"] = "smooth"
    dtype: str = "f32"

    def __str__(self) -> str:
        flow = "" if self.flow == "smooth" else f" {self.flow}"
        return f"{'x'.join(map(str, self.shape))} {self.mode}{flow} {self.dtype}"

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        batch, size = self.shape[0], self.shape[2:]
        cells, each = pixels(size), (batch, len(size), *size)
        lengths = torch.tensor(size).view(-1, *[1] * len(size))
        if self.flow == "random":
            flow = torch.rand(each) * (lengths - 1) - cells
        elif self.flow == "colliding":
            flow = torch.rand(each) / 2 + 0.25 + lengths // 2 - cells
        else:
            flow = smooth_flow(batch, size, 8 if len(size) == 2 else 3)
        if len(size) == 2:
            return torch.randn(self.shape), flow.flip(1), torch.randn(batch, 1, *size)
        # The original is wrong below the low borders.
        flow = (cells + flow).clamp_min(0) - cells
        return torch.randn(self.shape), flow, torch.rand(batch, 1, *size)

    def plain(self, value: Tensor, flow: Tensor, weight: Tensor) -> Tensor:
        """Faster than ``matchops.reference``, but with rounded positions and a plain exp."""
        size = self.shape[2:]
        at = (pixels(size, flow.device) + (flow.flip(1) if len(size) == 2 else flow)).flatten(2)
        weight = weight.exp() if self.mode == "softmax" else weight
        parts = torch.cat([value * weight, weight], 1).flatten(2)
        sums, low = torch.zeros_like(parts), at.detach().floor()
        lengths = torch.tensor(size, device=flow.device)[:, None]
        strides = lengths.new_tensor([math.prod(size[axis + 1 :]) for axis in range(len(size))])
        for corner in product((0, 1), repeat=len(size)):
            cell = low.long() + lengths.new_tensor(corner)[:, None]
            there = ((cell >= 0) & (cell < lengths)).all(1, keepdim=True)
            share = math.prod((1 - (at - cell).abs()).split(1, 1), start=there)
            index = (cell * strides[:, None]).sum(1, keepdim=True) * there
            sums.scatter_add_(2, index.expand_as(parts), parts * share)
        divisor = sums[:, -1:].clamp_min(1e-3 if self.mode == "mean" else 1e-15)
        return (sums[:, :-1] / divisor).view(self.shape)

    def original(self) -> Function:
        """See docs/performance.md for these two modules."""
        if self.mode == "softmax":
            splat = import_module("softsplat").FunctionSoftsplat
            return lambda value, flow, weight: splat(value, flow, weight, "softmax")
        warp = import_module("original_kernels").forward_warp_3d
        return lambda value, flow, weight: warp(value, flow, weight[:, 0])

    def workload(self) -> Workload:
        volume = len(self.shape) == 5
        options: dict[str, Any] = {"eps": 1e-3, "indexing": "ij"} if volume else {}
        peers = {"PyTorch": Peer(lambda: self.plain)} if self.flow == "smooth" else {}
        peers["DSR-Net" if volume else "softsplat"] = Peer(self.original, forward_only=volume)
        if self in _HEADLINE:
            peers[COMPILED] = compiled(self.plain)
        return Workload(
            str(self),
            self.inputs,
            DTYPES[self.dtype],
            partial(matchops.splat, mode=self.mode, **options),
            peers if self.dtype == "f32" else {},
            headline=_HEADLINE.get(self, ""),
            channels_first=True,
        )


_VOLUME, _IMAGE = _Case((2, 32, 96, 96, 96), "mean"), _Case((2, 3, 1080, 1920), "softmax")
_HEADLINE = {
    _Case((12, 8, 128, 128, 48), "mean"): "Forward warping: DSR-Net's volumes",
    _VOLUME: "Forward warping: volumes of 32 channels",
    _IMAGE: "Forward warping: full-HD images",
    _Case((8, 64, 256, 448), "softmax"): "Forward warping: maps of 64 channels",
}

_AROUND = [
    *(replace(case, dtype="f16") for case in _HEADLINE),
    *(replace(case, flow="random") for case in (_VOLUME, _IMAGE)),
    *(replace(case, flow="colliding") for case in (_VOLUME, _IMAGE)),
    _Case((1, 1, 161, 193, 157), "mean"),
    _Case((4, 35, 135, 241), "softmax"),
]


def workloads() -> Iterator[Workload]:
    return (case.workload() for case in (*_HEADLINE, *_AROUND))
