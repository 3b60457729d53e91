"""Time and error of the Earth Mover's Distances beside Sinkhorn's algorithm, on a GPU.

Run it as ``python -m benchmarks.sinkhorn``, with geomloss or flash-sinkhorn installed. The optimum
is that of ``emd`` at a tolerance of 1e-4.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import matchops

from . import timing
from .cloud_kinds import KINDS
from .race import Function, attempt

_SIZES = (32, 2048), (1, 16384)
_SCHEDULES = (0.05, 0.5), (0.01, 0.5), (0.002, 0.5), (0.002, 0.9)  # blur, scaling


def _sinkhorn(squared: bool, blur: float, scaling: float) -> Function:
    """A total, as ``emd`` gives. flash-sinkhorn has only squared distances, and is the faster."""
    options = {"blur": blur, "scaling": scaling, "debias": False, "diameter": 3**0.5}
    if squared:
        loss = import_module("flash_sinkhorn").SamplesLoss(allow_tf32=False, **options)
    else:
        loss = import_module("geomloss").SamplesLoss(p=1, backend="tensorized", **options)
    return lambda x, y: loss(x, y) * x.shape[1]


def contenders(squared: bool) -> Iterator[tuple[str, Callable[[], Function]]]:
    for tolerance in 0.1, 0.01:
        emd = partial(matchops.emd, squared=squared, tolerance=tolerance)
        yield f"emd {tolerance}", lambda emd=emd: emd  # type: ignore[misc]
    yield "approx_emd", lambda: partial(matchops.approx_emd, squared=squared)
    for blur, scaling in _SCHEDULES:
        name = "flash-sinkhorn" if squared else "geomloss"
        yield f"{name} {blur} {scaling}", partial(_sinkhorn, squared, blur, scaling)


def compare(batch: int, size: int, kind: str, squared: bool) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, y = KINDS[kind](batch, size, size)
    best: Tensor = matchops.emd(x, y, squared=squared, tolerance=1e-4)
    label = f"{batch}x{size}{kind}{' squared' * squared}"
    for name, load in contenders(squared):
        with attempt(label, name):
            call = partial(load(), x, y)
            errors = call() / best - 1
            milliseconds = timing.gpu_time(call) / 1000
            figures = f"{milliseconds:9.1f} {errors.mean():+9.2%} {errors.abs().max():9.2%}"
            print(f"{label:24} {name:26} {figures}", flush=True)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; forward ms, mean error, largest error")
    for squared in False, True:
        for batch, size in _SIZES:
            for kind in "", " cube":
                compare(batch, size, kind, squared)


if __name__ == "__main__":
    main()
