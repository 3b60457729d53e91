"""What is particular to approx_emd: the original's numbers, ragged batches and bad samples."""

import pytest
import torch
from torch.nn.functional import normalize

import matchops
from matchops.compat import emd
from matchops.nn import ApproxEMD

from .helpers import (
    assert_all_close,
    assert_all_equal,
    assert_close,
    check,
    golden,
    value_and_grads,
)
from .specs.approx_emd import APPROX_EMD
from .specs.clouds import CASES, PLAIN

THREE = PLAIN.with_size(0, 3)
TOLERANCE = APPROX_EMD.tolerance[torch.float32]


@pytest.mark.parametrize("record", golden("emd"))
def test_records(record, device):
    inputs = [record[name].to(device) for name in "xy"]
    actual = value_and_grads(emd.EMD(), inputs, record["grad_out"])
    assert_all_close(actual, [record[name] for name in ("out", "grad_x", "grad_y")], TOLERANCE)


def test_plain_and_squared_distances(device):
    x = torch.tensor([[[1.7, -0.1, 0.1], [0.1, 1.2, 0.3]]], device=device)
    y = torch.tensor([[[0.3, 1.8, 0.2], [1.2, -0.2, 0.3]]], device=device)
    assert matchops.approx_emd(x, y).item() == pytest.approx(1.18804, abs=1e-5)
    assert emd.EMD()(x, y).item() == pytest.approx(1.18804, abs=1e-5)
    for squared in (
        matchops.approx_emd(x, y, squared=True),
        emd.earth_mover_distance(x.mT, y.mT),
        emd.earth_mover_distance(x[0], y[0], transpose=False),
    ):
        assert squared.tolist() == pytest.approx([0.71], abs=1e-5)


def test_the_drop_in_says_which_layout_it_wants():
    with pytest.raises(ValueError, match=r"xyz1 must have shape \[B, 3, N\] with transpose=True"):
        emd.earth_mover_distance(*torch.ones(2, 1, 8, 3))


@pytest.mark.parametrize(("n", "m"), [(4, 5), (5, 4), (3, 7), (4, 12)])
def test_all_mass_is_moved(n, m, device):
    plan = matchops.approx_match(torch.rand(1, n, 3).to(device), torch.rand(1, m, 3).to(device))[0]
    assert_close(plan.sum(1), torch.full((n,), max(n, m) / n), 1e-4)
    assert_close(plan.sum(0), torch.full((m,), max(n, m) / m), 1e-4)


def test_stray_points_cost_their_distance_and_get_gradients(device):
    x = torch.rand(1, 1024, 3, device=device)
    y = torch.cat([x, x[:, :1023] + 10], 1)
    cost, _, grad_y = value_and_grads(matchops.approx_emd, [x, y], torch.ones(1))
    assert cost.item() == pytest.approx(1023 * 300**0.5, 0.02)
    assert grad_y[0, 1024:].norm(dim=1).min() > 0.9


@pytest.mark.parametrize("side", [1e-20, 0.01, 1, 100, 1e15])
def test_clouds_of_any_size(side, device):
    x, y = side * torch.rand(2, 1, 512, 3, device=device)
    best = matchops.emd(x, y).item()
    assert best / 1.01 < matchops.approx_emd(x, y).item() < 1.5 * best
    assert matchops.approx_emd(x, x).item() < 0.01 * best


@pytest.mark.parametrize("squared", [False, True])
def test_each_sample_is_scaled_by_its_own_power_of_two(squared, device):
    """These clouds' radius is from 0.5 to 1, which is where scaling brings the others."""
    x, y = (cloud.expand(3, -1, -1) for cloud in 1.5 * torch.rand(2, 1, 200, 3, device=device))
    scales, lengths = x.new_tensor([1, 2.0**-30, 2.0**12]), [150] * 3
    inputs = [cloud * scales[:, None, None] for cloud in (x, y)]
    inputs[0][:, 150:] = 1e9
    cost, *grads = value_and_grads(
        lambda *t: matchops.approx_emd(*t, squared=squared, x_lengths=lengths), inputs, scales**0
    )
    results = cost / scales ** (1 + squared), *(g / scales[:, None, None] ** squared for g in grads)
    for result in *results, matchops.approx_match(*inputs, x_lengths=lengths):
        assert_close(result, result[:1].expand_as(result))


def test_tiny_clouds_on_a_distant_plane(device):
    x, y = 2.0**-90 * torch.rand(2, 1, 100, 3, device=device)
    flat = matchops.approx_emd(x[..., :2], y[..., :2])
    x[..., 2] = y[..., 2] = 1e17
    assert_close(matchops.approx_emd(x, y), flat, TOLERANCE)


def test_the_drop_ins_keep_whole_masses_and_fixed_scales(device):
    x = torch.rand(1, 4, 3, device=device)
    assert emd.EMD()(x, torch.cat([x, x[:, :1] + 5], 1)).item() < 1e-3
    x = 0.01 * torch.rand(1, 512, 3, device=device)
    assert emd.EMD()(x, x).item() == pytest.approx(2.92, 0.05)
    assert emd.EarthMoverDistanceFunction.apply(x, x).item() > 0.01


def test_coincident_points_have_no_gradient(device):
    x = torch.rand(2, 1, 3, device=device).expand(2, 40, 3)
    assert not any(result.any() for result in value_and_grads(matchops.approx_emd, [x, x]))


@pytest.mark.parametrize("on_device", [False, True])
def test_a_ragged_sample_gives_what_it_would_alone(on_device, device):
    lengths = CASES["ragged"].options
    given = (
        {k: torch.tensor(v, device=device) for k, v in lengths.items()} if on_device else lengths
    )
    x, y = APPROX_EMD.inputs(CASES["ragged"], device)
    actual = value_and_grads(lambda *t: matchops.approx_emd(*t, **given), [x, y], torch.ones(5))
    for i, (n, m) in enumerate(zip(*lengths.values(), strict=True)):
        alone = value_and_grads(
            matchops.approx_emd, [x[i, None, :n], y[i, None, :m]], torch.ones(1)
        )
        mine = actual[0][i, None], actual[1][i, None, :n], actual[2][i, None, :m]
        assert_all_close(mine, alone, TOLERANCE)
        assert not actual[1][i, n:].any()
        assert not actual[2][i, m:].any()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_a_non_finite_point_makes_its_sample_nan(value, side, device):
    inputs = APPROX_EMD.inputs(THREE, device)
    inputs[side][1:, 7, 2] = value
    lengths = {"x_lengths": [70, 60, 60 * (1 - side)], "y_lengths": [45, 40, 40 * side]}
    cost, grad_x, grad_y = value_and_grads(lambda *t: matchops.approx_emd(*t, **lengths), inputs)
    plan = matchops.approx_match(*inputs, **lengths)
    assert [t[1].isnan().sum() for t in (cost, grad_x, grad_y, plan)] == [1, 180, 120, 2400]
    for result in cost, grad_x, grad_y, plan:
        assert result[0].isfinite().all()
        assert not result[1].nan_to_num().any()
    # The other cloud of the last sample is empty.
    assert cost[2] == torch.inf
    assert not any(result[2].any() for result in (grad_x, grad_y, plan))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["x_lengths", "y_lengths"])
def test_a_length_out_of_range_on_the_gpu_makes_its_sample_nan(name):
    lengths = {name: torch.tensor([-1, 30, 2**32 + 5], device="cuda")}
    inputs = APPROX_EMD.inputs(THREE, "cuda")
    results = value_and_grads(lambda *t: matchops.approx_emd(*t, **lengths), inputs)
    for result in *results, matchops.approx_match(*inputs, **lengths):
        assert result[::2].isnan().all()
        assert result[1].isfinite().all()


def test_a_half_cloud_beside_a_float32_one(device):
    x, y = APPROX_EMD.inputs(THREE, device)
    check(APPROX_EMD, [x.bfloat16(), y], {})
    check(APPROX_EMD, [x, y.half()], {})


@pytest.mark.cuda
def test_32_large_clouds_give_what_each_does_alone():
    x, y = 0.4 * normalize(torch.randn(2, 32, 8192, 3, device="cuda"), dim=3)
    actual = value_and_grads(matchops.approx_emd, [x, y], torch.ones(32))
    for i in 0, 31:
        alone = value_and_grads(matchops.approx_emd, [x[i, None], y[i, None]], torch.ones(1))
        assert_all_close([t[i, None] for t in actual], alone, TOLERANCE)


@pytest.mark.cuda
def test_clouds_too_large_for_a_plan_agree_across_devices():
    x, y = 0.4 * normalize(torch.randn(2, 1, 40_000, 3), dim=3)
    actual = value_and_grads(matchops.approx_emd, [x.cuda(), y.cuda()])
    assert_all_close(actual, value_and_grads(matchops.approx_emd, [x, y]), TOLERANCE)


def test_a_plan_that_cannot_fit_is_refused(device):
    x = torch.zeros(1, 1, 3, device=device).expand(4, 2**20, 3)
    with pytest.raises(ValueError, match=r"\(4, 1048576, 1048576\), which is 16384.0 GiB"):
        matchops.approx_match(x, x)


def test_gradients_that_the_mask_left_out_are_computed_later(device):
    def op(x, y):
        return torch.ops.matchops.approx_emd(x, y, None, None, False, (False, True))[0]

    inputs = APPROX_EMD.inputs(THREE, device)
    assert_all_close(value_and_grads(op, inputs), value_and_grads(matchops.approx_emd, inputs))


@pytest.mark.tracing
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_ragged_batches_compile(kind, device):
    def loss(x, y, lengths):
        return matchops.approx_emd(x, y, x_lengths=lengths)

    torch._dynamo.reset()
    compiled, inputs = torch.compile(loss, fullgraph=True), APPROX_EMD.inputs(THREE, device)
    for lengths in kind([70, 3, 41]), kind([5, 66, 9]):
        actual, expected = (
            value_and_grads(lambda x, y, f=f, n=lengths: f(x, y, n), inputs)
            for f in (compiled, loss)
        )
        assert_all_equal(actual, expected)


def test_the_module_reduces_over_the_batch():
    x, y = APPROX_EMD.inputs(THREE, "cpu")
    costs = matchops.approx_emd(x, y, squared=True, y_lengths=[4, 45, 9])
    for reduction, expected in ("none", costs), ("sum", costs.sum()), ("mean", costs.mean()):
        assert_close(ApproxEMD(squared=True, reduction=reduction)(x, y, None, [4, 45, 9]), expected)
    assert_close(ApproxEMD()(x, y), matchops.approx_emd(x, y).mean())
    with pytest.raises(ValueError, match=r"reduction must be .* got 'max'"):
        ApproxEMD(reduction="max")
