from typing import Literal

from torch import Tensor

from ..functions._splat import splat
from ._options import OptionsModule


class Splat(OptionsModule):
    """:func:`matchops.splat` with its options fixed.

    Example:
        >>> image, still = torch.rand(1, 3, 4, 5), torch.zeros(1, 2, 4, 5)
        >>> torch.equal(matchops.nn.Splat(mode="mean")(image, still), image)
        True
    """

    _option_names = "mode", "interpolation", "eps", "indexing"

    def __init__(
        self,
        *,
        mode: Literal["sum", "mean", "softmax"] = "sum",
        interpolation: Literal["linear", "nearest"] = "linear",
        eps: float = 1e-7,
        indexing: Literal["xy", "ij"] = "xy",
    ) -> None:
        super().__init__(mode, interpolation, eps, indexing)

    def forward(self, value: Tensor, flow: Tensor, weight: Tensor | None = None) -> Tensor:
        return splat(value, flow, weight, **self._options())
