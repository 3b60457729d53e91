from typing import Literal, TypeAlias

from torch import Tensor

from .. import _checks
from .._clouds import Lengths
from ..functions._approx_emd import approx_emd
from ._options import OptionsModule

_Reduction: TypeAlias = Literal["mean", "sum", "none"]


_REDUCTIONS = "mean", "sum", "none"


class ApproxEMD(OptionsModule):
    """:func:`matchops.approx_emd` as a loss. ``reduction`` is over the batch, not the points.

    Example:
        >>> matchops.nn.ApproxEMD()(torch.rand(4, 50, 3), torch.rand(4, 50, 3)).shape
        torch.Size([])
    """

    squared: bool
    reduction: _Reduction

    def __init__(self, *, squared: bool = False, reduction: _Reduction = "mean") -> None:
        _checks.choice(type(self).__name__, "reduction", reduction, _REDUCTIONS)
        super().__init__(squared=squared, reduction=reduction)

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Lengths = None, y_lengths: Lengths = None
    ) -> Tensor:
        _checks.choice(type(self).__name__, "reduction", self.reduction, _REDUCTIONS)
        costs = approx_emd(x, y, squared=self.squared, x_lengths=x_lengths, y_lengths=y_lengths)
        return costs if self.reduction == "none" else getattr(costs, self.reduction)()
