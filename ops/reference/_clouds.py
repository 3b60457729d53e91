import torch
from torch import Tensor

from .._runtime.checks import Lengths
from .._runtime.dtypes import promoted
from .._runtime.tracing import exporting_to_onnx


def counted(cloud: Tensor, lengths: Lengths) -> Tensor:
    """``[B, N]``: whether each point is within its cloud's length, or that is out of range."""
    if lengths is None:
        return torch.ones(cloud.shape[:2], dtype=torch.bool, device=cloud.device)
    ends = as_tensor(lengths, cloud)[:, None]
    return (torch.arange(cloud.shape[1], device=cloud.device) < ends) | (ends < 0)


def as_tensor(lengths: Lengths, cloud: Tensor) -> Tensor:
    return (lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)).to(cloud.device)


def _is_bad(cloud: Tensor, lengths: Lengths) -> Tensor:
    """``[B]``: whether a point that counts is not finite, or the length is out of range."""
    bad = (counted(cloud, lengths)[..., None] & ~cloud.isfinite()).sum((1, 2)) > 0
    if lengths is None:
        return bad
    ends = as_tensor(lengths, cloud)
    return bad | (ends < 0) | (ends > cloud.shape[1])


def cleaned(
    x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths
) -> tuple[Tensor, Tensor, Tensor]:
    """Both clouds in float32 or better, with zeros for padding, and ``[B]``: whether a sample is
    bad. All of a bad sample's points are NaN, and so are their gradients."""
    bad = _is_bad(x, x_lengths) | _is_bad(y, y_lengths)
    factor = torch.ones_like(bad, dtype=promoted(x.dtype)).masked_fill(bad, torch.nan)
    x, y = (
        cloud.to(factor.dtype).where(counted(cloud, lengths)[..., None], 0) * factor[:, None, None]
        for cloud, lengths in ((x, x_lengths), (y, y_lengths))
    )
    return x, y, bad


def distance(apart: Tensor, squared: bool) -> Tensor:
    """The lengths of vectors ``[..., D]``. All their derivatives are zero at the zero vector."""
    squares = (apart * apart).sum(-1)
    if squared:
        return squares
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)


def with_rows(cloud: Tensor, count: int, value: float = 0) -> Tensor:
    """``[B, N + count, D]``"""
    return torch.cat([cloud, cloud.new_full((cloud.shape[0], count, cloud.shape[2]), value)], 1)


def safe_scale(cloud: Tensor) -> Tensor:
    """``[B, 1, 1]``: a power of two that keeps the squares of a sample's distances in range."""
    target, least = (490, 2.0**-500) if cloud.dtype == torch.float64 else (50, 2.0**-76)
    reach = with_rows(cloud, 1, least).abs().amax((1, 2), keepdim=True)
    exponent = target - reach.log2().floor()
    # On a GPU pow is not exact, and ONNX has no exp2.
    return 2.0**exponent if exporting_to_onnx() else exponent.exp2()
