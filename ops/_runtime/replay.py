"""Repeats an operator's launch for arguments like those it has seen, without the Python around it.

Checks, the outputs' layouts and the kernel's arguments depend only on a call's signature: its
options, and each tensor's dtype, device, shape, strides and alignment. Deterministic mode, which
changes kernels and fills new tensors, takes the long way.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import native, private

_MAX_SIGNATURES = 1024  # of one operator


def replaying(
    allocate: Callable[..., Any],
    compute: Callable[..., native.Launch | None],
    count: int,
    every_output: bool = False,
) -> Callable[..., Any]:
    """Both steps of an op as one function, whose first ``count`` arguments are plain tensors.

    Without ``every_output``, a replay returns None for each output that the kernel does not write.
    """
    replays: dict[tuple[Any, ...], Callable[..., Any]] = {}
    native.choices.append(replays)

    def run(*args: Any) -> Any:
        parts: list[Any] = [args[count:]]
        addresses = []
        try:
            for t in args[:count]:
                if t is None:
                    addresses.append(0)
                    parts.append(None)
                else:
                    addresses.append(address := t.data_ptr())
                    parts += t.dtype, t.get_device(), t.shape, t.stride(), address % 16
        except RuntimeError:  # a sparse tensor has no address, which the checks say better
            allocate(*args)
            raise
        signature = () if private.deterministic() else tuple(parts)
        if replay := replays.get(signature):
            return replay(addresses)
        outputs = allocate(*args)
        launch = compute(outputs, *args)
        if (
            signature
            and launch
            and (replay := _record(launch, args[:count], outputs, every_output))
        ):
            if len(replays) >= _MAX_SIGNATURES:
                replays.clear()
            replays[signature] = replay
        return outputs

    return run


def _record(
    launch: native.Launch,
    inputs: Sequence[Any],
    results: Tensor | Sequence[Tensor],
    every_output: bool,
) -> Callable[[list[int]], Any] | None:
    """A function from the inputs' addresses to the outputs. None if the launch took a copy, or if
    one tensor came twice, so that its roles cannot be told apart."""
    outputs = [results] if isinstance(results, Tensor) else results
    everything = [*inputs, *outputs]
    places = {id(t): place for place, t in enumerate(everything) if t is not None}
    used = {id(t) for t in launch.tensors if t is not None}
    if len(places) < sum(t is not None for t in everything) or not used <= places.keys():
        return None
    call = launch.prepare(places.get(id(t), -1) for t in launch.tensors)
    layouts = [
        (tuple(t.shape), t.stride(), t.dtype) if every_output or id(t) in used else None
        for t in outputs
    ]
    return native.launcher(call, outputs[0].get_device(), layouts)
