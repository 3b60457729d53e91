"""The workloads of correlation around coordinates, and their peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

import matchops

from .fields import pixels, smooth_flow
from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled

_LOOKUPS = 12


def _disparity(size: tuple[int, ...]) -> Tensor:
    """That of a real scene, with its edges, as a flow to the left in pixels of ``size``."""
    known = torch.tensor(import_module("skimage.data").stereo_motorcycle()[2]).nan_to_num(0, 0, 0)
    disparity = interpolate(known[None, None], size)[0, 0] * size[1] / known.shape[1]
    return torch.stack([-disparity, torch.zeros_like(disparity)])


@dataclass(frozen=True)
class _Case:
    """With a radius it is RoMa's lookup, in which only ``first`` learns. Without, it is RAFT's."""

    shape: tuple[int, int, int, int]
    radius: int | None = None
    dtype: str = "f32"
    flow: str = "smooth"  # or "edges", "random" or "colliding"

    def __str__(self) -> str:
        kind = f"raft x{_LOOKUPS}" if self.radius is None else f"r{self.radius}"
        flow = "" if self.flow == "smooth" else f" {self.flow}"
        return f"{'x'.join(map(str, self.shape))} {kind}{flow} {self.dtype}"

    def coords(self) -> Tensor:
        batch, size = self.shape[0], self.shape[2:]
        noise, lengths = torch.rand(batch, 2, *size), torch.tensor(size[::-1])[:, None, None]
        if self.flow == "random":
            return noise * (lengths - 1)
        if self.flow == "colliding":
            return noise + lengths // 2
        flow = (
            smooth_flow(batch, size, 4) if self.flow == "smooth" else _disparity(size) + noise / 2
        )
        return pixels(size).flip(0) + flow

    def inputs(self) -> list[Tensor]:
        count = _LOOKUPS if self.radius is None else 1
        return [*(torch.randn(self.shape) for _ in "ab"), *(self.coords() for _ in range(count))]

    def workload(self) -> Workload:
        if self.radius is None:
            function = _summed(matchops.compat.raft.CorrBlock)
            peers = {"all-pairs": Peer(_all_pairs), "localcorr": Peer(_localcorr)}
            best = Peer(partial(_all_pairs, torch.compile))
        else:
            scale = self.shape[1] ** -0.5
            function = partial(matchops.correlation_lookup, radius=self.radius, scale=scale)
            plain = partial(_sampled, radius=self.radius)
            peers = {
                "PyTorch": Peer(lambda: plain),
                "fused": Peer(partial(_fused, self.radius), _normalised),
            }
            best = compiled(partial(_sampled_at_once, radius=self.radius))
        if self in _HEADLINE:
            peers[COMPILED] = best
        return Workload(
            str(self),
            self.inputs,
            DTYPES[self.dtype],
            function,
            peers,
            headline=_HEADLINE.get(self, ""),
            channels_first=True,
            features=2,
            learned=2 if self.radius is None else 1,
            calls=_LOOKUPS if self.radius is None else 1,
            bare=_unsummed if self.radius is None else None,
        )


def _unsummed(first: Tensor, second: Tensor, *steps: Tensor) -> None:
    block = matchops.compat.raft.CorrBlock(first, second)
    for coords in steps:
        block(coords)


def _summed(block: Callable[[Tensor, Tensor], Function]) -> Function:
    def function(first: Tensor, second: Tensor, *steps: Tensor) -> Any:
        return sum(map(block(first, second), steps))

    return function


def _all_pairs(wrap: Callable[[Any], Any] = lambda method: method) -> Function:
    """``wrap`` may compile the block's two methods."""
    torch.compiler.reset()
    raft = import_module("torchvision.models.optical_flow.raft").CorrBlock
    build, index = wrap(raft.build_pyramid), wrap(raft.index_pyramid)

    def block(first: Tensor, second: Tensor) -> Function:
        built = raft(num_levels=4, radius=4)
        build(built, first.float(), second.float())
        return partial(index, built)

    return _summed(block)


def _localcorr() -> Function:
    return _summed(import_module("localcorr").get_localcorr_block)


def _normalised(first: Tensor, second: Tensor, coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        first,
        second,
        (2 * coords + 1) / coords.new_tensor(second.shape[:1:-1])[:, None, None] - 1,
    )


def _fused(radius: int) -> Function:
    """See docs/performance.md for this module."""
    function = import_module("roma_correlation").local_correlation
    return lambda first, second, warp: function(first, second, radius, warp, use_custom_corr=True)


def _sampled_at_once(first: Tensor, second: Tensor, coords: Tensor, radius: int) -> Tensor:
    """The compiler fuses the samples into their sum, and so never stores them."""
    window = (pixels((2 * radius + 1,) * 2, coords.device).flip(0) - radius).flatten(1).T[:, None]
    grid = (2 * (coords.flatten(2).mT[:, None] + window) + 1) / coords.new_tensor(
        second.shape[:1:-1]
    ) - 1
    samples = grid_sample(second.to(grid.dtype), grid, align_corners=False)
    return ((first.flatten(2)[:, :, None] * samples).sum(1) * first.shape[1] ** -0.5).to(
        first.dtype
    )


def _sampled(first: Tensor, second: Tensor, coords: Tensor, radius: int) -> Tensor:
    """A sample at a time, as RoMa does it."""
    samples = zip(first.split(1), second.split(1), coords.split(1), strict=True)
    return torch.cat([_sampled_at_once(*sample, radius) for sample in samples])


_ROMA = [_Case((8, 512, 40, 40), 7), _Case((8, 512, 70, 70), 3), _Case((8, 256, 140, 140), 2)]
_RAFT = [_Case((6, 256, 46, 62)), _Case((1, 256, 135, 240))]
_HEADLINE = {
    **{
        replace(case, dtype=dtype): f"Lookup around a flow: RoMa at {case.shape[2]}x{case.shape[3]}"
        for case in _ROMA
        for dtype in DTYPES
    },
    _RAFT[0]: "12 lookups in a pyramid: RAFT's training crops",
    _RAFT[1]: "12 lookups in a pyramid: RAFT in full HD",
}
_AROUND = [
    *(
        replace(case, flow=flow)
        for case in (_ROMA[2], _RAFT[1])
        for flow in ("edges", "random", "colliding")
    ),
    _Case((1, 96, 123, 187), 4),
    _Case((4, 64, 210, 280), 1, "f16"),
    _Case((2, 128, 55, 128), dtype="f16"),
]


def workloads() -> Iterator[Workload]:
    return (case.workload() for case in (*_HEADLINE, *_AROUND))
