"""The workloads of the stereo operators, and the plain PyTorch that stereo networks carry."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, grid_sample, pad

import matchops

from .fields import smooth_flow
from .race import COMPILED, DTYPES, Function, Peer, Workload, compiled, normal

_RADIUS, _STEPS = 4, 22  # as RAFT-Stereo and IGEV train


def looped(left: Tensor, right: Tensor, count: int, groups: int) -> Tensor:
    batch, _, height, width = left.shape
    volume = left.new_zeros(batch, groups, count, height, width)
    for d in range(min(count, width)):
        products = left[..., d:] * right[..., : width - d]
        volume[:, :, d, :, d:] = products.unflatten(1, (groups, -1)).mean(2)
    return volume


def _unfolded(left: Tensor, right: Tensor, count: int, groups: int) -> Tensor:
    """For the compiler, which stores no products."""
    shifted = pad(right, (count - 1, 0)).unfold(3, left.shape[3], 1).flip(3).transpose(2, 3)
    return (left[:, :, None] * shifted).unflatten(1, (groups, -1)).mean(2)


def _volume(shape: Sequence[int], groups: int, count: int, dtype: str, words: str = "") -> Workload:
    options: dict[str, Any] = {"count": count, "groups": groups}
    return Workload(
        f"{'x'.join(map(str, shape))} g{groups}d{count} {dtype}",
        normal(shape, shape),
        DTYPES[dtype],
        partial(
            matchops.disparity_volume, disparities=count, groups=groups, scale=groups / shape[1]
        ),
        {
            "loop": Peer(lambda: partial(looped, **options)),
            COMPILED: compiled(partial(_unfolded, **options)),
        },
        words and f"Group-wise cost volume: {words}",
        channels_first=True,
    )


def _sampled(levels: Sequence[Tensor], position: Tensor) -> Tensor:
    """Each level is ``[pixels, C, D]``."""
    taps, found = torch.arange(-_RADIUS, _RADIUS + 1, device=position.device), []
    for level, rows in enumerate(levels):
        x = position.reshape(-1, 1, 1) / 2**level + taps
        grid = torch.stack([(2 * x + 1) / rows.shape[2] - 1, torch.zeros_like(x)], 3)
        found.append(grid_sample(rows[:, :, None], grid, align_corners=False).flatten(1))
    return torch.cat(found, 1).view(*position[:, 0].shape, -1).permute(0, 3, 1, 2).contiguous()


def _pyramid_peers(rows_of: Callable[..., Tensor], count: int, levels: int) -> dict[str, Peer]:
    """The first ``count`` tensors make the rows, and the others are positions."""

    def load(wrap: Callable[[Any], Any]) -> Function:
        torch.compiler.reset()
        sample = wrap(_sampled)

        def summed(*tensors: Tensor) -> Any:
            pyramid = [rows_of(*tensors[:count])]
            for _ in range(levels - 1):
                pyramid.append(avg_pool1d(pyramid[-1], 2))
            return sum(sample(pyramid, position) for position in tensors[count:])

        return summed

    return {"PyTorch": Peer(lambda: load(lambda f: f)), COMPILED: Peer(lambda: load(torch.compile))}


def _disparities(batch: int, height: int, width: int) -> list[Tensor]:
    return [20 + smooth_flow(batch, (height, width), 4)[:, :1] for _ in range(_STEPS)]


def _rows(shape: Sequence[int], words: str = "") -> Workload:
    batch, channels, height, width = shape

    def inputs() -> list[Tensor]:
        columns = (torch.arange(width) - each for each in _disparities(batch, height, width))
        return [*normal(shape, shape)(), *columns]

    def ours(left: Tensor, right: Tensor, *columns: Tensor) -> Any:
        return sum(map(matchops.StereoPyramid(left, right, scale=channels**-0.5), columns))

    def products(left: Tensor, right: Tensor) -> Tensor:
        return torch.einsum("bcyx,bcyd->byxd", left, right).reshape(-1, 1, width) * channels**-0.5

    return Workload(
        f"{'x'.join(map(str, shape))} rows x{_STEPS} f32",
        inputs,
        torch.float32,
        ours,
        _pyramid_peers(products, 2, 4),
        words and f"{_STEPS} lookups along rows: {words}",
        features=2,
        learned=2,
        calls=_STEPS,
    )


def _geometry(shape: Sequence[int], words: str = "") -> Workload:
    batch, channels, count, height, width = shape

    def ours(volume: Tensor, *disparities: Tensor) -> Any:
        return sum(map(matchops.VolumePyramid(volume, 2), disparities))

    return Workload(
        f"{'x'.join(map(str, shape))} volume x{_STEPS} f32",
        lambda: [torch.randn(*shape), *_disparities(batch, height, width)],
        torch.float32,
        ours,
        _pyramid_peers(lambda v: v.permute(0, 3, 4, 1, 2).reshape(-1, channels, count), 1, 2),
        words and f"{_STEPS} lookups in a cost volume: {words}",
        features=1,
        learned=1,
        calls=_STEPS,
    )


def workloads() -> Iterator[Workload]:
    for dtype in DTYPES:
        yield _volume((4, 320, 64, 128), 40, 48, dtype, "GwcNet")
        yield _volume((4, 96, 80, 184), 8, 48, dtype, "IGEV")
        yield _volume((1, 96, 272, 480), 8, 104, dtype)
    yield _volume((1, 96, 95, 311), 8, 47, "f32")
    yield _volume((2, 128, 96, 192), 1, 64, "f32")
    yield _rows((4, 256, 80, 180), "RAFT-Stereo")
    yield _rows((1, 256, 496, 720))
    yield _geometry((4, 8, 48, 80, 184), "IGEV")
