"""Each drop-in behaves as its original does in all that is not its numbers."""

import pickle

import pytest
import torch
from torch import nn

import matchops
from matchops.compat import dcnv4, deformops, dkm, flownet2, msda, raft, softsplat
from matchops.compat import spatial_correlation_sampler as sampler

from .dropins import DCN, DROP_INS, FLOW, LEVELS, MAP, NAMES
from .helpers import assert_all_close, assert_close, name_of

each_drop_in = pytest.mark.parametrize("drop_in", DROP_INS.values(), ids=DROP_INS)
each_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=name_of)


def value_and_grads(drop_in, inputs, change=lambda out: out):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = change(drop_in.call(*leaves))
    return [out.detach(), *torch.autograd.grad(out.sin().sum(), leaves[: drop_in.learned])]


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_public_names(module):
    assert sorted(module.__all__) == sorted(NAMES[module].split())
    for name in module.__all__:
        if name.endswith(("Function", "_func", "_Cupy")):
            assert issubclass(getattr(module, name), torch.autograd.Function)


def test_every_module_is_in_the_table():
    listed = {module.__name__.rpartition(".")[2] for module in NAMES}
    assert listed == set(matchops.compat.__all__) - {"install", "patch"}


@each_half
@each_drop_in
def test_float32_under_autocast(drop_in, half, device):
    inputs = drop_in.inputs(device)
    expected = value_and_grads(drop_in, inputs)
    with torch.autocast(device, half):
        actual = value_and_grads(drop_in, inputs)
    assert actual[0].dtype == torch.float32
    assert_all_close(actual, expected, 5e-2 if drop_in.casts else 1e-5)


@pytest.mark.parametrize("autocast", [False, True])
@each_half
@each_drop_in
def test_half_tensors(drop_in, half, autocast, device):
    inputs = drop_in.inputs(device, half)
    with torch.autocast(device, half, enabled=autocast):
        out = drop_in.call(*inputs)
    widens = drop_in.widens or (autocast and drop_in.widens_under_autocast)
    assert out.dtype == (torch.float32 if widens else half)
    assert_close(out, drop_in.call(*(tensor.float() for tensor in inputs)), 3e-2)


@each_drop_in
def test_one_half_tensor_among_others_under_autocast(drop_in, device):
    inputs = [tensor.float() for tensor in drop_in.inputs(device, torch.bfloat16)]
    for index, tensor in enumerate(inputs):
        with torch.autocast(device, torch.bfloat16):
            out = drop_in.call(*inputs[:index], tensor.bfloat16(), *inputs[index + 1 :])
        assert_close(out, drop_in.call(*inputs), 3e-2)


def test_the_sampler_keeps_its_users_float(device):
    features = torch.full((1, 256, 4, 4), 20.0, device=device)
    with torch.autocast(device, torch.float16):
        assert sampler.spatial_correlation_sample(features, features).eq(102400).all()


def test_a_corr_block_keeps_the_dtype_that_it_was_made_in(device):
    first, second = torch.randn(2, 1, *MAP, device=device)
    block, coords = raft.CorrBlock(first, second), 5 * torch.rand(1, *FLOW, device=device).half()
    expected = block(coords.float())
    assert torch.equal(block(coords), expected)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(block(coords), expected)


def test_rafts_all_pairs():
    first, second = torch.randn(2, *MAP), torch.randn(2, 8, 3, 4)
    expected = torch.einsum("bcyx,bcij->byxij", first, second)[:, :, :, None] / 8**0.5
    assert_close(raft.CorrBlock.corr(first, second), expected)


def test_dkms_layer_correlates_in_float32_under_autocast():
    layer, seen = dkm.LocalCorr(), []
    layer.block1.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        layer(*torch.rand(2, 1, *MAP), torch.rand(1, *FLOW))
    assert seen == [torch.float32]


@each_drop_in
def test_the_result_may_be_changed_in_place(drop_in, device):
    def in_place(out):
        out[out == 0] = 1
        return out.mul_(0.5)

    inputs = drop_in.inputs(device)
    expected = value_and_grads(drop_in, inputs, lambda out: out.where(out != 0, 1) / 2)
    assert_all_close(value_and_grads(drop_in, inputs, in_place), expected, 1e-4)


def test_a_subclass_of_a_function_may_call_its_forward_and_backward():
    class Doubled(flownet2.CorrelationFunction):
        @staticmethod
        def backward(ctx, grad):
            return flownet2.CorrelationFunction.backward(ctx, 2 * grad)

    first, second = torch.randn(1, *MAP), torch.randn(1, *MAP, requires_grad=True)
    plain, doubled = (
        torch.autograd.grad(function.apply(first, second, 1, 1, 1).square().sum(), second)[0]
        for function in (flownet2.CorrelationFunction, Doubled)
    )
    assert_close(doubled, 2 * plain)


def test_deformops_hooks_make_a_function():
    class Deform(torch.autograd.Function):
        forward = staticmethod(lambda *args: deformops.forward(*args[:-3], args[-1]))
        setup_context = staticmethod(deformops.setup_context)
        backward = staticmethod(deformops.backward)

    drop_in = DROP_INS["deformops.forward"]
    leaves = [tensor.requires_grad_() for tensor in drop_in.inputs()]
    outs = Deform.apply(*leaves, *DCN, 256, False, 8, 64, True), drop_in.call(*leaves)
    assert_all_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))


LAYERS = [msda.MSDeformAttn, dcnv4.FlashDeformAttn, dcnv4.DCNv4]


@pytest.mark.parametrize("layer", [*LAYERS, matchops.nn.DeformAttention, matchops.nn.Deform2d])
def test_resetting_leaves_a_subclasss_layers_alone(layer):
    class Normalised(layer):
        def __init__(self):
            super().__init__(64)
            self.norm = nn.LayerNorm(64)

    module = Normalised()
    module.value_proj.bias.data.fill_(1)
    module.reset_parameters()
    if layer in LAYERS:
        module.output_proj.bias.data.fill_(1)
        module._reset_parameters()
    assert module.norm.weight.eq(1).all()
    assert not module.value_proj.bias.any()
    assert not module.output_proj.bias.any()


@pytest.mark.parametrize("layer", LAYERS)
def test_the_constructor_calls_an_override_of_the_reset(layer):
    class Own(layer):
        def _reset_parameters(self):
            super()._reset_parameters()
            size = self.K if layer is dcnv4.DCNv4 else self.n_heads
            nn.init.constant_(self.value_proj.bias, size)

    assert Own().value_proj.bias.eq(36 if layer is dcnv4.DCNv4 else 8).all()


ATTENTION = "im2col_step d_model n_levels n_heads n_points"
QUERIES = torch.rand(1, 5, 16), torch.rand(1, 5, 2, 2), torch.rand(1, 30, 16), LEVELS
# A module, its original's import path under install() and attributes, and some arguments.
PICKLES = {
    "sampler": (
        sampler.SpatialCorrelationSampler(3, 5, 2),
        "spatial_correlation_sampler.spatial_correlation_sampler",
        "kernel_size patch_size stride padding dilation dilation_patch",
        torch.rand(2, 1, *MAP),
    ),
    "DCNv4": (
        dcnv4.DCNv4(32, group=2, dw_kernel_size=3, center_feature_scale=True, remove_center=1),
        "DCNv4.modules.dcnv4",
        "offset_scale channels kernel_size stride dilation pad group group_channels dw_kernel_size "
        "center_feature_scale remove_center without_pointwise K",
        torch.rand(1, 1, 16, 32),
    ),
    "FlashDeformAttn": (
        dcnv4.FlashDeformAttn(16, 2, 2),
        "DCNv4.modules.flash_deform_attn",
        ATTENTION,
        QUERIES,
    ),
    "MSDeformAttn": (msda.MSDeformAttn(16, 2, 2), msda.__name__, ATTENTION, QUERIES),
    "flownet2": (
        flownet2.Correlation(2, 1, 2),
        flownet2.__name__,
        "pad_size kernel_size max_displacement stride1 stride2 corr_multiply",
        torch.rand(2, 1, *MAP),
    ),
    "softsplat": (
        softsplat.ModuleSoftsplat("average"),
        softsplat.__name__,
        "strType",
        (torch.rand(1, *MAP), torch.rand(1, *FLOW), None),
    ),
}


@pytest.mark.usefixtures("install_is_undone")
@pytest.mark.parametrize(("module", "path", "attributes", "args"), PICKLES.values(), ids=PICKLES)
def test_a_module_that_was_pickled_with_the_original(module, path, attributes, args):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    stored = type(module).__new__(type(module))
    for name in *vars(nn.Module()), *attributes.split():
        value = getattr(module, name)
        vars(stored)[name] = int(value) if name == "remove_center" else value
    ours, theirs = (f"c{name}\n".encode() for name in (type(module).__module__, path))
    pickled = pickle.dumps(stored, protocol=2).replace(ours, theirs)
    assert theirs in pickled
    matchops.compat.install()
    loaded = pickle.loads(pickled)
    assert torch.equal(loaded(*args), module(*args))
    assert repr(loaded).startswith(type(module).__name__)
