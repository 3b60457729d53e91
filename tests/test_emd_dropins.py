"""The drop-ins for PointFlow and MSN, and the compiled modules of MSN and PyTorchEMD."""

import importlib
import sys

import pytest
import torch

import matchops
from matchops.compat import _emd_cuda_extension, emd
from matchops.reference._approx_emd import cost

from .helpers import assert_all_close, assert_close, value_and_grads

pytestmark = pytest.mark.usefixtures("install_is_undone")


def installed(name):
    matchops.compat.install()
    return importlib.import_module(name)


def test_match_cost_runs_nine_levels(device):
    def defined(x, y):
        return cost(x, y, None, None, squared=False, classic=True, levels=9)

    inputs = [torch.rand(2, count, 3, dtype=torch.float64, device=device) for count in (70, 45)]
    assert_all_close(value_and_grads(emd.match_cost, inputs), value_and_grads(defined, inputs))


def test_only_the_tenth_level_reaches_a_far_point(device):
    x, y = torch.tensor([[[[0.0, 0, 0]]], [[[20.0, 0, 0]]]], device=device)
    assert emd.EMD()(x, y).item() == pytest.approx(20)
    assert emd.match_cost(x, y).item() < 1e-6
    with pytest.raises(ValueError, match="levels must be from 1 to 10, got 11"):
        torch.ops.matchops.approx_emd(x, y, None, None, False, (False, False), True, 11)


def test_nn_distance(device):
    x, y = torch.rand(2, 30, 3, device=device), torch.rand(2, 20, 3, device=device)
    squares = (x[:, :, None] - y[:, None]).square().sum(3)
    assert_all_close(emd.nn_distance(x, y), [squares.amin(2), squares.amin(1)])


def test_pointflow_finds_its_losses(tmp_path, monkeypatch):
    (tmp_path / "metrics").mkdir()
    (tmp_path / "metrics/__init__.py").write_text(
        "from .StructuralLosses.match_cost import match_cost\n"
        "from .StructuralLosses.nn_distance import nn_distance\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        metrics = installed("metrics")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "metrics"]:
            del sys.modules[name]
    assert (metrics.match_cost, metrics.nn_distance) == (emd.match_cost, emd.nn_distance)


def test_msns_module(device):
    x, y = (cloud.requires_grad_() for cloud in torch.rand(2, 2, 100, 3, device=device).double())
    squares, match = emd.emdModule()(x, y, 0.005, 50)
    assert (squares.dtype, match.dtype) == (torch.float32, torch.int32)
    assert torch.equal(match.long(), matchops.emd_match(x.float(), y.float()))
    apart = x - y.take_along_dim(match.long()[..., None], 1)
    assert_close(squares, apart.square().sum(2))
    grad = torch.randn_like(squares)
    grad_x, grad_y = torch.autograd.grad(squares, (x, y), grad)
    assert_close(grad_x, 2 * grad[..., None] * apart, 1e-5)
    assert not grad_y.any()


def test_msns_compiled_module(device):
    module, (x, y) = installed("emd"), torch.rand(2, 2, 100, 3, device=device)
    squares, match, grad_x = x.new_zeros(2, 100), x.new_zeros(2, 100).int(), torch.ones_like(x)
    assert module.forward(x, y, squares, match, *[None] * 10, 0.005, 50) == 1
    grad = torch.randn_like(squares)
    assert module.backward(x, y, grad_x, grad, match) == 1
    expected = value_and_grads(lambda *t: emd.emdModule()(*t, 0.005, 50)[0], [x, y], grad)
    assert_all_close([squares, grad_x - 1], expected[:2])


def test_a_folder_named_emd_keeps_its_files_and_a_module_is_not_hidden(tmp_path, monkeypatch):
    (tmp_path / "emd").mkdir()
    (tmp_path / "emd/emd_module.py").write_text("import emd")
    monkeypatch.syspath_prepend(tmp_path)
    assert installed("emd.emd_module").emd.earth_mover_distance is emd.earth_mover_distance
    del sys.modules["emd"]
    (tmp_path / "emd.py").write_text("mine = True")
    importlib.invalidate_caches()
    assert installed("emd").mine


def test_pytorch_emds_compiled_module(device, monkeypatch):
    monkeypatch.setattr(_emd_cuda_extension, "_PAIRS_AT_ONCE", 2 * 70 * 45)
    module = installed("emd_cuda")
    x, y = (100 + torch.rand(3, count, 3, device=device) for count in (70, 45))
    match, grad = module.approxmatch_forward(x, y), torch.randn(3, device=device)
    assert match.shape == (3, 45, 70)
    assert match.is_contiguous()
    actual = module.matchcost_forward(x, y, match), *module.matchcost_backward(grad, x, y, match)
    expected = value_and_grads(emd.EarthMoverDistanceFunction.apply, [x, y], grad)
    assert_all_close(actual, expected, 1e-4)
    with pytest.raises(ValueError, match=r"match must have shape \(3, 45, 70\), got \(3, 70, 45"):
        module.matchcost_forward(x, y, match.mT)
