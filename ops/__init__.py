"""Differentiable CUDA and CPU operators for dense matching."""

from . import compat, nn, reference
from .functions._correlation import correlation, correlation_transpose
from .functions._deform2d import deform2d

__version__ = "0.1.0"

__all__ = ["compat", "correlation", "correlation_transpose", "deform2d", "nn", "reference"]
