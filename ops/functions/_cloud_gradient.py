"""The backward pass of ``approx_emd``, whose forward pass has found its gradients."""

from typing import Any, NoReturn

from torch import Tensor

from .._runtime import checks, native
from .._runtime.function import OpFunction, fold_into_batch
from .._runtime.operator import NoOptions, Op


class _CloudGradientFunction(OpFunction):
    """The op takes the cloud, which it does not read, so that a second derivative comes here."""

    @staticmethod
    def forward(grad: Tensor, cloud: Tensor, slopes: Tensor, options: NoOptions) -> Tensor:
        return _CLOUD_GRADIENT.forward(grad, cloud, slopes, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "approx_emd has no second derivative, as it does not keep its plan. Use "
            "matchops.reference.approx_emd, which takes O(N * M) memory, or matchops.emd"
        )

    jvp = backward
    vmap = classmethod(fold_into_batch)


def _allocate(grad: Tensor, cloud: Tensor, slopes: Tensor, _: NoOptions) -> Tensor:
    op = "cloud_gradient"
    checks.features(op, "cloud", cloud, "BND")
    checks.wide(op, "slopes", slopes, "cloud", cloud, cloud.shape)
    checks.wide(op, "grad", grad, "cloud", cloud, cloud.shape[:1])
    return cloud.new_empty(cloud.shape)


def _compute(
    out: Tensor, grad: Tensor, cloud: Tensor, slopes: Tensor, _: NoOptions
) -> native.Launch | None:
    if not out.numel():
        return None
    return native.run("approx_emd_backward", cloud, (grad, slopes.contiguous(), out), ())


def _plain(grad: Tensor, cloud: Tensor, slopes: Tensor, _: NoOptions) -> Tensor:
    return grad[:, None, None] * slopes


_CLOUD_GRADIENT = Op(
    "cloud_gradient(Tensor grad, Tensor cloud, Tensor slopes) -> Tensor",
    NoOptions,
    _allocate,
    _compute,
    _plain,
    _CloudGradientFunction,
)
_NO_OPTIONS = NoOptions()


def cloud_gradient(grad: Tensor, cloud: Tensor, slopes: Tensor) -> Tensor:
    """``grad[b] * slopes[b]``, in the dtype of the cloud."""
    return _CLOUD_GRADIENT(grad, cloud, slopes, _NO_OPTIONS)
