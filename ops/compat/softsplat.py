"""Replaces ``softsplat.py`` of Softmax Splatting, with the names of its old and new versions."""

import torch
from torch import Tensor, nn

from .. import _checks
from .._dtypes import promoted
from ..functions._splat import splat_in_any_mode as _splat

__all__ = ["FunctionSoftsplat", "ModuleSoftsplat", "softsplat"]

_DIVISORS = {
    "": "mean_plus_eps",
    "-addeps": "mean_plus_eps",
    "-zeroeps": "mean_or_sum",
    "-clipeps": "mean",
}
# Each name's weights, and its mode.
_MODES = {
    "sum": ("avg", "sum"),
    **{
        weights + ending: (weights, mode)
        for weights in ("avg", "linear", "soft")
        for ending, mode in _DIVISORS.items()
    },
}
_OLD_MODES = {
    "summation": _MODES["sum"],
    "average": _MODES["avg-zeroeps"],
    "linear": _MODES["linear-zeroeps"],
    "softmax": _MODES["soft-zeroeps"],
}
# Each function takes all the names, and gives "linear" its own version's meaning.
_NEW_FIRST, _OLD_FIRST = _OLD_MODES | _MODES, _MODES | _OLD_MODES


def _run(
    op: str, value: Tensor, flow: Tensor, metric: Tensor | None, weights: str, mode: str
) -> Tensor:
    if weights == "avg":
        metric = None
    else:
        _checks.tensor(op, "tenMetric", metric)
        if weights == "soft" and metric is not None:
            metric = metric.to(promoted(metric.dtype)).exp()
    # Under autocast a half flow beside a float32 image is common, and the original widens it.
    if isinstance(value, Tensor) and isinstance(flow, Tensor) and value.dtype == torch.float32:
        flow, metric = flow.float(), None if metric is None else metric.float()
    return _splat(value, flow, metric, mode, "linear", 1e-7, "xy").contiguous()


def softsplat(tenIn: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strMode: str) -> Tensor:
    """Forward warping of ``[B, C, H, W]``.

    ``strMode`` is ``sum``, or a mean with the weights 1 (``avg``), ``tenMetric`` (``linear``) or
    its exponential (``soft``). A mean's divisor gets 1e-7 added (``-addeps``, the default), is 1
    where it would be 0 (``-zeroeps``), or is at least 1e-7 (``-clipeps``).
    """
    _checks.choice("softsplat", "strMode", strMode, tuple(_NEW_FIRST))
    return _run("softsplat", tenIn, tenFlow, tenMetric, *_NEW_FIRST[strMode])


def FunctionSoftsplat(
    tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strType: str
) -> Tensor:
    """The older form: ``summation``, ``average``, ``linear`` or ``softmax``, as ``-zeroeps``."""
    _checks.choice("FunctionSoftsplat", "strType", strType, tuple(_OLD_FIRST))
    return _run("FunctionSoftsplat", tenInput, tenFlow, tenMetric, *_OLD_FIRST[strType])


class ModuleSoftsplat(nn.Module):
    """:func:`FunctionSoftsplat` with its ``strType`` fixed."""

    def __init__(self, strType: str) -> None:
        super().__init__()
        self.strType = strType

    def forward(self, tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None) -> Tensor:
        return FunctionSoftsplat(tenInput, tenFlow, tenMetric, self.strType)
