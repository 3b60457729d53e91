"""What is particular to splat: its formulas, known faults elsewhere, and the drop-ins."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck

import matchops
from matchops.compat import dsr, softsplat

from .helpers import (
    LAYOUTS,
    assert_all_close,
    assert_all_equal,
    assert_close,
    check,
    deterministic,
    golden,
    value_and_grads,
)
from .specs.splat import CASES, FLOWS, IMAGE, MODES, PLAIN, SPLAT, VOLUME, warp

BOTH = pytest.mark.parametrize("function", [matchops.splat, matchops.reference.splat])
TOLERANCE = SPLAT.tolerance[torch.float32]


def row(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device).view(1, 1, 1, -1)


def along_x(device, *shifts):
    return torch.cat([row(device, *shifts), row(device, *[0] * len(shifts))], 1)


@pytest.mark.parametrize("record", golden("dsr"))
def test_dsr_records(record, device):
    feature, flow, mask = (record[name].to(device) for name in ("feature", "flow", "mask"))
    if record["args"]["nearest"]:
        options = {"mode": "mean", "eps": 1e-3, "indexing": "ij", "interpolation": "nearest"}
        out = matchops.splat(feature, flow, mask[:, None], **options)
    else:
        out = dsr.Forward_Warp_Cupy.apply(LAYOUTS["channels_last"](feature), flow, mask)
    assert_close(out, record["out"])
    assert out.is_contiguous()


def test_dsr_at_the_low_border_and_its_gradients(device):
    feature, flow = torch.ones(1, 1, 3, 1, 1, device=device), torch.zeros(1, 3, 3, 1, 1).to(device)
    flow[0, 0, 0] = -0.5
    mask = torch.tensor([1.0, 0, 0], device=device).view(1, 3, 1, 1)
    out, *grads = value_and_grads(dsr.Forward_Warp_Cupy.apply, [feature, flow, mask], feature)
    assert out.flatten().tolist() == [1, 0, 0]
    assert grads[0].flatten().tolist() == [1, 0, 0]


@pytest.mark.parametrize("record", golden("softsplat"))
def test_softsplat_records(record, device):
    names = [name for name in ("values", "flow", "metric") if name in record]
    inputs, mode = [record[name].to(device) for name in names], record["args"]["mode"]
    newer = {"summation": "sum", "average": "avg-zeroeps", "softmax": "soft-zeroeps"}
    for function in (
        partial(softsplat.FunctionSoftsplat, strType=mode),
        softsplat.ModuleSoftsplat(mode),
        partial(softsplat.softsplat, strMode=newer.get(mode, "linear-zeroeps")),
    ):
        actual = value_and_grads(
            lambda *t, f=function: f(*(*t, None)[:3]), inputs, record["grad_out"]
        )
        assert_all_close(actual, [record["out"], *(record[f"grad_{n}"] for n in names)], TOLERANCE)


def softsplat_formula(value, flow, metric, weights, ending):
    weight = {"avg": metric**0, "linear": metric, "soft": metric.exp()}[weights]
    sums = matchops.reference.splat(torch.cat([value * weight, weight], 1), flow)
    total = sums[:, -1:]
    divisors = {"-zeroeps": total.where(total != 0, 1), "-clipeps": total.clamp_min(1e-7)}
    return sums[:, :-1] / divisors.get(ending, total + 1e-7)


@pytest.mark.parametrize("weights", ["avg", "linear", "soft"])
@pytest.mark.parametrize("ending", ["", "-addeps", "-zeroeps", "-clipeps"])
def test_softsplat_modes(weights, ending, device):
    formula = partial(softsplat_formula, weights=weights, ending=ending)

    def ours(value, flow, metric):
        return softsplat.softsplat(value, flow, metric, weights + ending) + 0 * metric

    value, flow, metric = SPLAT.inputs(warp(*IMAGE), device, torch.float64)
    inputs = value, flow, metric - 16 if weights == "soft" else 1e-7 * metric.exp()
    assert_all_close(value_and_grads(ours, inputs), value_and_grads(formula, inputs))


@pytest.mark.parametrize("ending", ["", "-zeroeps", "-clipeps"])
def test_softsplat_with_large_metrics(ending, device):
    def soft(*inputs):
        return softsplat.softsplat(*inputs, "soft" + ending)

    value, flow, metric = SPLAT.inputs(warp(*IMAGE), device)
    assert_close(soft(value, 0 * flow, 0 * metric + 100), value)
    inputs = value, flow, metric + 100 * (torch.arange(IMAGE[3], device=device) > 20)
    exact = [tensor.double() for tensor in inputs]
    expected = value_and_grads(partial(softsplat_formula, weights="soft", ending=ending), exact)
    assert_all_close(value_and_grads(soft, inputs), expected, TOLERANCE)


def test_softsplat_at_whole_flows_has_the_originals_gradient(device):
    """Unlike splat's softmax, it does not cap the exponent of a source without a share."""
    inputs = row(device, 5, 2, 9), along_x(device, 0, 0, 9), row(device, 3, 1, 1)
    grads = value_and_grads(
        partial(softsplat.softsplat, strMode="soft"), inputs, row(device, 1, 1, 1)
    )
    assert grads[2][0, 0, 0, 0].item() == pytest.approx(3 * math.exp(2), 1e-4)


def test_softsplat_under_autocast_sums_in_float32(device):
    value, flow = row(device, 40000, 40000).half(), along_x(device, 0, -1)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast(device, torch.float16):
            out = softsplat.softsplat(value, flow.to(dtype), None, "sum")
        assert (out.dtype, out.flatten().tolist()) == (torch.float32, [80000, 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["mean", "softmax"])
def test_gradients_of_a_half_depth_map(mode, dtype, device):
    y, x = torch.meshgrid(torch.arange(256.0), torch.arange(256.0), indexing="ij")
    depth, weight = 10 + y / 100 + (x / 40).sin(), 1 + (x / 30 + y / 50).cos() / 2
    flow = torch.stack([3 * (y / 25).sin() + 0.3, 2 * (x / 35).cos() + 0.1])
    # The weight has the value's dtype and the flow float32, and each gradient its own tolerance.
    inputs = depth[None, None].to(dtype), flow[None], weight[None, None].to(dtype)
    check(SPLAT, [tensor.to(device) for tensor in inputs], {"mode": mode})


def test_softsplat_widens_a_half_flow_and_names_mistakes():
    value, flow, metric = SPLAT.inputs(PLAIN, "cpu")
    expected = softsplat.softsplat(value, flow.half().float(), metric.half().float(), "linear")
    assert torch.equal(softsplat.softsplat(value, flow.half(), metric.half(), "linear"), expected)
    with pytest.raises(ValueError, match=r"strMode must be .* got 'mean'"):
        softsplat.softsplat(value, flow, metric, "mean")
    with pytest.raises(TypeError, match="tenMetric must be a tensor, got NoneType"):
        softsplat.softsplat(value, flow, None, "soft")


@BOTH
def test_the_three_modes(function, device):
    inputs = row(device, 2, 4, 8), along_x(device, 0.25, -1, 5), row(device, 1, 3, 9)
    e = math.exp(2)
    for mode, expected in (
        ("sum", [13.5, 0.5, 0]),
        ("mean", [3.6, 2, 0]),
        ("softmax", [(1.5 + 4 * e) / (0.75 + e), 2, 0]),
    ):
        assert_close(function(*inputs, mode=mode), row(device, *expected))


@BOTH
def test_the_first_channel_of_the_flow(function, device):
    value, flow = torch.zeros(1, 1, 2, 2, 2, device=device), torch.zeros(1, 3, 2, 2, 2).to(device)
    value[0, 0, 0, 0, 0] = flow[:, 0] = 1
    assert function(value, flow)[0, 0].nonzero().tolist() == [[0, 0, 1]]
    assert function(value, flow, indexing="ij")[0, 0].nonzero().tolist() == [[1, 0, 0]]


@BOTH
def test_nearest_rounds_ties_away_from_zero(function, device):
    value, flow = row(device, 1, 2, 4, 8), along_x(device, -0.5, -0.5, 0.5, -3.49)
    out, _, grad_flow = value_and_grads(partial(function, interpolation="nearest"), [value, flow])
    assert out.flatten().tolist() == [8, 2, 0, 4]
    assert not grad_flow.any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [IMAGE, VOLUME])
def test_no_weight_is_one(mode, size, device):
    case = warp(*size, mode=mode)
    value, flow, weight = SPLAT.inputs(case, device)
    expected = value_and_grads(SPLAT.bound(case), [value, flow, weight**0])[:3]
    assert_all_close(value_and_grads(SPLAT.bound(case), [value, flow]), expected, TOLERANCE)


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck_in_3d(mode, device):
    case = warp(1, 2, 2, 3, 3, mode=mode, flow=lambda flow: 0.6 * flow)
    leaves = [t.requires_grad_() for t in SPLAT.inputs(case, device, torch.float64)]
    assert gradcheck(SPLAT.bound(case), leaves, nondet_tol=1e-12)


@pytest.mark.parametrize("level", [-50, -3e38, 3e38])
def test_softmax_is_stable(level, device):
    value, flow, weight = SPLAT.inputs(PLAIN, device)
    assert torch.equal(matchops.splat(value, 0 * flow, 0 * weight + level, mode="softmax"), value)


@BOTH
@pytest.mark.parametrize(("mode", "second"), [("mean", 1.0), ("softmax", 1.0), ("softmax", -80.0)])
def test_a_flow_of_zeros_can_learn(function, mode, second, device):
    """Moving right mixes a source into the next cell unless that is empty, with a capped exp."""
    inputs = row(device, 5, 2, 9), along_x(device, 0, 0, 9), row(device, 1, second, 1)
    grad_flow = value_and_grads(partial(function, mode=mode), inputs, row(device, 1, 1, 1))[2]
    assert grad_flow[0, 0].flatten().tolist() == pytest.approx([3, 0, 0])


@pytest.mark.parametrize("mode", MODES)
def test_bad_flows_drop_their_sources(mode, device):
    value, flow, weight = SPLAT.inputs(warp(*IMAGE, mode=mode), device)
    where = 0, slice(None), 4, slice(5, 7)
    value[where], flow[where] = torch.nan, 1000
    function = partial(matchops.splat, mode=mode)
    expected = value_and_grads(function, [value, flow, weight])
    flow[where] = torch.tensor([[torch.nan, 0.5], [0, 1e30]])
    out, *grads = value_and_grads(function, [value, flow, weight])
    assert_all_close([out, *grads], expected, TOLERANCE)
    assert not any(grad[where].any() for grad in grads)


@pytest.mark.parametrize(("mode", "nothing"), [("sum", 0), ("mean", 0), ("softmax", -math.inf)])
def test_a_non_finite_value_stays_out_without_a_share_or_a_weight(mode, nothing, device):
    value, weight = row(device, math.nan, 2, math.inf, 4), row(device, nothing, 1, 1, 1)
    out = matchops.splat(value, along_x(device, 0.5, 0, 0, 0), weight, mode=mode)
    assert out.flatten().tolist() == [0, 2, math.inf, 4]


@pytest.mark.parametrize("shift", [1e-9, -1e-9])
def test_a_tiny_share_fills_an_empty_cell_and_has_no_gradient(shift, device):
    inputs = torch.rand(1, 1, 1, 3).to(device), along_x(device, 9, shift, 9), row(device, 0, 0.3, 0)
    out, _, *grads = value_and_grads(partial(matchops.splat, mode="softmax"), inputs)
    middle = inputs[0][..., 1].item()
    assert_close(out, row(device, middle * (shift < 0), middle, middle * (shift > 0)))
    assert not any(grad.any() for grad in grads)


def test_fractions_survive_far_from_the_origin(device):
    case = warp(1, 1, 2, 70_000, flow=lambda flow: 1e-3 * flow, mode="mean")
    check(SPLAT, SPLAT.inputs(case, device), case.options)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_deterministic_mode_at_any_magnitude(size, device):
    value, flow, weight = SPLAT.inputs(CASES["shrinking_mean_2d"], device)
    expected = matchops.reference.splat(value.double(), flow.double(), weight.double(), mode="mean")
    with deterministic():
        assert_close(matchops.splat(size * value, flow, weight, mode="mean") / size, expected)


@pytest.mark.parametrize("mode", MODES)
def test_a_million_sources_on_one_cell(mode, device):
    case = warp(1, 2, 1000, 1000, flow=lambda flow: FLOWS["colliding"](0 * flow), mode=mode)
    value, flow, weight = SPLAT.inputs(case, device)
    inputs = value + 1, flow, weight.abs()
    with deterministic():
        first, second = (value_and_grads(SPLAT.bound(case), inputs) for _ in range(2))
    assert_all_equal(first, second)
    assert_close(first[0], matchops.reference.splat(*(t.double() for t in inputs), mode=mode))


def test_a_sum_may_be_changed_in_place(device):
    value, flow, _ = SPLAT.inputs(PLAIN, device)
    actual = value_and_grads(lambda *t: matchops.splat(*t).mul_(2), [value, flow])
    assert_all_close(actual, value_and_grads(lambda *t: 2 * matchops.splat(*t), [value, flow]))


def test_volumes_keep_their_layout(device):
    inputs = [LAYOUTS["channels_last"](t) for t in SPLAT.inputs(CASES["channels20_3d"], device)]
    for result in value_and_grads(matchops.nn.Splat(mode="softmax"), inputs):
        assert result.is_contiguous(memory_format=torch.channels_last_3d)


def test_the_module_holds_its_options():
    options = {"mode": "mean", "interpolation": "nearest", "eps": 0.4, "indexing": "ij"}
    inputs = SPLAT.inputs(PLAIN, "cpu")
    assert torch.equal(matchops.nn.Splat(**options)(*inputs), matchops.splat(*inputs, **options))
