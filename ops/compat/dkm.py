"""Replaces the CuPy correlation of DKM, and that of Simon Niklaus's PWC-Net from which it comes.

The patch is 9x9 and the result is divided by the number of channels. Both tensors may be passed by
any of the names that the copies in circulation give them.
"""

from collections.abc import Callable

from torch import Tensor, nn

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from ..functions import _correlation
from ..nn import LocalCorr as _LocalCorr
from . import _precision

__all__ = [
    "FunctionCorrelation",
    "FunctionCorrelationTranspose",
    "LocalCorr",
    "ModuleCorrelation",
    "ModuleCorrelationTranspose",
]

_NAMES = (
    ("reference_features", "tenOne", "tenFirst", "tensorFirst"),
    ("query_features", "tenTwo", "tenSecond", "tensorSecond"),
)


def _operands(op: str, given: tuple[Tensor | None, ...], named: dict[str, Tensor]) -> list[Tensor]:
    for name in named:
        if name not in _NAMES[0] + _NAMES[1]:
            raise TypeError(f"{op}: got an unexpected keyword argument {name!r}")
    operands = []
    for value, names in zip(given, _NAMES, strict=True):
        found = [t for t in (value, *(named.get(name) for name in names)) if t is not None]
        if len(found) != 1:
            raise TypeError(f"{op}: {names[0]} must be given once, got it {len(found)} times")
        operands.append(found[0])
    return operands


def _mean(op: str, function: Callable[..., Tensor], first: Tensor, second: Tensor) -> Tensor:
    scale = 1 / _checks.channels(op, "query_features", second)
    maps = _precision.alike(first, second)
    return _dtypes.without_autocast(function, *maps, 9, scale=scale).contiguous()


def FunctionCorrelation(
    reference_features: Tensor | None = None, query_features: Tensor | None = None, **named: Tensor
) -> Tensor:
    """``[B, C, H, W]`` twice to ``[B, 81, H, W]``."""
    op = "FunctionCorrelation"
    first, second = _operands(op, (reference_features, query_features), named)
    return _mean(op, _correlation.correlation, first, second)


def FunctionCorrelationTranspose(
    reference_features: Tensor | None = None, query_features: Tensor | None = None, **named: Tensor
) -> Tensor:
    """``[B, 81, H, W]`` weights and ``[B, C, H, W]`` features to ``[B, C, H, W]``."""
    op = "FunctionCorrelationTranspose"
    weight, second = _operands(op, (reference_features, query_features), named)
    return _mean(op, _correlation.correlation_transpose, weight, second)


class ModuleCorrelation(nn.Module):
    """:func:`FunctionCorrelation` as a module."""

    def forward(self, *tensors: Tensor, **named: Tensor) -> Tensor:
        return FunctionCorrelation(*tensors, **named)


class ModuleCorrelationTranspose(nn.Module):
    """:func:`FunctionCorrelationTranspose` as a module."""

    def forward(self, *tensors: Tensor, **named: Tensor) -> Tensor:
        return FunctionCorrelationTranspose(*tensors, **named)


class LocalCorr(_LocalCorr):
    """:class:`matchops.nn.LocalCorr`, with a correlation that autocast leaves alone."""

    def _correlate(self, x: Tensor, warped: Tensor) -> Tensor:
        return FunctionCorrelation(x, warped)
