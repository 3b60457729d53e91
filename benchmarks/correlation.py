"""The workloads of local correlation, and its peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

import matchops

from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled, normal


@dataclass(frozen=True)
class _Case:
    shape: tuple[int, int, int, int]
    patch: int | tuple[int, int] = 9
    patch_dilation: int = 1
    kernel: int = 1
    stride: int = 1

    def __str__(self) -> str:
        patch = self.patch if isinstance(self.patch, int) else "{}x{}".format(*self.patch)
        stride = f"s{self.stride}" if self.stride > 1 else ""
        size = "x".join(map(str, self.shape))
        return f"{size} p{patch}d{self.patch_dilation}k{self.kernel}{stride}"

    def bind(self, function: Function) -> Function:
        return partial(
            function,
            patch_size=self.patch,
            kernel_size=self.kernel,
            stride=self.stride,
            padding=self.kernel // 2,
            patch_dilation=self.patch_dilation,
            scale=1 / self.shape[1],
        )


_HEADLINE = {
    _Case((8, 32, 96, 112)): "Correlation, 9x9: PWC-Net's finest level",
    _Case((8, 96, 24, 28)): "Correlation, 9x9: a coarse level",
    _Case((8, 256, 64, 64)): "Correlation, 9x9: 256 channels",
    _Case((8, 256, 48, 64), 21, 2): "Correlation, 21x21: FlowNetC",
    _Case((4, 64, 96, 96), kernel=3): "Correlation, 9x9, of 3x3 blocks",
}

_AROUND = [
    _Case((8, 32, 95, 111)),
    _Case((8, 196, 47, 78)),
    _Case((1, 64, 96, 112)),
    _Case((8, 64, 96, 128), 3),
    _Case((8, 128, 48, 64), 7),
    _Case((4, 128, 48, 64), 13),
    _Case((8, 128, 64, 64), 9, 2),
    _Case((8, 64, 96, 128), 7, 2, stride=2),
    _Case((8, 64, 96, 128), 9, stride=2),
    _Case((4, 64, 96, 192), (1, 81)),
    _Case((1, 25, 500, 741), (1, 65), kernel=5),
]


def _sampler(case: _Case) -> Function:
    sample = import_module("spatial_correlation_sampler").spatial_correlation_sample
    options = case.kernel, case.patch, case.stride, case.kernel // 2, 1, case.patch_dilation
    return lambda a, b: sample(a, b, *options).flatten(1, 2) / case.shape[1]


def _localcorr(case: _Case) -> Function:
    sample = import_module("localcorr").get_localcorr_sampler(
        patch_size=case.patch, dilation_patch=case.patch_dilation, corr_mode="localcorr_triton"
    )
    return lambda a, b: sample(a, b).flatten(1, 2) / case.shape[1]


def _unfolded(first: Tensor, second: Tensor, patch: int, step: int) -> Tensor:
    """One broadcast product, which the compiler fuses into a single reduction."""
    height, width = first.shape[2:]
    windows = pad(second, [patch // 2 * step] * 4).unfold(2, height, step).unfold(3, width, step)
    return (first[:, :, None, None] * windows).mean(1).flatten(1, 2)


def _sliced(first: Tensor, second: Tensor, patch: int, step: int) -> Tensor:
    """A product for each shift. Compiled, its backward can be the faster."""
    height, width = first.shape[2:]
    padded, starts = pad(second, [patch // 2 * step] * 4), range(0, patch * step, step)
    shifts = [padded[..., y : y + height, x : x + width] for y in starts for x in starts]
    return torch.stack([(first * shifted).mean(1) for shifted in shifts], 1)


def _original() -> Function:
    """PWC-Net's CuPy kernels, if a module on the path wraps them: see docs/performance.md."""
    return import_module("original_kernels").local_correlation


def _formula(form: Callable[..., Tensor], case: _Case) -> Function:
    def function(first: Tensor, second: Tensor) -> Tensor:
        volume, k = form(first, second, case.patch, case.patch_dilation), case.kernel
        return avg_pool2d(volume, k, 1, k // 2, divisor_override=1) if k > 1 else volume

    return function


def _peers(case: _Case, dtype: torch.dtype) -> dict[str, Peer]:
    plain = case.bind(matchops.reference.correlation)
    peers = {"PyTorch": Peer(lambda: plain), "sampler": Peer(partial(_sampler, case))}
    if case == _Case(case.shape) and dtype == torch.float32:
        peers["CuPy"] = Peer(_original)
    if isinstance(case.patch, int) and case.kernel == case.stride == 1:
        peers["localcorr"] = Peer(partial(_localcorr, case))
    if case in _HEADLINE:
        peers[COMPILED] = compiled(_formula(_unfolded, case))
        if case.patch == 9:  # the time to compile grows with the number of slices
            peers[f"{COMPILED} slices"] = compiled(_formula(_sliced, case))
    return peers


def _transpose(case: _Case, name: str) -> Workload:
    batch, channels, height, width = case.shape
    assert isinstance(case.patch, int)
    options: dict[str, Any] = {
        "patch_size": case.patch,
        "patch_dilation": case.patch_dilation,
        "scale": 1 / channels,
    }
    return Workload(
        f"{case} {name} transpose",
        normal((batch, case.patch**2, height, width), case.shape),
        DTYPES[name],
        partial(matchops.correlation_transpose, **options),
        {"PyTorch": Peer(lambda: partial(matchops.reference.correlation_transpose, **options))},
        channels_first=True,
    )


def workloads() -> Iterator[Workload]:
    for case in *_HEADLINE, *_AROUND:
        for name, dtype in DTYPES.items():
            yield Workload(
                f"{case} {name}",
                normal(case.shape, case.shape),
                dtype,
                case.bind(matchops.correlation),
                _peers(case, dtype),
                headline=_HEADLINE.get(case, ""),
                channels_first=True,
            )
    for case in _HEADLINE:
        if case.kernel == 1:
            yield from (_transpose(case, name) for name in DTYPES)
