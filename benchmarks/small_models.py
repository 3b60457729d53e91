"""Networks of our own, for the operators whose usual models come in no package. Each has the sizes
that a published model gives those operators, and plain layers around them."""

from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def _convolutions(*widths: int, dims: int = 2, stride: int = 1) -> nn.Sequential:
    """Each with a kernel of 3, batch norm and a ReLU. Only the first has the stride."""
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    layers = nn.Sequential()
    for before, after in pairwise(widths):
        step = 1 if layers else stride
        layers.extend([conv(before, after, 3, step, 1, bias=False), norm(after), nn.ReLU(True)])
    return layers


class Stereo(nn.Module):
    """GwcNet's volume, of 320 channels in 40 groups at a quarter of the size, under four 3-D
    convolutions and a soft argmax."""

    def __init__(self, build_volume: Callable[[Tensor, Tensor, int, int], Tensor]) -> None:
        super().__init__()
        self.build_volume = build_volume
        self.features = _convolutions(3, 32, 32, stride=2) + _convolutions(
            32, 64, 128, 320, stride=2
        )
        self.aggregate = _convolutions(40, 32, 32, 32, dims=3).append(nn.Conv3d(32, 1, 3, 1, 1))

    def forward(self, left: Tensor, right: Tensor) -> list[Tensor]:
        volume = self.build_volume(self.features(left), self.features(right), 48, 40)
        shares = self.aggregate(volume)[:, 0].softmax(1)
        return [(shares * torch.arange(48, device=left.device)[:, None, None]).sum(1)]


class PointNet(nn.Module):
    """VoteNet's backbone: four layers of PointNet++ down, and two up. ``layers`` is the module that
    has them. The original's kernels take only float32, so they get that."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            layers.PointnetSAModule(widths, *sizes)
            for widths, *sizes in [
                ([0, 64, 64, 128], 2048, 0.1, 64),
                ([128, 128, 128, 256], 1024, 0.2, 32),
                ([256, 128, 128, 256], 512, 0.4, 16),
                ([256, 128, 128, 256], 256, 0.6, 16),
            ]
        )
        self.up = nn.ModuleList(layers.PointnetFPModule([512, 256, 256]) for _ in range(2))

    def forward(self, points: Tensor) -> list[Tensor]:
        levels: list[tuple[Tensor, Any]] = [(points, None)]
        for layer in self.down:
            centres, features = layer(*levels[-1])
            levels.append((centres, features.float()))
        known, features = levels.pop()
        for layer in self.up:
            centres, own = levels.pop()
            known, features = centres, layer(centres, known, own, features).float()
        return [features]


class Alignment(nn.Module):
    """BasicVSR++'s alignment at half the size: torchvision's deformable convolution of two maps of
    64 channels in 16 groups, and six plain layers, four times over."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _convolutions(3, 64, 64, stride=2)
        self.predict = _convolutions(128, 64, 64, 64).append(nn.Conv2d(64, 16 * 27, 3, 1, 1))
        self.align = import_module("torchvision.ops").DeformConv2d(128, 64, 3, padding=1)
        self.refine = _convolutions(64, 64, 64)

    def forward(self, first: Tensor, second: Tensor) -> list[Tensor]:
        state, other = self.features(first), self.features(second)
        for _ in range(4):
            both = torch.cat([state, other], 1)
            offset, logits = self.predict(both).split([16 * 18, 16 * 9], 1)
            state = state + self.refine(self.align(both, 4 * offset.tanh(), logits.sigmoid()))
        return [state]
