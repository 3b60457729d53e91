from torch import Tensor

from .._runtime.checks import Size2
from ..functions._correlation import correlation, correlation_transpose
from ._options import OptionsModule


class Correlation(OptionsModule):
    """:func:`matchops.correlation` with its options fixed.

    Example:
        >>> x = torch.randn(1, 8, 6, 6)
        >>> matchops.nn.Correlation(5, stride=2)(x, x).shape
        torch.Size([1, 25, 3, 3])
    """

    _option_names = (
        "patch_size",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "patch_dilation",
        "scale",
    )

    def __init__(
        self,
        patch_size: Size2 = 9,
        *,
        kernel_size: Size2 = 1,
        stride: Size2 = 1,
        padding: Size2 = 0,
        dilation: Size2 = 1,
        patch_dilation: Size2 = 1,
        scale: float = 1.0,
    ) -> None:
        super().__init__(patch_size, kernel_size, stride, padding, dilation, patch_dilation, scale)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return correlation(first, second, **self._options())


class CorrelationTranspose(OptionsModule):
    """:func:`matchops.correlation_transpose` with its options fixed."""

    _option_names = "patch_size", "patch_dilation", "scale"

    def __init__(
        self, patch_size: Size2 = 9, *, patch_dilation: Size2 = 1, scale: float = 1.0
    ) -> None:
        super().__init__(patch_size, patch_dilation, scale)

    def forward(self, weight: Tensor, second: Tensor) -> Tensor:
        return correlation_transpose(weight, second, **self._options())
