"""Comparison with the reference, and tensors in awkward layouts."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from matchops._runtime import plain_form, private
from matchops.compat import _install

ROOT = Path(__file__).parent.parent
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES = list(TOLERANCE)


def name_of(value):
    """A test id for a spec or a dtype."""
    return str(value).removeprefix("torch.")


def assert_close(actual, expected, tolerance=None, what="value"):
    """‖actual - expected‖ <= tolerance · ‖expected‖, by default for the dtype of ``actual``.

    Infinities must be equal.
    """
    assert actual.shape == expected.shape, what
    tolerance = tolerance or TOLERANCE[actual.dtype]
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    infinite = expected.isinf() & (actual == expected)
    error, norm = (t.masked_fill(infinite, 0).norm().item() for t in (actual - expected, expected))
    assert error <= tolerance * norm < torch.inf, f"{what} is off by {error:.2e} in {norm:.2e}"


def value_and_grads(function, inputs, grad=None):
    """``[out, *gradients]``. The upstream gradient defaults to a fixed random one."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    if not out.requires_grad:
        return [out]
    if grad is None:
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        grad = torch.empty_like(out).copy_(grad)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))]


def assert_all_close(actual, expected, tolerance=None, by_dtype=TOLERANCE):
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        what = f"gradient {index - 1}" if index else "value"
        assert_close(a, e, tolerance or by_dtype[a.dtype], what)


def assert_all_equal(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        assert torch.equal(a, e)


def check(spec, inputs, options, arrange_grad=lambda grad: grad):
    """Compare value and gradients with the reference in float64, and return them.

    It runs in deterministic mode, where memory that a kernel fails to write holds NaN and so cannot
    pass by luck, and then as it does for users.
    """
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    grad = None

    def run():
        nonlocal grad
        out = spec.function(*leaves, **options)
        if grad is None:
            grad = arrange_grad(torch.randn_like(out))
        assert out.requires_grad == spec.differentiable
        grads = torch.autograd.grad(out, leaves, grad) if spec.differentiable else ()
        return [out.detach(), *grads]

    with deterministic():
        runs = [run()]
    if not spec.always_repeatable and inputs[0].is_cuda:
        with usual_kernels_in_filled_memory():
            runs.append(run())
    run()  # which records the launches that the next run replays
    runs.append(run())
    exact = [tensor.double() for tensor in inputs]
    reference = spec.oracle(*inputs, **options) if spec.oracle else spec.reference
    expected = value_and_grads(lambda *args: reference(*args, **options), exact, grad)
    tolerance = spec.tolerance[runs[0][0].dtype] if spec.composite else None
    for results in runs:
        assert all(a.dtype == t.dtype for a, t in zip(results[1:], inputs, strict=False))
        assert_all_close(results, expected, tolerance, spec.tolerance)
    return runs[0]


def check_non_finite(spec, inputs, options, grad):
    """The results are finite just where the reference's are, and agree with them there."""
    actual = value_and_grads(lambda *args: spec.function(*args, **options), inputs, grad)
    exact = [tensor.double() for tensor in inputs]
    expected = value_and_grads(lambda *args: spec.reference(*args, **options), exact, grad)
    for a, e in zip(actual, expected, strict=True):
        assert torch.equal(a.isfinite(), e.isfinite())
        assert_close(a[e.isfinite()], e[e.isfinite()], spec.tolerance[a.dtype])


@contextmanager
def deterministic():
    """Deterministic mode, in which ``torch.empty`` also fills results and scratch with NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with patch.multiple(private, empty_cpu=None, empty_cuda=None, raw_alloc=None):
            yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def usual_kernels_in_filled_memory():
    with deterministic(), patch("torch.are_deterministic_algorithms_enabled", lambda: False):
        yield


@contextmanager
def without_kernels():
    """Every device is one that has no kernels, and has not been warned of."""
    plain_form._warn_once.cache_clear()
    with (
        patch.object(private, "is_plain", lambda tensors: False),
        patch.object(plain_form, "has_kernels", lambda tensor: False),
    ):
        yield


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


INSTALLED = (
    *("spatial_correlation_sampler", "DCNv4", "MultiScaleDeformableAttention", "alt_cuda_corr"),
    *("pointnet2_ops", "knn_cuda", "simple_knn", "chamfer", "chamfer_3D", "pointnet2", "pytorch3d"),
    *("emd", "emd_cuda", "corr_sampler", "mmcv", "groundingdino"),
)


def forget_installed():
    """Removes the modules that ``matchops.compat.install()`` supplies, and returns them."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _install._LAST_RESORT]
    paths = [path for path in sys.modules if path.partition(".")[0] in INSTALLED]
    return {path: sys.modules.pop(path) for path in paths}


class Calls(TorchDispatchMode):
    """Collects the calls of matchops' ops as ``(op, args)``, and the tensors that they return.
    Those that only prepare a pyramid are left out."""

    def __init__(self):
        super().__init__()
        self.calls, self.results = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if op.namespace == "matchops" and "::pyramid_" not in op.name():
            self.calls.append((op, args))
            self.results += [out] if torch.is_tensor(out) else out
        return out


def _reordered(tensor, order):
    """The same values with the dimensions in memory in ``order``, slowest first."""
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def _channels_last(tensor):
    return _reordered(tensor, [0, *range(2, tensor.ndim), 1])


def _inside(tensor, dim, start, step, extra, arrange=torch.Tensor.contiguous):
    """The same values as a slice of a larger tensor that is NaN elsewhere."""
    shape = list(tensor.shape)
    stop = start + shape[dim] * step
    shape[dim] = stop + extra
    index = (slice(None),) * (dim % tensor.ndim) + (slice(start, stop, step),)
    return arrange(tensor.new_full(shape, torch.nan))[index].copy_(tensor)


def _misaligned(tensor):
    return _inside(tensor.flatten(), 0, 1, 1, 0).view(tensor.shape)


_OF_MATRICES = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": _channels_last,
    "transposed": lambda t: t.mT.contiguous().mT,
    "reversed": lambda t: _reordered(t, list(reversed(range(t.ndim)))),
    "every_other_channel": lambda t: _inside(t, 1, 0, 2, 0),
    "every_other_column": lambda t: _inside(t, -1, 1, 2, 0),
    "cropped": lambda t: _inside(t, -1, 4, 1, 4),
    "channels_last_slice": lambda t: _inside(t, 1, 8, 1, 8 - t.shape[1] % 8, _channels_last),
    "channels_last_strided": lambda t: _inside(t, 1, 1, 2, 0, _channels_last),
    "misaligned": _misaligned,
    "expanded_batch": lambda t: t[:1].expand_as(t),
    "expanded_channels": lambda t: t[:, :1].expand_as(t),
    "expanded_columns": lambda t: t[..., :1].expand_as(t),
}
# A vector is arranged as a column would be.
LAYOUTS = {
    name: lambda t, arrange=arrange: arrange(t) if t.ndim > 1 else arrange(t[:, None])[:, 0]
    for name, arrange in _OF_MATRICES.items()
}


def golden(family):
    """The records of one original in data/originals.npz, as ``{array name or "args": value}``."""
    records = {}
    with np.load(ROOT / "tests/data/originals.npz") as archive:
        for key in archive:
            record, name = key.split("/")
            if record.rpartition(".")[0] == family:
                array = archive[key]
                value = json.loads(str(array)) if name == "args" else torch.from_numpy(array)
                records.setdefault(record, {})[name] = value
    assert records
    return list(records.values())
