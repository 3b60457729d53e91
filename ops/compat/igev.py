"""The volumes of IGEV-Stereo (Xu et al., 2023), the first of which began in GwcNet."""

import torch
from torch import Tensor

from .._runtime import checks as _checks
from .._runtime import dtypes as _dtypes
from ..functions._disparity import disparity_volume as _disparity_volume
from ..functions._stereo_pyramids import StereoPyramid as _StereoPyramid
from ..functions._stereo_pyramids import VolumePyramid as _VolumePyramid
from ..reference._stereo import row_products as _row_products
from . import _precision

__all__ = ["Combined_Geo_Encoding_Volume", "build_gwc_volume", "groupwise_correlation"]


def build_gwc_volume(
    refimg_fea: Tensor, targetimg_fea: Tensor, maxdisp: int, num_groups: int
) -> Tensor:
    """``[B, num_groups, maxdisp, H, W]``: means over each group, in the dtype of the first map."""
    groups = _checks.count("build_gwc_volume", "num_groups", num_groups)
    scale = groups / _checks.channels("build_gwc_volume", "refimg_fea", refimg_fea)
    maps = _precision.alike(refimg_fea, targetimg_fea)
    volume = _dtypes.without_autocast(_disparity_volume, *maps, maxdisp, groups=groups, scale=scale)
    return volume.to(refimg_fea.dtype).contiguous()


def groupwise_correlation(fea1: Tensor, fea2: Tensor, num_groups: int) -> Tensor:
    """``[B, num_groups, H, W]``: that volume at disparity 0."""
    return build_gwc_volume(fea1, fea2, 1, num_groups).squeeze(2)


class Combined_Geo_Encoding_Volume:
    """Call it with ``disp``, ``[B, 1, H, W]``, and ``coords``, which holds each pixel's column.

    The result is float32. For each level it has the samples of ``geo_volume`` around ``disp``, and
    then those of the maps' products, which are not scaled, around ``coords - disp``.
    """

    def __init__(
        self,
        init_fmap1: Tensor,
        init_fmap2: Tensor,
        geo_volume: Tensor,
        num_levels: int = 2,
        radius: int = 4,
    ) -> None:
        self.num_levels, self.radius = num_levels, radius
        self._products = _StereoPyramid(init_fmap1, init_fmap2, num_levels, radius)
        self._geometry = _dtypes.without_autocast(_VolumePyramid, geo_volume, num_levels, radius)

    def __call__(self, disp: Tensor, coords: Tensor) -> Tensor:
        disp = _dtypes.widened(disp)
        found = self._geometry(disp), self._products(coords.reshape(disp.shape) - disp)
        levels = zip(*(each.float().chunk(self.num_levels, 1) for each in found), strict=True)
        return torch.cat([part for level in levels for part in level], 1).contiguous()

    @staticmethod
    def corr(fmap1: Tensor, fmap2: Tensor) -> Tensor:
        """``[B, H, W, 1, W2]``: the maps' products."""
        return _row_products(fmap1, fmap2)
