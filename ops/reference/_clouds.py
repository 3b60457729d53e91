import torch
from torch import Tensor

from .._clouds import Lengths
from .._dtypes import promoted


def counted(cloud: Tensor, lengths: Lengths) -> Tensor:
    """``[B, N]``: whether each point is within its cloud's length."""
    if lengths is None:
        return torch.ones(cloud.shape[:2], dtype=torch.bool, device=cloud.device)
    ends = torch.as_tensor(lengths, device=cloud.device)
    return torch.arange(cloud.shape[1], device=cloud.device) < ends[:, None]


def differences(
    x: Tensor, y: Tensor, x_lengths: Lengths, y_lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """``[B, N, M, D]``, which are zero for padding, and ``[B, N, M]``: whether a pair counts."""
    dtype = promoted(x.dtype)
    pairs = counted(x, x_lengths)[:, :, None] & counted(y, y_lengths)[:, None]
    return (x.to(dtype)[:, :, None] - y.to(dtype)[:, None]).where(pairs[..., None], 0), pairs
