"""Many lookups along the disparities of one volume."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import checks, dtypes, private
from .._runtime.grad_accumulator import accumulating
from .._runtime.layout import is_channels_last
from ._products import row_products
from ._row_lookup import ROW_LOOKUP, Options, RowLookupFunction, check_limits


class _Rows(NamedTuple):
    """What a pyramid keeps."""

    rows: Tensor  # [B, H, W, C, D]; nothing else holds it
    options: Options
    dtype: torch.dtype  # of the features, and of a lookup's result

    def arguments(self, op: str, name: str, position: Tensor) -> tuple[Tensor, Tensor, Options]:
        """Those of the op."""
        checks.tensor(op, name, position)
        if position.dtype == self.dtype != self.rows.dtype:
            position = position.to(self.rows.dtype)
        checks.positions(op, name, position, "the pyramid", self.rows)
        batch, height, width, _, _ = self.rows.shape
        checks.shape(op, name, position, (batch, 1, height, width))
        return self.rows, position, self.options

    def accumulating(self) -> "_Rows":
        if torch.compiler.is_dynamo_compiling() or not private.is_plain((self.rows,)):
            return self
        return self._replace(rows=accumulating(self.rows))


def _options(
    op: str, like: Tensor, entries: int, levels: int, radius: int, scale: float
) -> Options:
    levels, radius = checks.count(op, "levels", levels), checks.count(op, "radius", radius, least=0)
    check_limits(op, entries, levels, radius)
    return Options(levels, radius, checks.number(op, "scale", scale), is_channels_last(like))


def _rows_of_volume(volume: Tensor, levels: int, radius: int) -> _Rows:
    op = "VolumePyramid"
    checks.tensor(op, "volume", volume)
    checks.features(op, "volume", volume, "BCDHW")
    options = _options(op, volume, volume.shape[2], levels, radius, 1.0)
    (volume,) = dtypes.autocast((volume,), (0,))
    # A GPU's neighbouring threads take neighbouring pixels, and the CPU goes along a pixel's rows.
    if volume.is_cuda:
        rows = volume.clone(memory_format=torch.contiguous_format).permute(0, 3, 4, 1, 2)
    else:
        rows = volume.permute(0, 3, 4, 1, 2).clone(memory_format=torch.contiguous_format)
    return _Rows(rows, options, volume.dtype)


def _rows_of_pair(left: Tensor, right: Tensor, levels: int, radius: int, scale: float) -> _Rows:
    """The products stay in float32, as a half type would round their differences away."""
    op = "StereoPyramid"
    checks.tensor(op, "left", left)
    checks.tensor(op, "right", right)
    left, right = dtypes.autocast((left, right), (0, 1))
    checks.features(op, "left", left, "BCHW")
    checks.features(op, "right", right, "BCHW")
    checks.like(op, "right", right, "left", left, (*left.shape[:3], right.shape[3]))
    options = _options(op, left, right.shape[3], levels, radius, scale)
    rows = row_products(dtypes.widened(left), dtypes.widened(right))
    return _Rows(rows, options, left.dtype)


class VolumePyramidFunction(RowLookupFunction):
    """One lookup in a :class:`matchops.VolumePyramid` as a Function. ``forward`` gets the volume
    as ``rows``, ``[B, H, W, C, D]``."""

    @classmethod
    def apply(cls, volume: Tensor, position: Tensor, levels: int = 4, radius: int = 4) -> Tensor:
        kept = _rows_of_volume(volume, levels, radius)
        return cls.run(*kept.arguments("VolumePyramid", "position", position))


class StereoPyramidFunction(RowLookupFunction):
    """One lookup in a :class:`matchops.StereoPyramid` as a Function. ``forward`` gets the products
    of the two maps as ``rows``, ``[B, H, W, 1, W2]``."""

    @classmethod
    def apply(
        cls,
        left: Tensor,
        right: Tensor,
        x: Tensor,
        levels: int = 4,
        radius: int = 4,
        scale: float = 1.0,
    ) -> Tensor:
        kept = _rows_of_pair(left, right, levels, radius, scale)
        return cls.run(*kept.arguments("StereoPyramid", "x", x)).to(kept.dtype)


VolumePyramidFunction.run = StereoPyramidFunction.run = staticmethod(ROW_LOOKUP.__call__)


class VolumePyramid:
    """Samples along the disparities of a cost volume, at several scales, as IGEV takes them.

    Level ``l`` is ``volume``, ``[B, C, D, H, W]``, mean-pooled by 2 along ``D`` ``l`` times,
    without an odd last entry. Call the pyramid with a ``position`` along ``D``, ``[B, 1, H, W]``.
    With ``r = radius``, and samples that are linear and zero outside::

        out[b, (l * C + c) * (2 * r + 1) + j] =
            sample(level l of volume[b, c], position / 2 ** l + j - r)

    The result is channels-last if the volume is. Both tensors get gradients. However often it is
    called, the pyramid holds one copy of the volume, and in backward one gradient.

    Example:
        >>> volume = torch.tensor([2.0, 4.0, 8.0, 16.0]).view(1, 1, 4, 1, 1)
        >>> matchops.VolumePyramid(volume, 2, 1)(torch.full((1, 1, 1, 1), 1.0)).flatten()
        tensor([2.0000, 4.0000, 8.0000, 1.5000, 7.5000, 6.0000])
    """

    def __init__(self, volume: Tensor, levels: int = 4, radius: int = 4) -> None:
        self._kept = _rows_of_volume(volume, levels, radius).accumulating()

    def __call__(self, position: Tensor) -> Tensor:
        return ROW_LOOKUP(*self._kept.arguments("VolumePyramid", "position", position))


class StereoPyramid:
    """A :class:`VolumePyramid` over the products of each pixel with a whole row, as in RAFT-Stereo.

    ``left`` is ``[B, C, H, W]``, and ``right`` is ``[B, C, H, W2]``::

        volume[b, 0, d, y, x] = scale * sum_c left[b, c, y, x] * right[b, c, y, d]

    Call it with ``x``, ``[B, 1, H, W]``: a column of ``right``, which is a pixel's own column minus
    its disparity. That returns ``[B, levels * (2 * radius + 1), H, W]``. All three tensors get
    gradients.

    Example:
        >>> left, right = torch.randn(2, 1, 64, 24, 32)
        >>> pyramid = matchops.StereoPyramid(left, right, scale=64**-0.5)
        >>> pyramid(32 * torch.rand(1, 1, 24, 32)).shape
        torch.Size([1, 36, 24, 32])
    """

    def __init__(
        self, left: Tensor, right: Tensor, levels: int = 4, radius: int = 4, *, scale: float = 1.0
    ) -> None:
        self._kept = _rows_of_pair(left, right, levels, radius, scale).accumulating()

    def __call__(self, x: Tensor) -> Tensor:
        return ROW_LOOKUP(*self._kept.arguments("StereoPyramid", "x", x)).to(self._kept.dtype)
