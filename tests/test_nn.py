import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

import matchops
from matchops.nn import Correlation, CorrelationTranspose, LocalCorr

from .helpers import assert_all_close, assert_close


def test_modules_hold_their_options():
    a, b = torch.randn(2, 1, 3, 9, 10)
    shared = {"patch_dilation": 2, "scale": 0.5}
    options = {"kernel_size": 3, "stride": (1, 2), "padding": 1, "dilation": 2} | shared
    assert torch.equal(Correlation(5, **options)(a, b), matchops.correlation(a, b, 5, **options))
    expected = matchops.correlation_transpose(a, b, (1, 3), **shared)
    assert torch.equal(CorrelationTranspose((1, 3), **shared)(a, b), expected)


def test_options_can_be_read_changed_and_pickled():
    module = CorrelationTranspose(3)
    module.scale = 2.0
    for same in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert repr(same) == "CorrelationTranspose(patch_size=3, patch_dilation=1, scale=2.0)"
        assert same(torch.ones(1, 9, 1, 1), torch.ones(1, 1, 1, 1)).item() == 2
        assert not same.state_dict()


def checkpoint(hidden, out, depthwise, kernel, blocks):
    """Random values under the keys and shapes of the original layer's state dict."""
    shapes = {"out_conv.weight": (out, hidden, 1, 1), "out_conv.bias": (out,)}
    names = ["block1", *(f"hidden_blocks.{j}" for j in range(blocks))]
    for name, inputs in zip(names, [81] + [hidden] * blocks, strict=True):
        shapes[f"{name}.0.weight"] = hidden, 1 if depthwise else inputs, kernel, kernel
        shapes[f"{name}.3.weight"] = hidden, hidden, 1, 1
        for key in "0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var", "3.bias":
            shapes[f"{name}.{key}"] = (hidden,)
    state = {key: torch.randn(shape, dtype=torch.float64) / 4 for key, shape in shapes.items()}
    for name in names:
        state[f"{name}.1.running_var"].abs_()
        state[f"{name}.1.num_batches_tracked"] = torch.tensor(7)
    return state, names


@pytest.mark.parametrize("config", [(16, 2, False, 5, 3), (162, 3, True, 3, 1)], ids=str)
def test_local_corr_loads_the_original_checkpoint(config, device):
    state, blocks = checkpoint(*config)
    layer = LocalCorr(81, *config).double().eval()
    layer.load_state_dict(state)
    x, y, flow = (torch.randn(2, c, n, 9).double() for c, n in ((6, 7), (6, 11), (2, 7)))

    warped = F.grid_sample(y, flow.movedim(1, -1), align_corners=False)
    d = matchops.reference.correlation(x, warped, scale=1 / 6)
    for block in blocks:
        p = {key.removeprefix(f"{block}."): value for key, value in state.items()}
        groups = d.shape[1] // p["0.weight"].shape[1]
        d = F.conv2d(d, p["0.weight"], p["0.bias"], padding="same", groups=groups)
        d = F.batch_norm(d, p["1.running_mean"], p["1.running_var"], p["1.weight"], p["1.bias"])
        d = F.conv2d(d.relu(), p["3.weight"], p["3.bias"])
    d = F.conv2d(d, state["out_conv.weight"], state["out_conv.bias"])

    actual = layer.to(device)(x.to(device), y.to(device), flow.to(device))
    assert_all_close(actual, [d[:, :-2], d[:, -2:]])


def test_local_corr_gives_only_x_a_gradient(device):
    x, y, flow = (torch.randn(2, c, 6, 7, device=device, requires_grad=True) for c in (5, 5, 2))
    LocalCorr().to(device)(x, y, flow)[1].square().sum().backward()
    assert x.grad.abs().sum() > 0
    assert y.grad is None
    assert flow.grad is None


def test_local_corr_keeps_float32_positions_beside_half_features(device):
    layer, volumes = LocalCorr().to(device, torch.bfloat16), []
    layer.block1.register_forward_pre_hook(lambda _, args: volumes.append(args[0]))
    x, y = torch.randn(2, 1, 4, 2, 600, device=device).bfloat16()
    flow = 2 * torch.rand(1, 2, 2, 600, device=device) - 1
    layer(x, y, flow)
    warped = F.grid_sample(y.float(), flow.movedim(1, -1), align_corners=False)
    assert_close(volumes[0], matchops.reference.correlation(x.float(), warped, scale=1 / 4))


def test_local_corr_mistakes():
    with pytest.raises(ValueError, match=r"in_dim must be 81, .* got 49"):
        LocalCorr(49)
    with pytest.raises(ValueError, match="hidden_dim must be a multiple of 81, got 16"):
        LocalCorr(dw=True)
    with pytest.raises(ValueError, match=r"flow must have shape \(1, 2, 4, 5\), got \(1, 4, 5, 2"):
        LocalCorr()(*torch.randn(2, 1, 3, 4, 5), torch.zeros(1, 4, 5, 2))
