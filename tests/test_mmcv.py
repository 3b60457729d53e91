"""compat.mmcv against the definitions, and mmcv._ext as mmcv's Python files call it."""

import importlib
import importlib.machinery
import sys

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, conv2d, one_hot

import matchops
from matchops import reference
from matchops.compat import mmcv, msda

from .dropins import LEVELS
from .helpers import assert_all_close, assert_all_equal, assert_close, value_and_grads


@pytest.fixture
def packages(install_is_undone, tmp_path, monkeypatch):
    """mmcv and groundingdino with nothing compiled."""
    for name in "mmcv", "groundingdino":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    matchops.compat.install()
    return tmp_path


@pytest.fixture
def ext(packages):
    return importlib.import_module("mmcv._ext")


def randn(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


def written(function, *results):
    """What ``function`` leaves in zeros like those tensors."""
    targets = [torch.zeros_like(result) for result in results]
    assert function(*targets) is None
    return targets


def test_correlation(ext, device):
    first, second = randn(device, *[(2, 3, 9, 12)] * 2)
    layer = mmcv.Correlation(3, 2, stride=(1, 2), padding=(0, 1), dilation_patch=2)
    out, *grads = value_and_grads(layer, [first, second], grad := torch.randn(2, 5, 5, 7, 6))
    options = {"kernel_size": 3, "stride": (1, 2), "padding": (0, 1), "patch_dilation": 2}
    assert_close(out.flatten(1, 2), reference.correlation(first, second, 5, **options))
    assert mmcv.CorrelationFunction.apply(first, second).shape == (2, 3, 3, 11, 14)

    pairs = {"k": (3, 3), "patch": (5, 5), "pad": (0, 1), "d": (1, 2), "dilation": (1, 1)}
    pairs["dilation_patch"] = 2, 2
    sizes = {name + axis: pair[i] for name, pair in pairs.items() for i, axis in enumerate("HW")}
    inputs = grad.to(device), first, second
    assert_all_close(
        written(lambda t: ext.correlation_forward(*inputs[1:], t, **sizes), out), [out]
    )
    assert_all_close(
        written(lambda *t: ext.correlation_backward(*inputs, *t, **sizes), *grads), grads
    )


GEOMETRY = (2, 1), (1, 0), (1, 2)  # stride, padding, dilation
CONVOLUTION = (2, 8, 7, 9), (2, 24, 4, 7), (2, 12, 4, 7), (6, 4, 3, 2), (6,), (2, 6, 4, 7)


def convolution_tensors(device):
    """Whole offsets in one sample, some of which lead to -1."""
    x, offset, *others = randn(device, *CONVOLUTION)
    return x, torch.stack([offset[0], offset[1].round()]), *others


def test_an_offset_has_no_gradient_at_exactly_minus_one(device):
    x, weight = torch.ones(1, 1, 2, 3, device=device), torch.ones(1, 1, 1, 2, device=device)
    offset = torch.zeros(1, 4, 4, 4, device=device)
    grad = value_and_grads(
        lambda o: mmcv.deform_conv2d(x, o, weight, 1, 1), [offset], torch.ones(1, 1, 4, 4)
    )[1]
    # All that is left is the step down from the last row and column.
    assert grad[0, 0].tolist() == [[0] * 4, [0] * 4, [0, -1, -1, -1], [0] * 4]
    assert grad[0, 1].tolist() == [[0] * 4, [0, 0, 0, -1], [0, 0, 0, -1], [0] * 4]


def test_modulated_convolution(ext, device):
    *inputs, grad = convolution_tensors(device)
    x, offset, mask, weight, bias = inputs
    out, *grads = value_and_grads(
        lambda *t: mmcv.modulated_deform_conv2d(*t, *GEOMETRY, 2, 2), inputs, grad
    )
    assert_close(out, reference.deform_conv2d(x, offset, weight, bias, *GEOMETRY, mask), 1e-4)

    names = zip(("stride", "pad", "dilation", "kernel"), (*GEOMETRY, (3, 2)), strict=True)
    sizes = {f"{name}_{axis}": pair[i] for name, pair in names for i, axis in enumerate("hw")}
    sizes |= {"group": 2, "deformable_group": 2, "with_bias": True}
    given = x, weight, bias, x.new_empty(0), offset, mask
    forward = written(
        lambda t: ext.modulated_deform_conv_forward(*given, t, given[3], **sizes), out
    )
    expected = [grads[index] for index in (0, 3, 4, 1, 2)]
    backward = written(
        lambda *t: ext.modulated_deform_conv_backward(*given, given[3], *t, grad, **sizes),
        *expected,
    )
    assert_all_close(forward + backward, [out, *expected])


def test_plain_convolution(ext, device):
    x, offset, _, weight, _, grad = convolution_tensors(device)
    inputs, none = [x, offset, weight], x.new_empty(0)
    expected = value_and_grads(lambda *t: mmcv.deform_conv2d(*t, *GEOMETRY, 2, 2), inputs, grad)
    assert_close(expected[0], reference.deform_conv2d(*inputs, None, *GEOMETRY), 1e-4)

    names = zip(("d", "pad", "dilation", "k"), (*GEOMETRY, (3, 2)), strict=True)
    sizes = {name + axis: pair[i] for name, pair in names for i, axis in enumerate("HW")}
    sizes |= {"group": 2, "deformable_group": 2, "im2col_step": 2}

    def step(out, for_x, for_offset, for_weight):
        ext.deform_conv_forward(x, weight, offset, out, none, none, **sizes)
        ext.deform_conv_backward_input(x, offset, grad, for_x, for_offset, weight, none, **sizes)
        ext.deform_conv_backward_parameters(
            x, offset, grad, for_weight, none, none, scale=1, **sizes
        )

    assert_all_close(written(step, *expected), expected)
    with pytest.raises(
        ValueError, match="deform_conv2d: deform_groups must be 2 for offset, got 1"
    ):
        mmcv.deform_conv2d(*inputs, *GEOMETRY, 2)
    with pytest.raises(ValueError, match="deform_conv2d: groups must be 2 for weight, got 1"):
        mmcv.deform_conv2d(*inputs, *GEOMETRY)


def test_the_packs_start_as_convolutions():
    x = torch.randn(2, 4, 6, 7)
    for pack, share in (mmcv.DeformConv2dPack, 1), (mmcv.ModulatedDeformConv2dPack, 0.5):
        layer = pack(4, 6, 3, padding=1, deformable_groups=2)
        assert_close(layer(x), share * conv2d(x, layer.weight, padding=1))
        assert layer.conv_offset.out_channels == (36 if share == 1 else 54)


def test_a_map_that_is_smaller_than_the_kernel():
    layer, x = mmcv.DeformConv2d(4, 6, 3, padding=1), torch.randn(1, 4, 2, 5)
    assert_close(layer(x, torch.zeros(1, 18, 2, 5)), conv2d(x, layer.weight, padding=1))


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_attention_layer(batch_first, device):
    layer = mmcv.MultiScaleDeformableAttention(16, 2, 2, 3, batch_first=batch_first).eval()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    inner = msda.MSDeformAttn(16, 2, 2, 3)
    inner.load_state_dict(layer.state_dict())
    layer, inner = layer.to(device), inner.to(device)
    query, position, other = randn(device, *[(3, 30, 16)] * 3)
    points, mask = torch.rand(3, 30, 2, 2, device=device), other[..., 0] > 1

    def call(**tensors):
        turned = {name: t if batch_first else t.transpose(0, 1) for name, t in tensors.items()}
        out = layer(**turned, reference_points=points, spatial_shapes=LEVELS, key_padding_mask=mask)
        return out if batch_first else out.transpose(0, 1)

    attention = inner(query + position, points, query, LEVELS, None, mask)
    assert_close(call(query=query, query_pos=position), attention + query)
    assert_close(call(query=query, query_pos=position, residual=other), attention + other)
    assert_close(
        call(query=query, key=position, value=other, identity=position),
        inner(query, points, other, LEVELS, None, mask) + position,
    )


def test_the_attention_layer_with_a_narrower_value():
    layer = mmcv.MultiScaleDeformableAttention(16, 2, 2, value_proj_ratio=0.5)
    assert layer.value_proj.weight.shape == layer.output_proj.weight.shape[::-1] == (8, 16)
    out = layer(
        torch.randn(30, 1, 16), reference_points=torch.rand(1, 30, 2, 4), spatial_shapes=LEVELS
    )
    assert out.shape == (30, 1, 16)


def test_attention_in_both_compiled_modules(ext, device):
    value, location, weight, grad = randn(
        device, (2, 30, 2, 8), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3), (2, 5, 16)
    )
    shapes, points = torch.tensor(LEVELS, device=device), (location.sigmoid(), weight)
    out, *grads = value_and_grads(
        lambda v, *t: reference.deform_attention(v, LEVELS, *t), [value, *points], grad
    )
    given = value, shapes, None, *points
    theirs = written(
        lambda *t: ext.ms_deform_attn_backward(*given, grad, *t, im2col_step=64), *grads
    )
    assert_all_close([ext.ms_deform_attn_forward(*given, im2col_step=64), *theirs], [out, *grads])
    from groundingdino import _C

    assert_all_close(_C.ms_deform_attn_backward(*given, grad, 64), grads)


def line(device, *places):
    return torch.tensor(places, device=device)[:, None] * torch.tensor([1.0, 0, 0], device=device)


def test_ball_query(ext, device):
    xyz, centres = line(device, 9, 0.5, 0, 1, 2, 1.5)[None], line(device, 0, 20)[None]
    index = mmcv.ball_query(1, 2, 4, xyz, centres)
    assert index.tolist() == [[[2, 3, 5, 2], [0, 0, 0, 0]]]
    sizes = {"b": 1, "n": 6, "m": 2, "min_radius": 1, "max_radius": 2, "nsample": 4}
    assert_all_equal(
        written(lambda t: ext.ball_query_forward(centres, xyz, t, **sizes), index), [index]
    )


def test_stacked_clouds(ext, device):
    xyz, centres = line(device, 5, 0, 1, 7, 0.5), line(device, 0, 20, 0)
    counts, centre_counts = torch.tensor([[3, 0, 2], [2, 0, 1]], dtype=torch.int32, device=device)
    index = mmcv.ball_query(0, 2, 3, xyz, centres, counts, centre_counts)
    assert index.tolist() == [[1, 2, 1], [-1, 0, 0], [1, 1, 1]]
    grouped, grad = value_and_grads(
        lambda f: mmcv.grouping_operation(f, index, counts, centre_counts),
        [xyz],
        torch.ones(3, 3, 3),
    )
    assert grouped[:, 0].tolist() == [[0, 1, 0], [0, 5, 5], [0.5] * 3]
    assert grad[:, 0].tolist() == [2, 2, 1, 0, 3]

    def step(found, out, for_xyz):
        ext.stack_ball_query_forward(
            centres, centre_counts, xyz, counts, found, max_radius=2, nsample=3
        )
        ext.stack_group_points_forward(xyz, counts, index, centre_counts, out, b=3, m=3)
        ext.stack_group_points_backward(
            torch.ones_like(out), index, centre_counts, counts, for_xyz, n=5
        )

    assert_all_equal(written(step, index, grouped, grad), [index, grouped, grad])


def test_farthest_points_have_no_rule_for_the_origin(ext, device):
    xyz = line(device, 3, 4, 0, 1)[None]
    index, table = mmcv.furthest_point_sample(xyz, 5), torch.cdist(xyz, xyz)
    assert index.tolist() == [[0, 2, 1, 3, 0]]
    assert torch.equal(mmcv.furthest_point_sample_with_dist(table, 5), index)

    def both(one, other):
        ext.furthest_point_sampling_forward(xyz, None, one, b=1, n=4, m=5)
        ext.furthest_point_sampling_with_dist_forward(table, None, other, b=1, n=4, m=5)

    assert_all_equal(written(both, index, index), [index, index])


def test_nearest_points(ext, device):
    xyz, centres = randn(device, (2, 20, 3), (2, 7, 3))
    distance, index = torch.cdist(centres, xyz).topk(3, largest=False)
    index = index.int()
    assert torch.equal(mmcv.knn(3, xyz, centres), index.mT)
    assert torch.equal(mmcv.knn(3, xyz.mT, centres.mT, True), index.mT)
    assert mmcv.knn(3, xyz[:, :2])[0].tolist() == [[0, 1], [1, 0], [0, 0]]
    for squares, found in (
        written(lambda d, i: ext.knn_forward(xyz, centres, i, d, b=2, nsample=3), distance, index),
        written(lambda d, i: ext.three_nn_forward(centres, xyz, d, i, b=2), distance, index),
    ):
        assert torch.equal(found, index)
        assert_all_close([squares.sqrt(), mmcv.three_nn(centres, xyz)[0]], [distance] * 2)


def test_chamfer_distance(ext, device):
    x, y, for_x, for_y = randn(device, (2, 9, 2), (2, 7, 2), (2, 9), (2, 7))
    results = mmcv.chamfer_distance(x.requires_grad_(), y.requires_grad_())
    assert_close(results[1], torch.cdist(x, y).amin(1).square(), 1e-4)
    assert_all_equal(written(lambda *t: ext.chamfer_distance_forward(x, y, *t), *results), results)
    grads = torch.autograd.grad(results[:2], [x, y], [for_x, for_y])
    given = x, y, *results[2:], for_x, for_y
    assert_all_close(written(lambda *t: ext.chamfer_distance_backward(*given, *t), *grads), grads)


@pytest.mark.parametrize(
    ("name", "function", "shape"),
    [
        ("gather_points", mmcv.gather_points, (2, 5)),
        ("group_points", mmcv.grouping_operation, (2, 5, 3)),
        ("three_interpolate", mmcv.three_interpolate, (2, 5, 3)),
    ],
)
def test_gathering(ext, name, function, shape, device):
    features = torch.randn(2, 4, 9, device=device)
    index = torch.randint(9, shape, dtype=torch.int32, device=device)
    given = [index, *randn(device, shape)][: 1 + (name == "three_interpolate")]
    grad = torch.randn_like(function(features, *given))
    expected = value_and_grads(lambda f: function(f, *given), [features], grad)

    def step(out, for_features):
        getattr(ext, f"{name}_forward")(features, *given, out, b=2, c=4)
        getattr(ext, f"{name}_backward")(grad, *given, for_features, b=2, c=4)

    assert_all_close(written(step, *expected), expected)


@pytest.mark.parametrize("weights", [0, 5])
def test_the_focal_loss(ext, weights, device):
    logits, weight = 30 * torch.randn(12, 4, device=device), torch.rand(weights, device=device)
    logits[:6] /= 30
    target = torch.arange(12, device=device) % 5
    truth = one_hot(target)[:, :4].double()

    def loss(x):
        terms = binary_cross_entropy_with_logits(x, truth, reduction="none")
        terms = terms * (truth - x.sigmoid()).square() * (0.75 - 0.5 * truth)
        return terms * weight[target, None] if weights else terms

    def step(out, slope):
        ext.sigmoid_focal_loss_forward(logits, target, weight, out, gamma=2.0, alpha=0.25)
        ext.sigmoid_focal_loss_backward(logits, target, weight, slope, gamma=2.0, alpha=0.25)

    expected = value_and_grads(loss, [logits.double()], torch.ones_like(truth))
    assert_all_close(written(step, logits, logits), expected)


def test_an_operator_that_we_lack_raises_only_when_it_is_used(ext):
    assert hasattr(ext, "roi_align_forward")  # as mmcv asks when it is imported
    with pytest.raises(NotImplementedError, match=r"mmcv._ext.nms is not among .* compiled mmcv,"):
        ext.nms(torch.zeros(1, 4))


def test_an_original_wins_unless_it_cannot_be_loaded(packages):
    (packages / "mmcv/_ext.py").write_text("mine = True")
    (packages / f"groundingdino/_C{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_text("stale")
    assert importlib.import_module("mmcv._ext").mine is True
    importlib.import_module("groundingdino._C")
    assert sys.modules["groundingdino._C"].__spec__.origin == "matchops.compat.install"
