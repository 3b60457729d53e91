"""matchops.compat.patch on the models of transformers and torchvision."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
import transformers
from skimage.data import stereo_motorcycle
from torch import nn

from matchops.compat import patch

from .helpers import Calls, assert_all_close, assert_close
from .onnx_export import each_exporter, export
from .transformers_models import FAMILIES

# One for each way in which a layer reaches its sampling: a submodule, a global, an attribute.
FORMS = "rt_detr", "mask2former", "d_fine"


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision")


def ops_of(function, *args):
    with Calls() as seen:
        function(*args)
    return [op.name().partition("::")[2] for op, _ in seen.calls]


def attention_layers(model):
    return [module for module in model.modules() if hasattr(module, "sampling_offsets")]


def attention_and_grads(family, model, images):
    """What the model's attention layers give, and the parameters' gradients for all of that."""
    outs = []
    for layer in attention_layers(model):
        layer.register_forward_hook(lambda _, __, out: outs.append(out[0].flatten()))
    family.call(model, images)
    out = torch.cat(outs)
    out.double().sin().sum().backward()
    grads = {name: p.grad.flatten() for name, p in model.named_parameters() if p.grad is not None}
    kinds = "", "sampling_offsets", "attention_weights"
    return [out, *(torch.cat([g for name, g in grads.items() if kind in name]) for kind in kinds)]


def test_every_family_is_in_the_table():
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    found = {file.parent.name for file in files if b"self.sampling_offsets" in file.read_bytes()}
    if found - set(FAMILIES):
        pytest.skip(f"this transformers has further families: {found - set(FAMILIES)}")
    assert found == {name for name, its in FAMILIES.items() if hasattr(transformers, its.model)}


@pytest.mark.filterwarnings("error:patch")
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_family_runs_on_matchops_and_agrees(family, device):
    """In float64, as some of these models magnify float32's rounding to 1e-4."""
    images = torch.randn(2, 3, 64, 64, dtype=torch.float64, device=device)
    theirs = family.build().to(images)
    ours = copy.deepcopy(theirs)
    names = patch(ours)
    assert len(names) == len(attention_layers(ours)) > 0
    assert patch(ours) == names
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert ops_of(family.call, ours, images) == ["deform_attention"] * len(names)
    assert ops_of(family.call, theirs, images) == []
    assert_all_close(*(attention_and_grads(family, m, images) for m in (ours, theirs)), 1e-6)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_in_float32(form, autocast, device):
    family, images = FAMILIES[form], torch.randn(2, 3, 64, 64, device=device)
    theirs = family.build().to(device)
    patch(ours := copy.deepcopy(theirs))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual, expected = (attention_and_grads(family, m, images) for m in (ours, theirs))
    assert_close(actual[0], expected[0], 1.5e-2 if autocast else 1e-4)
    assert_close(actual[1], expected[1], 5e-2 if autocast else 1e-4)


def hidden_state(model):
    def run(images):
        out = model(images)
        return out.get("pixel_decoder_last_hidden_state", out.get("last_hidden_state")).sum(1)

    return run


@pytest.mark.parametrize("form", [*FORMS, "rt_detr_v2"])
def test_it_is_saved_and_loaded(form, tmp_path):
    model, images, file = FAMILIES[form].build(), torch.randn(1, 3, 64, 64), io.BytesIO()
    patch(model)
    torch.save(model, file)
    file.seek(0)
    expected = hidden_state(model)(images)
    for whole in torch.load(file, weights_only=False), copy.deepcopy(model):
        assert "deform_attention" in ops_of(whole, images)
        assert torch.equal(hidden_state(whole)(images), expected)
    model.save_pretrained(tmp_path)
    assert_close(hidden_state(type(model).from_pretrained(tmp_path))(images), expected, 1e-4)


@pytest.mark.tracing
@pytest.mark.parametrize("form", FORMS)
def test_it_compiles_with_our_op_in_the_graph(form):
    if form != "mask2former" and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 cannot compile the stock model either")
    model, images, graphs = FAMILIES[form].build(), torch.randn(1, 3, 64, 64), []
    patch(model)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(hidden_state(compiled)(images), hidden_state(model)(images))
    assert "matchops.deform_attention" in "".join(graphs)


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return hidden_state(self.model)(images)


@pytest.mark.tracing
@each_exporter
@pytest.mark.parametrize("form", FORMS)
def test_it_exports_to_onnx(form, dynamo, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # which the stock D-FINE needs too
    patch(model := Hidden(FAMILIES[form].build()))
    example, images = torch.randn(2, 1, 3, 64, 64)
    operators, run = export(model, [example], [images], dynamo, tmp_path / "model.onnx")
    assert "GridSample" in operators
    assert_close(run(images), model(images), 1e-4)


def test_it_names_the_layers_that_it_leaves():
    for family in "d_fine", "rt_detr_v2":
        model = FAMILIES[family].build(decoder_method="discrete")
        with pytest.warns(UserWarning, match=r"left decoder.layers.0.encoder_attn .* 'discrete'"):
            assert patch(model) == []
    unknown = nn.ModuleDict({"sampling_offsets": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match="left 1 unchanged, as it is a deformable attention that"):
        assert patch(nn.Sequential(nn.ReLU(), unknown)) == []
    with pytest.warns(UserWarning, match="found no layer to change in Linear"):
        assert patch(nn.Linear(2, 2)) == []
    with pytest.raises(TypeError, match=re.escape("patch: model must be a torch.nn.Module, got")):
        patch(print)


def test_torchvisions_raft(torchvision, device):
    theirs = torchvision.models.optical_flow.raft_small().to(device)
    ours = copy.deepcopy(theirs)
    assert patch(ours) == ["corr_block"]
    crops = (torch.from_numpy(image[100:228, 300:460]) for image in stereo_motorcycle()[:2])
    images = [crop.movedim(2, 0)[None].contiguous().to(device) / 128 - 1 for crop in crops]
    results = []
    for model in ours, theirs:
        flows = torch.stack(model(*images, num_flow_updates=4))
        flows.square().mean().backward()
        encoder, rest = model.feature_encoder, model.update_block
        grads = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (encoder, rest)]
        results.append([flows, *grads])
    assert_close(results[0][0], results[1][0], 1e-4)
    # A ReLU that falls on the other side changes a gradient by much more than it does a flow.
    assert_all_close(results[0], results[1], 5e-3)
    assert ops_of(copy.deepcopy(ours), *images, 2) == ["correlation_pyramid"] * 2


class TwoLookups(nn.Module):
    def __init__(self, torchvision):
        super().__init__()
        self.block = torchvision.models.optical_flow.raft.CorrBlock(num_levels=2, radius=1)
        self.align = torchvision.ops.DeformConv2d(8, 4, 3, padding=1)

    def forward(self, first, second):
        self.block.build_pyramid(first, second)
        offset = self.block.index_pyramid(centroids_coords=3 + first[:, :2])
        return self.align(second, offset, self.block.index_pyramid(3 + second[:, :2])[:, :9])


@pytest.mark.tracing
@each_exporter
def test_torchvisions_layers_compile_and_export(torchvision, dynamo, tmp_path):
    theirs, (examples, inputs) = TwoLookups(torchvision), torch.randn(2, 2, 2, 8, 6, 7)
    ours = copy.deepcopy(theirs)
    assert patch(ours) == ["block", "align"]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    _, run = export(ours, list(examples), list(inputs), dynamo, tmp_path / "model.onnx")
    assert_all_close([compiled(*inputs), run(*inputs)], [theirs(*inputs)] * 2, 1e-4)


@pytest.mark.parametrize("autocast", [None, torch.float32, torch.bfloat16], ids=str)
def test_torchvisions_deformable_convolution(torchvision, autocast, device):
    if autocast == torch.bfloat16 and device == "cpu":
        pytest.skip("torchvision has no bfloat16 on the CPU")
    theirs = torchvision.ops.DeformConv2d(16, 8, 3, stride=2, padding=1, groups=2).to(device)
    ours, seen = copy.deepcopy(theirs), []
    ours.register_forward_hook(lambda *_: seen.append(True))
    assert patch(ours) == [""]
    assert isinstance(ours, torchvision.ops.DeformConv2d)
    shapes, results = [(2, 16, 9, 11), (2, 36, 5, 6), (2, 18, 5, 6)], []
    inputs = [torch.randn(s, device=device, dtype=autocast, requires_grad=True) for s in shapes]
    for layer in ours, theirs:
        with torch.autocast(device, torch.bfloat16, enabled=autocast is not None):
            out = layer(*inputs)
        results.append([out, *torch.autograd.grad(out.sum(), [*inputs, *layer.parameters()])])
    assert seen == [True]
    assert results[0][0].dtype == results[1][0].dtype
    assert_all_close(*results, 1.5e-2 if autocast == torch.bfloat16 else 1e-4)
    assert ops_of(ours, *(tensor.float() for tensor in inputs)) == ["deform_conv2d"]


def test_it_drops_nothing_that_a_user_has_added(torchvision):
    class Doubled(torchvision.ops.DeformConv2d):
        def forward(self, input, offset):
            return 2 * super().forward(input, offset)

    class Named(torchvision.ops.DeformConv2d):
        name = "mine"

    normed = nn.utils.parametrizations.weight_norm(torchvision.ops.DeformConv2d(2, 2, 1))
    model = nn.ModuleList([Doubled(2, 2, 1), Named(2, 2, 1), normed])
    with pytest.warns(UserWarning, match="patch: left") as caught:
        assert patch(model) == ["1"]
    assert [str(warning.message) for warning in caught] == [
        "patch: left 0 unchanged, as its forward has been replaced",
        "patch: left 2 unchanged, as it is parametrised; call patch before that",
    ]
    assert model[1].name == "mine"
