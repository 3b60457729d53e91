"""Replaces ``softsplat.py`` of Softmax Splatting, with the names of its old and new versions."""

from torch import Tensor, nn

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from ..functions._splat import Options as _Options
from ..functions._splat import splat_in_any_mode as _splat
from . import _precision
from ._function import DropInFunction as _DropInFunction
from ._warping import editable as _editable

__all__ = ["FunctionSoftsplat", "ModuleSoftsplat", "softsplat", "softsplat_func"]

# For each ending of a name, splat's mode for plain weights and that for their exponentials.
_DIVISORS = {
    "": ("mean_plus_eps", "exp_plus_eps"),
    "-addeps": ("mean_plus_eps", "exp_plus_eps"),
    "-zeroeps": ("mean_or_sum", "exp_or_sum"),
    "-clipeps": ("mean", "exp_at_least_eps"),
}
# For each name, whether it takes a metric, and splat's mode.
_MODES = {
    "sum": (False, "sum"),
    **{
        weights + ending: (weights != "avg", modes[weights == "soft"])
        for weights in ("avg", "linear", "soft")
        for ending, modes in _DIVISORS.items()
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
    op: str, value: Tensor, flow: Tensor, metric: Tensor | None, weighted: bool, mode: str
) -> Tensor:
    if weighted:
        _checks.tensor(op, "tenMetric", metric)
    else:
        metric = None
    # The original widens under autocast, and otherwise in its product with the metric.
    mixed = metric is not None and metric.dtype != getattr(value, "dtype", None)
    if mixed or _dtypes.under_autocast(value):
        value = _dtypes.widened(value)
    flow, metric = _precision.beside(value, flow), _precision.beside(value, metric)
    out = _splat(value, flow, metric, _Options(mode, "linear", 1e-7, "xy"))
    return out.contiguous() if mode == "sum" else _editable(out)


class softsplat_func(_DropInFunction):
    @staticmethod
    def compute(tenIn: Tensor, tenFlow: Tensor) -> Tensor:
        """The sum of what lands on each pixel of ``[B, C, H, W]``."""
        return _run("softsplat_func", tenIn, tenFlow, None, False, "sum")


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
