"""The differentiable operators as ``torch.autograd.Function`` classes.

Each ``apply`` takes the arguments of the function in ``matchops``, in order.
"""

from ._approx_emd import ApproxEMDFunction
from ._attention import DeformAttentionFunction
from ._correlation import CorrelationFunction, CorrelationTransposeFunction
from ._deform2d import Deform2dFunction
from ._deform_conv import DeformConv2dFunction
from ._disparity import DisparityVolumeFunction
from ._emd import EMDFunction
from ._gather import GatherPointsFunction
from ._knn import KNNFunction
from ._lookup import CorrelationLookupFunction
from ._nearest import ChamferFunction, NearestFunction
from ._pyramid import CorrelationPyramidFunction
from ._splat import SplatFunction
from ._stereo_pyramids import StereoPyramidFunction, VolumePyramidFunction

__all__ = [
    "ApproxEMDFunction",
    "ChamferFunction",
    "CorrelationFunction",
    "CorrelationLookupFunction",
    "CorrelationPyramidFunction",
    "CorrelationTransposeFunction",
    "Deform2dFunction",
    "DeformAttentionFunction",
    "DeformConv2dFunction",
    "DisparityVolumeFunction",
    "EMDFunction",
    "GatherPointsFunction",
    "KNNFunction",
    "NearestFunction",
    "SplatFunction",
    "StereoPyramidFunction",
    "VolumePyramidFunction",
]
