"""The backward pass of the point-cloud losses, whose forward pass has found their gradients."""

import torch
from torch import Tensor

from .. import _checks
from .._operator import Operator


class CloudGradient(Operator):
    """``grad[b] * slopes[b]``. It takes the cloud too, so that a second derivative raises."""

    schema = "cloud_gradient(Tensor grad, Tensor cloud, Tensor slopes) -> Tensor"

    @staticmethod
    def allocate(grad: Tensor, cloud: Tensor, slopes: Tensor) -> Tensor:
        op = "cloud_gradient"
        _checks.features(op, "cloud", cloud, "BND")
        wide = torch.promote_types(cloud.dtype, torch.float32)
        if slopes.dtype != wide:
            raise TypeError(f"{op}: slopes must be {wide}, got {slopes.dtype}")
        _checks.beside(op, "cloud", cloud, "slopes", slopes)
        _checks.like(op, "slopes", slopes, "cloud", slopes, cloud.shape)
        _checks.like(op, "grad", grad, "slopes", slopes, cloud.shape[:1])
        return cloud.new_empty(cloud.shape)

    @staticmethod
    def compute(out: Tensor, grad: Tensor, cloud: Tensor, slopes: Tensor) -> None:
        torch.mul(slopes, grad[:, None, None], out=out)
