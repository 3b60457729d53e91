"""The operators as modules, and layers that are built on them."""

from ._cloud_losses import ApproxEMD
from ._correlation import Correlation, CorrelationTranspose
from ._deform2d import Deform2d
from ._local_corr import LocalCorr
from ._splat import Splat

__all__ = ["ApproxEMD", "Correlation", "CorrelationTranspose", "Deform2d", "LocalCorr", "Splat"]
