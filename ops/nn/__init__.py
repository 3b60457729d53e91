"""The operators as modules, and layers that are built on them."""

from ._attention import DeformAttention
from ._cloud_losses import EMD, ApproxEMD, Chamfer
from ._correlation import Correlation, CorrelationTranspose
from ._deform2d import Deform2d
from ._deform_conv import DeformConv2d
from ._local_corr import LocalCorr
from ._splat import Splat

__all__ = [
    "EMD",
    "ApproxEMD",
    "Chamfer",
    "Correlation",
    "CorrelationTranspose",
    "Deform2d",
    "DeformAttention",
    "DeformConv2d",
    "LocalCorr",
    "Splat",
]
