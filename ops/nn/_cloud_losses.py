from typing import Literal, TypeAlias

from torch import Tensor

from .._clouds import Lengths
from ..functions._approx_emd import approx_emd
from ._options import OptionsModule

_Reduction: TypeAlias = Literal["mean", "sum", "none"]


def _check_reduction(op: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


class ApproxEMD(OptionsModule):
    """:func:`matchops.approx_emd` as a loss. ``reduction`` is over the batch, not the points.

    Example:
        >>> matchops.nn.ApproxEMD()(torch.rand(4, 50, 3), torch.rand(4, 50, 3)).shape
        torch.Size([])
    """

    squared: bool
    reduction: _Reduction

    def __init__(self, *, squared: bool = False, reduction: _Reduction = "mean") -> None:
        _check_reduction(type(self).__name__, reduction)
        super().__init__(squared=squared, reduction=reduction)

    def forward(
        self, x: Tensor, y: Tensor, x_lengths: Lengths = None, y_lengths: Lengths = None
    ) -> Tensor:
        _check_reduction(type(self).__name__, self.reduction)
        costs = approx_emd(x, y, squared=self.squared, x_lengths=x_lengths, y_lengths=y_lengths)
        return costs if self.reduction == "none" else getattr(costs, self.reduction)()
