"""How the functions hand over their results."""

from collections.abc import Iterable

import torch
from torch import Tensor


@torch.no_grad()
def write(targets: Iterable[Tensor], results: Iterable[Tensor]) -> None:
    for target, result in zip(targets, results, strict=True):
        if target.numel() != result.numel():
            raise ValueError(
                f"mmcv._ext: a result needs a tensor of shape {tuple(result.shape)}, "
                f"got {tuple(target.shape)}"
            )
        target.copy_(result.view(target.shape))
