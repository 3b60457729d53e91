import torch
from torch import Tensor


def editable(mean: Tensor) -> Tensor:
    """A contiguous result that may be changed in place, although splat's backward reads its own."""
    if mean.requires_grad and mean.itemsize > 2:
        return mean.clone(memory_format=torch.contiguous_format)
    return mean.contiguous()
