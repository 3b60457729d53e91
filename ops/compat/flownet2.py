"""Replaces the ``correlation_package`` of NVIDIA's flownet2-pytorch."""

from torch import Tensor

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from ..functions._correlation import correlation as _correlation
from ..nn._options import OptionsModule as _OptionsModule
from . import _precision
from ._function import DropInFunction as _DropInFunction

__all__ = ["Correlation", "CorrelationFunction"]


def _correlate(
    input1: Tensor,
    input2: Tensor,
    pad_size: int = 3,
    kernel_size: int = 3,
    max_displacement: int = 20,
    stride1: int = 1,
    stride2: int = 2,
    corr_multiply: int = 1,
) -> Tensor:
    op = "flownet2.Correlation"
    if kernel_size < 1 or kernel_size % 2 == 0:
        raise ValueError(f"{op}: kernel_size must be odd and positive, got {kernel_size}")
    for name, value, least in (
        ("max_displacement", max_displacement, 0),
        ("stride1", stride1, 1),
        ("stride2", stride2, 1),
    ):
        if value < least:
            raise ValueError(f"{op}: {name} must be at least {least}, got {value}")
    channels = _checks.channels(op, "input1", input1)
    border = max_displacement + kernel_size // 2 - pad_size
    if input1.shape[2] <= 2 * border or input1.shape[3] <= 2 * border:
        raise ValueError(
            f"{op}: input1 must be larger than {2 * border} pixels each way with pad_size "
            f"{pad_size}, got {tuple(input1.shape[2:])}"
        )
    return _dtypes.without_autocast(
        _correlation,
        *_precision.alike(input1, input2),
        2 * (max_displacement // stride2) + 1,
        kernel_size=kernel_size,
        stride=stride1,
        padding=pad_size - max_displacement,
        patch_dilation=stride2,
        scale=1 / (kernel_size * kernel_size * channels),
    ).contiguous()


class CorrelationFunction(_DropInFunction):
    """``apply`` takes the two maps, and then the arguments of :class:`Correlation`."""

    compute = staticmethod(_correlate)


class Correlation(_OptionsModule):
    """FlowNetC's correlation, the mean over the channels and the kernel.

    Args:
        pad_size: Zeros around both maps. The output keeps their size where this is
            ``max_displacement + kernel_size // 2``.
        kernel_size: The neighbourhood that is summed; odd. The original's default is not usable.
        max_displacement: The radius of the patch, in pixels.
        stride1: Pixels between outputs.
        stride2: Pixels between displacements.
        corr_multiply: Ignored.
    """

    _option_names = (
        "pad_size",
        "kernel_size",
        "max_displacement",
        "stride1",
        "stride2",
        "corr_multiply",
    )

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 0,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__(pad_size, kernel_size, max_displacement, stride1, stride2, corr_multiply)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return _correlate(input1, input2, **self._options())
