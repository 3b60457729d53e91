import torch
from torch import Tensor

from .._runtime import tracing
from .._runtime.checks import Lengths
from ._clouds import as_tensor, cleaned, counted, safe_scale, with_rows


def _step(
    points: Tensor, clearance: Tensor, index: Tensor, step: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the point with the largest clearance. That is -1 for those that cannot be taken."""
    taken = clearance.argmax(1, keepdim=True)
    slots = torch.arange(index.size(1), device=index.device)
    index = torch.where((slots == step) & (clearance.gather(1, taken) >= 0), taken, index)
    apart = points - points.gather(1, taken.unsqueeze(2).expand(-1, -1, points.size(2)))
    clearance = torch.minimum(clearance, (apart * apart).sum(2))
    return clearance.scatter(1, taken, torch.full_like(clearance[:, :1], -1)), index, step + 1


def _all_steps(points: Tensor, clearance: Tensor, index: Tensor, step: Tensor) -> Tensor:
    for _ in range(index.size(1)):
        clearance, index, step = _step(points, clearance, index, step)
    return index


def farthest_points(
    x: Tensor, count: int, *, start: int | Lengths = 0, lengths: Lengths = None
) -> Tensor:
    """The definition of :func:`matchops.farthest_points`."""
    ours = with_rows(counted(x, lengths)[..., None].to(x.dtype), 1)[..., 0] > 0
    points, _, bad = cleaned(x.detach(), x.detach(), lengths, lengths)
    points = with_rows((points * safe_scale(points)).masked_fill(bad[:, None, None], 0), 1)
    starts = start if isinstance(start, int) else as_tensor(start, x)[:, None]
    is_start = (torch.arange(points.shape[1], device=x.device) == starts) & ours
    usable = ours & ((is_start.sum(1) > 0) & ~bad)[:, None]
    clearance = torch.full_like(points[..., 0], torch.finfo(points.dtype).max)
    clearance = clearance.masked_fill(is_start, torch.inf).masked_fill(~usable, -1)
    index = torch.full((x.shape[0], count), -1, device=x.device)
    state = clearance, index, index.new_zeros(())
    if not tracing.exporting_to_onnx():
        return _all_steps(points, *state)
    # As a Loop, where tracing would repeat the step's operators `count` times.
    if tracing.jit_tracing():
        return tracing.call_scripted(_all_steps, points, *state)
    if torch.__version__ < "2.11":
        raise NotImplementedError(
            "farthest_points cannot be exported to ONNX: it needs a loop, which this exporter "
            "writes from torch 2.11 on. Pass dynamo=False, or update torch"
        )
    return torch.while_loop(
        lambda _, __, step: step < count, lambda *state: _step(points, *state), state
    )[1]
