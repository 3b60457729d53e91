"""matchops.compat.install(), and the compiled modules that only it offers."""

import importlib
import importlib.util
import pickle
import subprocess
import sys
import types

import pytest
import torch

import matchops
from matchops.compat import dcnv4, spatial_correlation_sampler

from .helpers import (
    INSTALLED,
    assert_all_close,
    assert_all_equal,
    assert_close,
    forget_installed,
    value_and_grads,
)
from .specs.attention import ATTENTION, LEVELS, PLAIN

pytestmark = pytest.mark.usefixtures("install_is_undone")


def installed(name):
    matchops.compat.install()
    return importlib.import_module(name)


@pytest.mark.parametrize(
    ("path", "name", "source"),
    [
        ("spatial_correlation_sampler", "spatial_correlation_sample", spatial_correlation_sampler),
        (
            "spatial_correlation_sampler.spatial_correlation_sampler",
            "SpatialCorrelationSampler",
            spatial_correlation_sampler,
        ),
        ("DCNv4", "DCNv4", dcnv4),
        ("DCNv4.modules", "FlashDeformAttn", dcnv4),
        ("DCNv4.modules.dcnv4", "DCNv4", dcnv4),
        ("DCNv4.modules.flash_deform_attn", "FlashDeformAttn", dcnv4),
        ("DCNv4.functions", "DCNv4Function", dcnv4),
        ("DCNv4.functions.dcnv4_func", "DCNv4Function", dcnv4),
        ("DCNv4.functions.flash_deform_attn_func", "FlashDeformAttnFunction", dcnv4),
    ],
)
def test_imports_resolve(path, name, source):
    matchops.compat.install()
    scope = {}
    exec(f"import {path}\nfrom {path} import {name} as one\nother = {path}.{name}", scope)
    assert scope["one"] is scope["other"] is getattr(source, name)
    assert importlib.util.find_spec(path).name == path


def test_it_wins_over_an_installed_original(tmp_path, monkeypatch):
    (tmp_path / "DCNv4").mkdir()
    for name in "__init__", "ext":
        (tmp_path / f"DCNv4/{name}.py").write_text("raise RuntimeError('the original')")
    monkeypatch.syspath_prepend(tmp_path)
    assert installed("DCNv4").DCNv4 is dcnv4.DCNv4
    with pytest.raises(ModuleNotFoundError, match=r"DCNv4\.ext"):
        importlib.import_module("DCNv4.ext")


@pytest.mark.filterwarnings("error")
def test_a_second_call_does_nothing():
    names = [name for name in INSTALLED if name not in ("mmcv", "groundingdino")]  # not supplied
    assert list(map(installed, names)) == list(map(installed, names))


def test_it_says_when_it_comes_too_late():
    sys.modules["alt_cuda_corr"] = original = types.ModuleType("alt_cuda_corr")
    with pytest.warns(UserWarning, match="alt_cuda_corr has been imported already"):
        assert installed("alt_cuda_corr") is not original


def test_a_model_that_was_built_under_it_is_stored_without_it():
    layer = installed("spatial_correlation_sampler").SpatialCorrelationSampler(patch_size=3)
    stored = pickle.dumps(layer)
    forget_installed()
    assert pickle.loads(stored)(*torch.ones(2, 1, 1, 4, 4)).shape == (1, 3, 3, 4, 4)


def wrapped(forward, backward):
    """What the users of a compiled module write around it."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return forward(*tensors)

        @staticmethod
        def backward(ctx, grad):
            grads = backward(*ctx.saved_tensors, grad)
            assert all(grad.is_contiguous() for grad in grads)
            return tuple(grads)

    return Function.apply


@pytest.mark.parametrize("autocast", [False, True])
def test_multi_scale_deformable_attention(autocast, device):
    module, shapes = installed("MultiScaleDeformableAttention"), torch.tensor(LEVELS, device=device)
    function = wrapped(
        lambda value, *rest: module.ms_deform_attn_forward(value, shapes, None, *rest, 64),
        lambda value, *rest: module.ms_deform_attn_backward(value, shapes, None, *rest, 64),
    )
    inputs = ATTENTION.inputs(PLAIN, device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual = value_and_grads(function, inputs)
    expected = value_and_grads(
        lambda value, *points: matchops.reference.deform_attention(value, LEVELS, *points),
        [tensor.double() for tensor in inputs],
    )
    assert actual[0].dtype == torch.float32
    assert_all_close(actual, expected, 1e-4)


def lookup_inputs(lookups, device="cpu"):
    maps = torch.randn(2, 6, 7, 8), torch.randn(2, 4, 5, 8)
    return [tensor.to(device) for tensor in (*maps, 5 * torch.rand(2, lookups, 6, 7, 2))]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("lookups", [1, 3])
def test_alt_cuda_corr(lookups, autocast, device):
    module, inputs = installed("alt_cuda_corr"), lookup_inputs(lookups, device)

    def forward(*tensors):
        (volume,) = module.forward(*tensors, 2)
        assert volume.is_contiguous()
        assert volume.dtype == torch.float32
        return volume

    def defined(*tensors):
        first, second, coords = (tensor.movedim(-1, 1) for tensor in tensors)
        dy_slow = [
            matchops.reference.correlation_lookup(first, second, c, 2) for c in coords.unbind(2)
        ]
        return torch.stack(dy_slow, 1).unflatten(2, (5, 5)).transpose(2, 3).flatten(2, 3)

    expected = value_and_grads(defined, [tensor.double() for tensor in inputs])
    for function in forward, wrapped(forward, lambda *tensors: module.backward(*tensors, 2)):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert_all_close(value_and_grads(function, inputs), expected, 1e-4)


def test_alt_cuda_corr_has_dx_as_its_slow_index():
    second, middle = torch.arange(9.0).view(1, 3, 3, 1), torch.ones(1, 1, 1, 1, 2)
    (volume,) = installed("alt_cuda_corr").forward(torch.ones(1, 1, 1, 1), second, middle, 1)
    assert_close(volume.flatten(), torch.tensor([0.0, 3, 6, 1, 4, 7, 2, 5, 8]))


def test_alt_cuda_corr_without_lookups():
    module, inputs = installed("alt_cuda_corr"), lookup_inputs(0)
    (volume,) = module.forward(*inputs, 1)
    assert volume.shape == (2, 0, 9, 6, 7)
    assert_all_equal(module.backward(*inputs, volume, 1), map(torch.zeros_like, inputs))


def test_alt_cuda_corrs_mistakes():
    module, (first, second, coords) = installed("alt_cuda_corr"), lookup_inputs(1)
    with pytest.raises(TypeError, match="alt_cuda_corr: fmap1 must be a tensor, got NoneType"):
        module.forward(None, second, coords, 1)
    with pytest.raises(ValueError, match=r"fmap2 must have shape \(2, 8, 4, 8\), got \(2, 8, 4, 5"):
        module.forward(first, second.movedim(3, 1), coords, 1)
    with pytest.raises(ValueError, match=r"coords must have shape \[B, N, H, W, 2\], got \(2, 6,"):
        module.forward(first, second, coords[:, 0], 1)
    with pytest.raises(ValueError, match=r"corr_grad must have shape \(2, 1, 9, 6, 7\), got"):
        module.backward(first, second, coords, torch.ones(2, 9, 6, 7), 1)


SCRIPT = """
import multiprocessing, sys
import beside, spatial_correlation_sampler as sampler

def report():
    print(__name__, sampler.SpatialCorrelationSampler.__module__, sys.argv[1:], flush=True)

if __name__ == "__main__":
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    sys.exit(3)
"""


@pytest.mark.parametrize("command", [["project/train.py"], ["-m", "train"]], ids=["file", "module"])
def test_a_script_and_its_children_run_under_it(command, tmp_path):
    folder = tmp_path if command[0] == "-m" else tmp_path / "project"
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "beside.py").touch()
    arguments = ["-m", "--help", "--", "x"]
    command = [sys.executable, "-m", "matchops.compat", *command, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    rest = f"matchops.compat.spatial_correlation_sampler {arguments}"
    assert done.stdout.splitlines() == [f"__main__ {rest}", f"__mp_main__ {rest}"], done.stderr
    assert done.returncode == 3
