"""nn.Deform2d, and the drop-in replacements for DCNv3, DCNv4 and deformops."""

import pytest
import torch
from torch.nn import functional as F

import matchops
from matchops.compat import dcnv4, deformops
from matchops.nn import Deform2d

from .helpers import assert_all_close, assert_close, golden, value_and_grads


@pytest.mark.parametrize("function", [deformops.forward, dcnv4.DCNv4Function.apply])
@pytest.mark.parametrize("record", golden("deform2d"))
def test_records(record, function, device):
    inputs = [record[name].to(device) for name in ("value", "offset_mask")]
    options = record["args"]["positional"]
    actual = value_and_grads(lambda *t: function(*t, *options), inputs, record["grad_out"])
    assert_all_close(actual, [record[n] for n in ("out", "grad_value", "grad_offset_mask")])
    assert actual[0].is_contiguous()


def test_flat_offsets_and_masks(device):
    value = torch.randn(2, 9, 12, 6, device=device)
    offset, weight = (torch.randn(2, 3, 14, 2, 14, *last, device=device) for last in ([2], []))
    options = {"stride": (2, 1), "padding": (0, 3), "dilation": (2, 1), "offset_scale": 1.5}
    expected = matchops.deform2d(value, offset, weight, (3, 5), remove_center=True, **options)
    args = value, offset.flatten(3), weight.flatten(3), 3, 5, 2, 1, 0, 3, 2, 1, 2, 3, 1.5
    assert torch.equal(dcnv4.DCNv3Function.apply(*args, 64, 1), expected)
    assert_close(deformops.reference(*args, True), expected)


def test_drop_ins_name_a_wrong_shape():
    value, options = torch.ones(1, 4, 4, 8), (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0, 256)
    with pytest.raises(ValueError, match=r"value must .* 2 \* 4\], got \(1, 4, 4, 6\)"):
        deformops.forward(value[..., :6], torch.ones(1, 4, 4, 56), *options)
    with pytest.raises(ValueError, match=r"offset_mask must .* 54 or more\), got \(1, 4, 4, 48\)"):
        deformops.forward(value, torch.ones(1, 4, 4, 48), *options)
    with pytest.raises(ValueError, match=r"mask must .* 18\], got \(1, 4, 4, 9\)"):
        dcnv4.DCNv3Function.apply(value, torch.ones(1, 4, 4, 36), torch.ones(1, 4, 4, 9), *options)


def checkpoint(device):
    """Random values under the keys and shapes of a DCNv4 module with every optional part."""
    weights = {"offset_mask_dw.": (32, 1, 5, 5), "offset_mask.": (56, 32), "value_proj.": (32, 32)}
    weights |= {"output_proj.": (32, 32), "center_feature_scale_proj_": (2, 32)}
    return {
        name + kind: torch.randn(size, device=device, dtype=torch.float64) / 4
        for name, shape in weights.items()
        for kind, size in (("weight", shape), ("bias", shape[:1]))
    }


def layer_by_formula(state, x):
    def linear(name, tensor):
        return F.linear(tensor, state[name + "weight"], state[name + "bias"])

    value = linear("value_proj.", x)
    depthwise = state["offset_mask_dw.weight"], state["offset_mask_dw.bias"]
    context = F.conv2d(x.movedim(3, 1), *depthwise, padding=2, groups=32).movedim(1, 3)
    offset, weight = linear("offset_mask.", context)[..., :54].unflatten(3, (2, 27)).split(18, 4)
    out = matchops.reference.deform2d(value, offset.unflatten(4, (9, 2)), weight, offset_scale=2)
    gate = linear("center_feature_scale_proj_", out).sigmoid().repeat_interleave(16, 3)
    return linear("output_proj.", torch.lerp(out, value, gate))


@pytest.mark.parametrize("sequences", [False, True])
def test_a_checkpoint_loads_and_trains(sequences, device):
    options = {"offset_scale": 2.0, "dw_kernel_size": 5, "center_feature_scale": True}
    layer = dcnv4.DCNv4(32, group=2, **options) if sequences else Deform2d(32, groups=2, **options)
    state = checkpoint(device)
    layer.to(device, torch.float64).load_state_dict(state)
    x = torch.randn(2, 5, 7, 32, device=device, dtype=torch.float64)
    out = layer(x.flatten(1, 2), (5, 7)).view_as(x) if sequences else layer(x)
    out.backward(x)
    names = list(state)
    expected = value_and_grads(
        lambda *tensors: layer_by_formula(dict(zip(names, tensors, strict=True)), x),
        state.values(),
        x,
    )
    assert_all_close([out, *(layer.get_parameter(name).grad for name in names)], expected)


def test_optional_parts_have_no_keys():
    assert list(Deform2d(8, pointwise=False).state_dict()) == [
        "offset_mask.weight",
        "offset_mask.bias",
    ]
    layer = dcnv4.DCNv4(16, group=1, remove_center=True, output_bias=False, act_layer="GELU")
    assert layer.offset_mask.out_features == 24
    assert "output_proj.bias" not in layer.state_dict()


def test_initialisation():
    layer = Deform2d(64, dw_kernel_size=3, center_feature_scale=True)
    random = {name for name, parameter in layer.named_parameters() if parameter.any()}
    projections = {"value_proj.weight", "output_proj.weight"}
    assert random == projections | {"offset_mask_dw.weight", "offset_mask_dw.bias"}
    for name in projections:
        assert layer.get_parameter(name).abs().max().item() == pytest.approx((3 / 64) ** 0.5, 0.01)


def test_a_new_layer_learns_its_weights(device):
    layer, x = Deform2d(16).to(device), torch.randn(1, 6, 6, 16, device=device)
    layer(x).backward(x)
    assert layer.offset_mask.weight.grad.any()


@pytest.mark.tracing
def test_the_layer_compiles_under_autocast(device):
    layer = dcnv4.DCNv4(32, group=2, dw_kernel_size=5, center_feature_scale=True).to(device)
    layer.load_state_dict(checkpoint(device))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 36, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_all_close(value_and_grads(compiled, [x]), value_and_grads(layer, [x]), 1.5e-2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Deform2d(10), "channels must divide into 4 groups, got 10"),
        (lambda: Deform2d(8, 4), "kernel_size must be odd"),
        (lambda: Deform2d(8, dw_kernel_size=2), "dw_kernel_size must be odd"),
        (lambda: Deform2d(8)(torch.ones(1, 8, 5, 5)), r"input must have shape \[B, H, W, 8\]"),
        (lambda: dcnv4.DCNv4(stride=2), "stride and pad must be 1 and 1"),
        (lambda: dcnv4.DCNv4()(torch.ones(1, 35, 64)), r"H \* W = 35, got None"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        make()
