"""Each operator in plain PyTorch, with the same arguments: the definition that tests compare with.

The same code is what ONNX exports, what devices without kernels run, and where the derivatives that
have no kernel come from. Called directly, these functions do not check their tensors, and sum in
the dtype that they are given. ``emd`` and ``emd_match`` have none: they are defined by the optimum,
which SciPy can find.
"""

from ._approx_emd import approx_emd, approx_match
from ._attention import deform_attention
from ._correlation import correlation, correlation_transpose
from ._deform2d import deform2d
from ._deform_conv import deform_conv2d
from ._farthest import farthest_points
from ._gather import gather_points
from ._lookup import CorrelationPyramid, correlation_lookup
from ._nearest import chamfer, nearest
from ._neighbours import ball_query, knn
from ._splat import splat
from ._stereo import StereoPyramid, VolumePyramid, disparity_volume

__all__ = [
    "CorrelationPyramid",
    "StereoPyramid",
    "VolumePyramid",
    "approx_emd",
    "approx_match",
    "ball_query",
    "chamfer",
    "correlation",
    "correlation_lookup",
    "correlation_transpose",
    "deform2d",
    "deform_attention",
    "deform_conv2d",
    "disparity_volume",
    "farthest_points",
    "gather_points",
    "knn",
    "nearest",
    "splat",
]
