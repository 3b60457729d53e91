from typing import Any, Literal, TypeAlias

from torch import Tensor

from .._runtime import checks
from .._runtime.checks import Lengths
from ..functions._approx_emd import approx_emd
from ..functions._emd import emd
from ..functions._nearest import chamfer
from ._options import OptionsModule

_Reduction: TypeAlias = Literal["mean", "sum", "none"]

_REDUCTIONS = "mean", "sum", "none"


class _Loss(OptionsModule):
    squared: bool
    reduction: _Reduction

    def __init__(self, *values: Any) -> None:
        super().__init__(*values)
        checks.choice(type(self).__name__, "reduction", self.reduction, _REDUCTIONS)

    def _reduce(self, costs: Tensor) -> Tensor:
        checks.choice(type(self).__name__, "reduction", self.reduction, _REDUCTIONS)
        return costs if self.reduction == "none" else getattr(costs, self.reduction)()


class ApproxEMD(_Loss):
    """:func:`matchops.approx_emd` as a loss. ``reduction`` is over the batch, not the points.

    Example:
        >>> matchops.nn.ApproxEMD()(torch.rand(4, 50, 3), torch.rand(4, 50, 3)).shape
        torch.Size([])
    """

    _option_names = "squared", "reduction"

    def __init__(self, *, squared: bool = False, reduction: _Reduction = "mean") -> None:
        super().__init__(squared, reduction)

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Lengths = None, y_lengths: Lengths = None
    ) -> Tensor:
        costs = approx_emd(x, y, squared=self.squared, x_lengths=x_lengths, y_lengths=y_lengths)
        return self._reduce(costs)


class EMD(_Loss):
    """:func:`matchops.emd` as a loss. ``reduction`` is over the batch, not the points."""

    tolerance: float

    _option_names = "squared", "tolerance", "reduction"

    def __init__(
        self, *, squared: bool = False, tolerance: float = 0.01, reduction: _Reduction = "mean"
    ) -> None:
        super().__init__(squared, tolerance, reduction)

    def forward(self, x: Tensor, y: Tensor, lengths: Lengths = None) -> Tensor:
        costs = emd(x, y, squared=self.squared, tolerance=self.tolerance, lengths=lengths)
        return self._reduce(costs)


class Chamfer(_Loss):
    """:func:`matchops.chamfer` as a loss. ``reduction`` is over the batch."""

    _option_names = "squared", "reduction"

    def __init__(self, *, squared: bool = True, reduction: _Reduction = "mean") -> None:
        super().__init__(squared, reduction)

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Lengths = None, y_lengths: Lengths = None
    ) -> Tensor:
        costs = chamfer(x, y, squared=self.squared, x_lengths=x_lengths, y_lengths=y_lengths)
        return self._reduce(costs)
