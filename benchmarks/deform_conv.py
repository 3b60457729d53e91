"""The workloads of deformable convolution, and torchvision's."""

from collections.abc import Callable, Iterator
from importlib import import_module

import torch
from torch import Tensor

import matchops

from .fields import pixels, smooth_flow
from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled

_USUAL = [
    ((8, 128, 64, 64), 64, 16, "BasicVSR++'s alignment"),
    ((1, 128, 180, 320), 64, 16, ""),
    ((6, 256, 58, 100), 256, 1, "BEVFormer's backbone"),
    ((16, 64, 128, 128), 64, 1, ""),
]


def _modulated(function: Callable[..., Tensor]) -> Function:
    return lambda input, offset, weight, mask: function(input, offset, weight, padding=1, mask=mask)


def _offsets(batch: int, points: int, size: tuple[int, ...], kind: str) -> Tensor:
    noise = torch.randn(batch, 2 * points, *size)
    if not kind:
        return smooth_flow(batch, size, 2).repeat(1, points, 1, 1) + noise
    lengths = torch.tensor(size).repeat(points)[:, None, None]
    to = lengths * torch.rand_like(noise) if kind == " random" else lengths // 2 + noise / 4
    return to - pixels(size).repeat(points, 1, 1)


def _workload(
    shape: tuple[int, int, int, int],
    outputs: int,
    offset_groups: int,
    words: str = "",
    dtype: str = "f32",
    kind: str = "",
    groups: int = 1,
) -> Workload:
    batch, channels, size, points = shape[0], shape[1], shape[2:], 9 * offset_groups

    def inputs() -> list[Tensor]:
        weight = torch.randn(outputs, channels // groups, 3, 3) / channels
        mask = torch.randn(batch, points, *size).sigmoid()
        return [torch.randn(shape), _offsets(batch, points, size, kind), weight, mask]

    peers = {
        "torchvision": Peer(lambda: _modulated(import_module("torchvision.ops").deform_conv2d))
    }
    if words and dtype == "f32":
        peers[COMPILED] = compiled(_modulated(matchops.reference.deform_conv2d))
    layer = f"o{outputs}g{offset_groups}{f'w{groups}' * (groups > 1)}"
    return Workload(
        f"{'x'.join(map(str, shape))} {layer}{kind} {dtype}",
        inputs,
        DTYPES[dtype],
        _modulated(matchops.deform_conv2d),
        peers,
        words and f"Deformable convolution: {words}",
        channels_first=True,
    )


def workloads() -> Iterator[Workload]:
    for usual in _USUAL:
        for dtype in DTYPES:
            yield _workload(*usual, dtype)
    for kind in " random", " colliding":
        yield _workload((8, 128, 64, 64), 64, 16, kind=kind)
    yield _workload((1, 96, 67, 121), 96, 4)
    yield _workload((2, 512, 25, 42), 512, 1, dtype="f16")
    yield _workload((2, 256, 50, 84), 256, 1, groups=32)
    yield _workload((8, 30, 64, 64), 30, 1)
