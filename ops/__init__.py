"""Differentiable CUDA and CPU operators for dense matching and point clouds."""

from . import compat, nn, reference
from .functions._approx_emd import approx_emd, approx_match
from .functions._correlation import correlation, correlation_transpose
from .functions._deform2d import deform2d
from .functions._lookup import CorrelationPyramid, correlation_lookup
from .functions._splat import splat

__version__ = "0.1.0"

__all__ = [
    "CorrelationPyramid",
    "approx_emd",
    "approx_match",
    "compat",
    "correlation",
    "correlation_lookup",
    "correlation_transpose",
    "deform2d",
    "nn",
    "reference",
    "splat",
]
