"""Differentiable CUDA and CPU operators for dense matching and point clouds."""

from . import compat, functions, nn, reference
from .functions._approx_emd import approx_emd, approx_match
from .functions._attention import deform_attention
from .functions._ball_query import ball_query
from .functions._correlation import correlation, correlation_transpose
from .functions._deform2d import deform2d
from .functions._deform_conv import deform_conv2d
from .functions._disparity import disparity_volume
from .functions._emd import emd, emd_match
from .functions._farthest import farthest_points
from .functions._gather import gather_points
from .functions._knn import knn
from .functions._lookup import correlation_lookup
from .functions._nearest import chamfer, nearest
from .functions._pairwise import pairwise
from .functions._pyramid import CorrelationPyramid
from .functions._splat import splat
from .functions._stereo_pyramids import StereoPyramid, VolumePyramid

__version__ = "0.2.0"

__all__ = [
    "CorrelationPyramid",
    "StereoPyramid",
    "VolumePyramid",
    "approx_emd",
    "approx_match",
    "ball_query",
    "chamfer",
    "compat",
    "correlation",
    "correlation_lookup",
    "correlation_transpose",
    "deform2d",
    "deform_attention",
    "deform_conv2d",
    "disparity_volume",
    "emd",
    "emd_match",
    "farthest_points",
    "functions",
    "gather_points",
    "knn",
    "nearest",
    "nn",
    "pairwise",
    "reference",
    "splat",
]
