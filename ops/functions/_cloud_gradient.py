"""The backward pass of the point-cloud losses, whose forward pass has found their gradients."""

from torch import Tensor

from .. import _checks, _native
from .._operator import Operator


class CloudGradient(Operator):
    """``grad[b] * slopes[b]``. It takes the cloud too, so that a second derivative raises."""

    schema = "cloud_gradient(Tensor grad, Tensor cloud, Tensor slopes) -> Tensor"

    @staticmethod
    def allocate(grad: Tensor, cloud: Tensor, slopes: Tensor) -> Tensor:
        op = "cloud_gradient"
        _checks.features(op, "cloud", cloud, "BND")
        _checks.wide(op, "slopes", slopes, "cloud", cloud, cloud.shape)
        _checks.wide(op, "grad", grad, "cloud", cloud, cloud.shape[:1])
        return cloud.new_empty(cloud.shape)

    @staticmethod
    def compute(out: Tensor, grad: Tensor, cloud: Tensor, slopes: Tensor) -> _native.Launch | None:
        if not out.numel():
            return None
        return _native.run("approx_emd_backward", cloud, (grad, slopes.contiguous(), out), ())
