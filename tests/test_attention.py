"""What deformable attention does beyond the contract, and its layers inside a real model."""

import pytest
import torch
from transformers import DeformableDetrConfig, ResNetConfig
from transformers.models.deformable_detr import modeling_deformable_detr as detr

import matchops
from matchops.compat.dcnv4 import FlashDeformAttn, FlashDeformAttnFunction
from matchops.compat.msda import MSDeformAttn, MSDeformAttnFunction

from .helpers import (
    assert_all_close,
    assert_all_equal,
    assert_close,
    check,
    check_non_finite,
    value_and_grads,
)
from .specs.attention import ATTENTION, CASES, LEVELS, PLAIN, attend, encoder


def test_fractions_survive_in_a_wide_level(device):
    """In float32, location * 100,000 is rounded to a hundredth of a cell."""
    case = attend(1, 200, 1, 8, 2, levels=((2, 100_000),))
    check(ATTENTION, ATTENTION.inputs(case, device), case.options)


@pytest.mark.parametrize("queries", [4, 350], ids=["decoder", "encoder"])
def test_non_finite_values_do_not_reach_a_point_outside(queries, device):
    value, location, weight = ATTENTION.inputs(attend(1, queries, 1, 8, 2), device)
    inputs = [value.fill_(torch.nan), location + 50, weight.fill_(torch.inf)]
    for result in value_and_grads(ATTENTION.bound(attend()), inputs):
        assert not result.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["value", "weight", "grad"])
def test_non_finite_numbers_reach_only_what_they_touch(where, bad, dtype, device):
    case = encoder(1, 2, 32, 4, place=lambda noise: 0.5 + 0.3 * noise.tanh())
    inputs = value, _, weight = ATTENTION.inputs(case, device, dtype)
    tensors = {"value": value, "weight": weight, "grad": torch.randn_like(value).flatten(2)}
    tensors[where][0, 130].view(-1)[3] = bad
    check_non_finite(ATTENTION, inputs, case.options, tensors["grad"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["decoder", "pyramid", "encoder_far"])
def test_only_the_gradient_of_the_value_may_change_from_run_to_run(name, dtype, device):
    function, inputs = ATTENTION.bound(CASES[name]), ATTENTION.inputs(CASES[name], device, dtype)
    first, second = (value_and_grads(function, inputs) for _ in range(2))
    del first[1], second[1]
    assert_all_equal(first, second)


@pytest.mark.parametrize("wanted", [(0,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_some_gradients_of_an_encoder(wanted, device):
    function, inputs = ATTENTION.bound(CASES["encoder"]), ATTENTION.inputs(CASES["encoder"], device)
    grad = torch.randn_like(function(*inputs))
    expected = value_and_grads(function, inputs, grad)[1:]
    leaves = [inputs[index].requires_grad_() for index in wanted]
    actual = torch.autograd.grad(function(*inputs), leaves, grad)
    assert_all_close(actual, [expected[index] for index in wanted])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wide", [(1,), (2,), (1, 2)], ids=str)
def test_an_encoder_with_float32_points(wide, dtype, device):
    inputs = ATTENTION.inputs(CASES["encoder"], device)
    mixed = [t if index in wide else t.to(dtype) for index, t in enumerate(inputs)]
    check(ATTENTION, mixed, CASES["encoder"].options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", [PLAIN, CASES["encoder"]], ids=["decoder", "encoder"])
def test_logits_of_any_size(case, dtype, device):
    value, location, logits = ATTENTION.inputs(case, device, dtype)
    logits = 8 * logits - 500
    logits[..., 0, :] = -torch.inf
    check(ATTENTION, [value, location, logits], case.options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_shapes_in_any_tensor(dtype, device):
    inputs = ATTENTION.inputs(PLAIN, device)
    expected = value_and_grads(ATTENTION.bound(PLAIN), inputs)
    for place in "cpu", device:
        shapes = torch.tensor(LEVELS, dtype=dtype, device=place).T.contiguous().T
        case = attend(levels=shapes, softmax=True)
        ATTENTION.assert_same(value_and_grads(ATTENTION.bound(case), inputs), expected)


def test_shapes_on_the_host_are_read_in_every_call(device):
    value, location, weight = ATTENTION.inputs(PLAIN, device)
    shapes = torch.tensor(LEVELS)
    matchops.deform_attention(value, shapes, location, weight)
    with pytest.raises(ValueError, match="level_shapes must add up"):
        matchops.deform_attention(value, shapes.add_(1), location, weight)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["decoder", "encoder", "depth5"])
@pytest.mark.parametrize(
    "last", [(4, 4), (400, 500), (-4, -5), (2**62, 4), (2**32 + 4, 5)], ids=str
)
def test_non_finite_results_for_wrong_shapes_on_the_gpu(name, last):
    case = attend(levels=(*LEVELS[:2], last), tensor=True)
    for result in value_and_grads(ATTENTION.bound(case), ATTENTION.inputs(CASES[name], "cuda")):
        assert result.isnan().all()


@pytest.mark.parametrize(("queries", "points"), [(37, 3), (37, 4), (350, 3), (350, 4)])
def test_the_drop_in_functions(queries, points, device):
    case = PLAIN.with_size(1, queries).with_size(4, points)
    value, location, logits = ATTENTION.inputs(case, device)
    shapes, starts = torch.tensor(LEVELS, device=device), torch.tensor([0, 260, 330], device=device)

    def original(value, location, logits):
        weight = logits.flatten(3).softmax(3).view_as(logits)
        return MSDeformAttnFunction.apply(value, shapes, starts, location, weight, 64)

    def flash(value, location, logits):
        packed = torch.cat([location.flatten(3), logits.flatten(3)], 3)
        return FlashDeformAttnFunction.apply(value, shapes, starts, packed, 64, points)

    expected = value_and_grads(ATTENTION.bound(PLAIN), [value, location, logits])
    for function in original, flash:
        assert_all_close(value_and_grads(function, [value, location, logits]), expected)
    with pytest.raises(ValueError, match=r"sampling_loc_attn must have shape \(B, Q, M, 72\)"):
        FlashDeformAttnFunction.apply(value, shapes, starts, logits.flatten(3), 64)


def small_config():
    backbone = ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16, 32],
        depths=[1, 1, 1],
        out_features=["stage2", "stage3"],
    )
    return DeformableDetrConfig(
        backbone_config=backbone,
        num_feature_levels=3,
        d_model=64,
        num_queries=12,
        dropout=0.0,
        **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 32 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 4 for part in ("encoder", "decoder")},
    )


def their_layer():
    return detr.DeformableDetrMultiscaleDeformableAttention(small_config(), 4, 2)


@pytest.mark.parametrize("layer", [matchops.nn.DeformAttention, MSDeformAttn, FlashDeformAttn])
@pytest.mark.parametrize("numbers", [2, 4], ids=["points", "boxes"])
def test_the_layer_loads_and_matches_transformers(numbers, layer, device):
    theirs, ours = their_layer().double(), layer(64, 3, 4, 2).to(device)
    ours.load_state_dict(theirs.state_dict())
    inputs = [torch.randn(2, 9, 64), torch.rand(2, 9, 3, numbers), torch.randn(2, 350, 64)]
    padding, shapes = torch.rand(2, 350) < 0.2, torch.tensor(LEVELS)

    def their_function(query, points, input):
        options = {"spatial_shapes": shapes, "spatial_shapes_list": LEVELS}
        return theirs(query, ~padding, input, reference_points=points, **options)[0]

    expected = value_and_grads(their_function, [tensor.double() for tensor in inputs])
    for levels in LEVELS, shapes.to(device):
        actual = value_and_grads(
            lambda *tensors, levels=levels: ours(*tensors, levels, None, padding.to(device)),
            [tensor.to(device) for tensor in inputs],
        )
        assert_all_close(actual, expected, 1e-4)


def test_the_layers_first_points():
    layer = MSDeformAttn(16, 2, 8, 3)
    layer.attention_weights.weight.data.fill_(1)
    layer._reset_parameters()
    assert not layer.attention_weights.weight.any()
    assert layer.value_proj.weight.std() > 0.1
    ways = torch.tensor([[1.0, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    expected = (ways[:, None, None] * torch.tensor([[1], [2], [3]])).expand(8, 2, 3, 2)
    assert_close(layer.sampling_offsets.bias.view(8, 2, 3, 2), expected)


@pytest.mark.parametrize("half", ["autocast", "parameters"])
def test_the_layer_keeps_its_locations_in_float32(half, device):
    layer = matchops.nn.DeformAttention(8, 1, 1, 1).to(device)
    query, input = torch.randn(1, 20, 8, device=device), torch.randn(1, 4000, 8, device=device)
    points = torch.rand(1, 20, 1, 2, device=device)
    expected = layer(query, points, input, [(2, 2000)])
    if half == "parameters":
        layer, query, input = layer.bfloat16(), query.bfloat16(), input.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=half == "autocast"):
        out = layer(query, points, input, [(2, 2000)])
    assert out.dtype == torch.bfloat16
    assert_close(out, expected)


def test_the_layers_mistakes():
    with pytest.raises(ValueError, match="d_model must divide into 3 heads, got 8"):
        matchops.nn.DeformAttention(8, n_heads=3)
    layer, query, input = (
        matchops.nn.DeformAttention(8, 2),
        torch.ones(1, 3, 8),
        torch.ones(1, 5, 8),
    )
    with pytest.raises(ValueError, match=r"reference_points must have shape \[B, Q, 2, 2 or 4\]"):
        layer(query, torch.ones(1, 3, 2), input, [(2, 2), (1, 1)])
    with pytest.raises(ValueError, match=r"input_spatial_shapes must have shape \(2, 2\)"):
        layer(query, torch.ones(1, 3, 2, 2), input, [(5, 1)])
    with pytest.raises(ValueError, match=r"input_flatten must have shape \[B, S, 8\]"):
        layer(query, torch.ones(1, 3, 2, 2), input.mT, [(2, 2), (1, 1)])


def test_uneven_levels_are_even_ones_with_weights_of_zero(device):
    value, location, weight = ATTENTION.inputs(PLAIN, device)
    used = torch.arange(4, device=device) < torch.tensor([[2], [4], [1]], device=device)

    def uneven(value, location, weight):
        points = location[:, :, :, used], weight[:, :, :, used]
        return matchops.deform_attention(value, LEVELS, *points, level_points=[2, 4, 1])

    def even(value, location, weight):
        return matchops.deform_attention(value, LEVELS, location, weight * used)

    inputs = value, location, weight
    tangents = tuple(map(torch.randn_like, inputs))
    assert_all_close(value_and_grads(uneven, inputs), value_and_grads(even, inputs))
    assert_all_close(*(torch.func.jvp(function, inputs, tangents) for function in (uneven, even)))
