"""The sigmoid focal loss (Lin et al., 2017), in plain PyTorch.

It is no operator of matchops, but mmdetection's DETRs call it whenever they train on a GPU.
``input`` is ``[N, classes]`` logits and ``target`` ``[N]`` classes, with ``classes`` for the
background. ``weight`` has a factor for each target class, or is empty.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..._runtime.dtypes import widened
from .writing import write


def _terms(
    input: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The logit of the wrong answer, its derivative by the input, and the loss's factor."""
    logits = widened(input.detach())
    positive = target[:, None] == torch.arange(input.shape[1], device=input.device)
    factor = torch.full_like(logits, 1 - alpha).masked_fill(positive, alpha)
    sign = 1 - 2 * positive.to(logits.dtype)
    return sign * logits, sign, factor * weight[target, None] if weight.numel() else factor


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    wrong, _, factor = _terms(input, target, weight, alpha)
    write([output], [factor * wrong.sigmoid() ** gamma * softplus(wrong)])


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Writes the derivative of each term, which mmcv then multiplies by the incoming gradient."""
    wrong, sign, factor = _terms(input, target, weight, alpha)
    miss = wrong.sigmoid()
    slope = miss**gamma * (miss + gamma * (1 - miss) * softplus(wrong))
    write([grad_input], [sign * factor * slope])
