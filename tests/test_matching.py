"""What is particular to nearest and chamfer, and what they share with emd: lengths, bad samples."""

from itertools import product

import pytest
import torch
from scipy.spatial import KDTree

import matchops
from matchops.compat.chamfer import chamfer_3DDist

from .helpers import assert_all_equal, assert_close, check, value_and_grads
from .real_scan import draw, scan
from .specs.clouds import CASES, PLAIN, clouds
from .specs.emd import EMD, certified
from .specs.nearest import CHAMFER, NEAREST

each_loss = pytest.mark.parametrize("spec", [EMD, CHAMFER, NEAREST], ids=str)


@each_loss
def test_identical_clouds_give_zero_and_no_gradient(spec, device):
    x = torch.rand(2, 100, 3, device=device)
    results = value_and_grads(lambda *t: spec.function(*t, squared=False), [x, x.flip(1)])
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("name", ["lattice", "collapsed", "identical", "ragged", "surfaces"])
def test_ties_go_to_the_lowest_index(name, device):
    case = CASES[name]
    x, y = NEAREST.inputs(case, device)
    expected = matchops.reference.nearest(x.double(), y.double(), **case.options)[1]
    assert torch.equal(matchops.nearest(x, y, **case.options)[1], expected)
    if not case.options:
        expected = matchops.reference.nearest(y.double(), x.double())[1]
        assert torch.equal(matchops.nearest(y, x.repeat(1, 3, 1))[1], expected)


def whole_numbers(count, side):
    return torch.randint(side, (2, count, 3)).float()


# Their coordinates are whole numbers, so squares are exact in float32, and ties are many.
AWKWARD = {
    "lattice": lambda n: whole_numbers(n, 12),
    "sparse": lambda n: whole_numbers(n, 1000),
    "line": lambda n: whole_numbers(n, 1000) * torch.tensor([0, 1, 0]),
    "collapsed": lambda n: torch.full((2, n, 3), 5.0),
    "outlier": lambda n: whole_numbers(n, 40).index_fill(1, torch.tensor(7), -1000),
    "clusters": lambda n: whole_numbers(n, 9) + 500 * whole_numbers(n, 3),
}


@pytest.mark.parametrize("x_kind", AWKWARD)
@pytest.mark.parametrize("y_kind", AWKWARD)
def test_search_of_awkward_clouds(x_kind, y_kind, device):
    """The first sample is large enough for the CPU's trees, and the second is not."""
    x, y = AWKWARD[x_kind](2500).to(device), AWKWARD[y_kind](4099).to(device)
    lengths = {"x_lengths": [2049, 2500], "y_lengths": [4099, 70]}
    distance, index = matchops.nearest(x, y, **lengths)
    for sample, (n, m) in enumerate(zip(*lengths.values(), strict=True)):
        ours, theirs = x[sample, :n].double(), y[sample, :m].double()
        least, first = torch.addmm(theirs.square().sum(1), ours, theirs.T, alpha=-2).min(1)
        assert torch.equal(index[sample, :n], first)
        assert_close(distance[sample, :n], least + ours.square().sum(1))
        assert (index[sample, n:] == -1).all()


def test_nearest_agrees_with_scipy_on_a_whole_scan(device):
    x, y = scan()[::2], scan()[1::2] + 0.002
    expected = KDTree(y.double()).query(x.double())[0]
    distance = matchops.nearest(x[None].to(device), y[None].to(device), squared=False)[0]
    assert_close(distance[0].cpu(), torch.from_numpy(expected))


def test_a_scan_in_map_coordinates(device):
    x, y = (draw(n, device) + torch.tensor([4e5, -5e4, 300], device=device) for n in (900, 4000))
    expected = matchops.reference.nearest(x.double(), y.double())[0]
    assert_close(matchops.nearest(x, y)[0], expected)


@pytest.mark.parametrize("loss", [matchops.chamfer, matchops.approx_emd], ids=lambda f: f.__name__)
def test_an_empty_cloud_is_infinitely_far(loss, device):
    x, y = torch.rand(2, 4, 20, 3, device=device)
    lengths = {"x_lengths": [0, 20, 0, 20], "y_lengths": [20, 0, 0, 20]}
    out, *grads = value_and_grads(lambda *t: loss(*t, **lengths).square(), [x, y])
    assert out[:3].tolist() == [torch.inf, torch.inf, 0]
    assert all(not grad[:3].any() and grad[3].any() for grad in grads)
    for clouds_ in (x[:, :0], y), (x, y[:, :0]):
        out, *grads = value_and_grads(loss, clouds_)
        assert out.tolist() == [torch.inf] * 4
        assert not any(grad.any() for grad in grads)
    assert not loss(x[:, :0], y[:, :0]).any()


def test_no_point_is_nearest_in_an_empty_cloud(device):
    x, y = torch.rand(2, 1, 3, 3, device=device)
    distance, index = matchops.nearest(x, y[:, :0], x_lengths=[2])
    assert distance.tolist() == [[torch.inf, torch.inf, 0]]
    assert index.tolist() == [[-1, -1, -1]]


def lengths_for(spec, lengths):
    return {"lengths": lengths} if spec is EMD else {"x_lengths": lengths, "y_lengths": lengths}


@each_loss
@pytest.mark.parametrize("on_device", [False, True])
def test_a_ragged_sample_gives_what_it_would_alone(on_device, spec, device):
    lengths, (x, y) = [200, 0, 33, 1], torch.rand(2, 4, 200, 3, device=device)
    options = lengths_for(spec, torch.tensor(lengths, device=device) if on_device else lengths)

    def totals(x, y, **options):
        return value_and_grads(
            lambda *t: spec.function(*t, **options).sum(), [x, y], torch.ones(())
        )

    _, *grads = totals(x, y, **options)
    out = spec.function(x, y, **options)
    for i, n in enumerate(lengths):
        total, *alone = totals(x[i, None, :n], y[i, None, :n])
        assert_close(out[i].sum(), total)
        for grad, expected in zip(grads, alone, strict=True):
            assert_close(grad[i, :n], expected[0])
            assert not grad[i, n:].any()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("spec", "value"),
    [*product([EMD, CHAMFER, NEAREST], [torch.nan, -torch.inf]), (EMD, 1e30)],
    ids=str,
)
def test_a_non_finite_point_makes_its_sample_nan(value, side, spec, device):
    inputs = list(torch.rand(2, 3, 50, 3, device=device))
    inputs[side][1:, 7, 2] = value
    options = lengths_for(spec, [50, 40, 7])
    out, *grads = value_and_grads(lambda *t: spec.function(*t, **options), inputs)
    assert [t[1].isnan().sum() for t in (out, *grads)] == [40 if spec is NEAREST else 1, 120, 120]
    for result in out, *grads:
        assert result[::2].isfinite().all()
        assert not result[1].nan_to_num().any()
    if spec is not CHAMFER:
        find = matchops.emd_match if spec is EMD else lambda *t, **o: matchops.nearest(*t, **o)[1]
        assert find(*inputs, **options)[1].eq(-1).all()


@pytest.mark.cuda
@each_loss
def test_non_finite_results_for_a_length_out_of_range_on_the_gpu(spec):
    options = lengths_for(spec, torch.tensor([-1, 30, 2**32 + 5], device="cuda"))
    inputs = torch.rand(2, 3, 50, 3, device="cuda")
    for result in value_and_grads(lambda *t: spec.function(*t, **options), inputs):
        assert result[::2].isnan().all()
        assert result[1].isfinite().all()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scattered_gradients_of_any_size(scale, device):
    case = clouds(2, 3000, 5)
    check(NEAREST, NEAREST.inputs(case, device), {}, lambda grad: scale * grad)


def test_non_finite_results_for_an_index_out_of_range(device):
    x, y = torch.rand(2, 2, 5, 3, device=device)
    index = torch.tensor([[0, 1, 2, 3, 4], [0, 5, -7, 2**40, 1]], device=device)
    for grad in torch.ops.matchops.match_gradient(
        x.new_ones(2), index, x, y, None, None, True, False, (True, True)
    ):
        assert grad[0].isfinite().all()
        assert grad[1, 1:4].isnan().all()


@each_loss
def test_a_half_cloud_beside_a_float32_one(spec, device):
    x, y = spec.inputs(spec.typical, device)
    check(spec, [x.bfloat16(), y], {})
    check(spec, [x, y.half()], {})


def test_the_chamfer_drop_in(device):
    x, y = (cloud.requires_grad_() for cloud in CHAMFER.inputs(PLAIN, device))
    there, back, x_index, y_index = chamfer_3DDist()(x, y)
    squares = (x[:, :, None] - y[:, None]).square().sum(3)
    assert x_index.dtype == y_index.dtype == torch.int32
    assert_all_equal([x_index, y_index], [squares.argmin(2).int(), squares.argmin(1).int()])
    losses = there.mean(1) + back.mean(1), matchops.chamfer(x, y)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss.sum(), y)[0] for loss in losses))


def test_the_modules():
    x, y = EMD.inputs(EMD.typical, "cpu")
    lengths = [70, 5, 9, 0]
    costs = certified(x, y, True, 0.5, lengths)(x, y)
    assert_close(
        matchops.nn.EMD(squared=True, tolerance=0.5, reduction="none")(x, y, lengths), costs
    )
    assert_close(matchops.nn.EMD()(x, y), matchops.emd(x, y).mean())
    assert_close(matchops.nn.Chamfer()(x, y), matchops.chamfer(x, y).mean())
    costs = matchops.chamfer(x, y, squared=False, y_lengths=lengths)
    assert_close(
        matchops.nn.Chamfer(squared=False, reduction="sum")(x, y, None, lengths), costs.sum()
    )
