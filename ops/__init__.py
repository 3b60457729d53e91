"""Differentiable CUDA and CPU operators for dense matching and point clouds."""

from . import compat, functions, nn, reference
from .functions._approx_emd import approx_emd, approx_match
from .functions._attention import deform_attention
from .functions._correlation import correlation, correlation_transpose
from .functions._deform2d import deform2d
from .functions._emd import emd, emd_match
from .functions._lookup import correlation_lookup
from .functions._nearest import chamfer, nearest
from .functions._pyramid import CorrelationPyramid
from .functions._splat import splat

__version__ = "0.1.0"

__all__ = [
    "CorrelationPyramid",
    "approx_emd",
    "approx_match",
    "chamfer",
    "compat",
    "correlation",
    "correlation_lookup",
    "correlation_transpose",
    "deform2d",
    "deform_attention",
    "emd",
    "emd_match",
    "functions",
    "nearest",
    "nn",
    "reference",
    "splat",
]
