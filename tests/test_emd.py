"""What is particular to emd: optima, awkward clouds, certificates and long calls."""

import signal
from itertools import product

import pytest
import torch

import matchops
from benchmarks.cloud_kinds import KINDS
from matchops._runtime import native

from .helpers import assert_all_equal, assert_close, check, value_and_grads
from .real_scan import draw
from .specs.emd import EMD, EMD_MISTAKES, SHAPES, certified, optimum, pairs


@pytest.mark.parametrize("squared", [False, True])
def test_a_real_scan_against_scipy(squared, device):
    check(EMD, [draw(1500, device) for _ in "xy"], {"squared": squared})


@pytest.mark.parametrize("count", [16384, 40000, pytest.param(2**18, marks=pytest.mark.large)])
def test_many_points_with_a_known_optimum(count, device):
    """No matching of a cloud with its translate beats the translation."""
    x = draw(count, device)
    y = x[:, torch.randperm(count)] + x.new_tensor([0.03, 0, 0.04])
    match = matchops.emd_match(x, y)[0]
    assert torch.equal(match.sort().values.cpu(), torch.arange(count))
    assert 1 - 1e-4 <= (x[0] - y[0, match]).norm(dim=1).mean() / 0.05 <= 1.01


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != " 64 axes"])
def test_every_kind_of_cloud_against_scipy(kind, squared, device):
    x, y = (cloud.to(device) for cloud in KINDS[kind](1, 500, 500))
    assert_close(matchops.emd(x, y, squared=squared), certified(x, y, squared)(x, y))


@pytest.mark.parametrize("squared", [False, True])
def test_a_long_line_that_has_moved_one_step(squared, device):
    """Its prices must form one slope from end to end, which bids alone take N^2 steps to reach."""
    x, y = (cloud.to(device) for cloud in KINDS[" line"](1, 8192, 8192))
    assert 1 - 1e-6 <= matchops.emd(x, y, squared=squared).item() * 8192**squared <= 1.01


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 0.01), (torch.float32, 1e-4), (torch.float64, 1e-9)],
    ids=str,
)
@pytest.mark.parametrize("offset", [0, 100])
def test_random_samples_of_a_line_cost_what_they_do_in_order(dtype, tolerance, offset, device):
    """Coarser copies of them are solved first."""
    along = (offset + torch.rand(2, 2, 5000, dtype=dtype, device=device)).double()
    x, y = (along[..., None] * along.new_tensor([1, -2, 2])).to(dtype)
    best = 3 * along.sort(2).values.diff(dim=0)[0].abs().sum(1)
    ratio = matchops.emd(x, y, tolerance=tolerance) / best
    assert ((ratio >= 1 - 1e-6) & (ratio <= 1 + tolerance + 8 * torch.finfo(dtype).eps)).all()


@pytest.mark.parametrize("count", [1024, 4099, 40_000])
def test_random_samples_of_a_line_with_squared_costs(count, device):
    along = torch.rand(2, 2, count, device=device)
    x, y = torch.stack([0 * along, along], 3)
    best = along.double().sort(2).values.diff(dim=0)[0].square().sum(1)
    ratio = matchops.emd(x, y, squared=True) / best
    assert ((ratio >= 1 - 1e-6) & (ratio <= 1.01)).all()


def test_random_samples_of_an_arc_against_scipy(device):
    x, y = (cloud.to(device) for cloud in KINDS[" arc"](1, 1100, 1100))
    assert_close(matchops.emd(x, y, tolerance=1e-4), certified(x, y, tolerance=1e-4)(x, y))


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("kind", [" apart", " decoder", " one point", " arc"])
@pytest.mark.parametrize(
    ("dtype", "tolerance", "offset"),
    [(torch.float32, 2e-5, 0), (torch.float64, 1e-9, 1e4)],
    ids=str,
)
def test_the_cpus_planes_never_hide_the_best_object(kind, squared, dtype, tolerance, offset):
    """Prices have steep slopes in these clouds, which fill a box of each of the two levels."""
    x, y = (cloud.to(dtype) + offset for cloud in KINDS[kind](1, 600, 600))
    best = optimum(x[0], y[0], squared)
    for width in 16, 32, 64:
        with native.limits(cpu_vector=width):
            cost = matchops.emd(x, y, squared=squared, tolerance=tolerance).item()
        assert cost == pytest.approx(best, tolerance + 8 * torch.finfo(dtype).eps)


@pytest.mark.cuda
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("kind", [" apart", " decoder", " rod", " arc", " magnitudes"])
def test_the_gpus_planes_never_hide_the_best_object(kind, squared):
    """It has them from 2,049 points on."""
    x, y = (cloud.cuda() for cloud in KINDS[kind](1, 2070, 2070))
    best = optimum(x[0], y[0], squared)
    for dtype, tolerance in (torch.float32, 7e-5), (torch.float64, 2e-9):
        cost = matchops.emd(x.to(dtype), y.to(dtype), squared=squared, tolerance=tolerance).item()
        assert cost == pytest.approx(best, tolerance + 8 * torch.finfo(dtype).eps)


def test_a_line_with_noise_around_it_costs_no_more_than_in_order(device):
    """Only its larger boxes look like pieces of a curve."""
    along = torch.rand(2, 1, 16384, 1).sort(2).values
    x, y = torch.cat([along, 2e-3 * torch.randn(2, 1, 16384, 2)], 3)
    match = matchops.emd_match(x.to(device), y.to(device))[0].cpu()
    assert torch.equal(match.sort().values, torch.arange(16384))
    assert (x[0] - y[0, match]).norm(dim=1).sum() <= (x - y).norm(dim=2).sum()


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("dtype", "far", "size"),
    [
        *((torch.float32, far, 1) for far in (1e6, 1e16, 9.9e17)),
        (torch.float32, 1e17, 1e-15),
        (torch.float64, 1e149, 1e-100),
    ],
    ids=str,
)
def test_one_far_point_in_both_clouds_changes_nothing(dtype, far, size, squared, device):
    x, y = size * torch.rand(2, 1, 200, 3, dtype=dtype, device=device)
    best = optimum(x[0, 1:], y[0, 1:], squared)
    x[0, 0] = y[0, 0] = far
    cost, grad_x, _ = value_and_grads(lambda *t: matchops.emd(*t, squared=squared), [x, y.flip(1)])
    assert 1 - 1e-6 <= cost.item() / best <= 1.01
    assert grad_x.isfinite().all()
    assert grad_x[0].any(1).tolist() == [False] + [True] * 199


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["", " duplicates", " line", " arc", " magnitudes"])
def test_the_matching_does_not_depend_on_the_strategy(kind):
    x, y = (cloud.cuda() for cloud in KINDS[kind](1, 1100, 1100))
    expected = matchops.emd_match(x, y)
    for shared_memory, multiprocessors in product([4096, 2**20], [1, 100]):
        with native.limits(shared_memory, multiprocessors):
            assert torch.equal(matchops.emd_match(x, y), expected)
    padded = (cloud.repeat(3, 5, 1) for cloud in (x, y))
    assert torch.equal(matchops.emd_match(*padded, lengths=[5500, 1100, 9])[1, :1100], expected[0])


@pytest.mark.cuda
@pytest.mark.parametrize(("count", "strategy"), [(600, "copies"), (5000, "team")])
def test_blocks_that_wait_for_each_other_in_a_graph(count, strategy):
    x, y = torch.rand(2, 2, count, 3, device="cuda")
    matchops.emd(x, y)
    graph = torch.cuda.CUDAGraph()
    with native.strategies() as ran, torch.cuda.graph(graph):
        cost = matchops.emd(x, y)
    assert ran == {f"emd.auction.{strategy}"}
    for _ in range(2):
        x.uniform_()
        graph.replay()
        assert torch.equal(cost, matchops.emd(x, y))


class Stopped(Exception):
    pass


@pytest.mark.parametrize("lengths", [[2**18, 2**18], [300, 2**18]], ids=["working", "waiting"])
def test_a_long_cpu_call_answers_a_signal(lengths):
    """Python would run the handler after the call too, but then the result would be written."""

    def stop(*_):
        raise Stopped

    x, y = torch.rand(2, 2, 2**18, 3)
    match = torch.empty(2, 2**18, dtype=torch.int64)
    tensors = x, y, torch.tensor(lengths), None, match.fill_(-1)
    before, threads = signal.signal(signal.SIGALRM, stop), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(Stopped):
            native.run("emd", x, tensors, (True, False, 1e-4))
    finally:
        signal.signal(signal.SIGALRM, before)
        torch.set_num_threads(threads)
    assert match[1].eq(-1).all()
    assert matchops.emd(x[:, :50], x[:, :50]).tolist() == [0, 0]


@pytest.mark.parametrize("scale", [2.0**-110, 2.0**-40, 2.0**50])
def test_at_any_scale(scale, device):
    inputs = EMD.inputs(EMD.typical, device)
    cost, *grads = value_and_grads(matchops.emd, [scale * cloud for cloud in inputs])
    assert_all_equal([cost / scale, *grads], value_and_grads(matchops.emd, inputs))


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_clouds_that_differ_in_one_bit(dtype, squared, device):
    x = torch.rand(1, 500, 3, dtype=dtype, device=device)
    y = x.flip(1)
    y[0, 0, 0] = step = y[0, 0, 0].nextafter(x.new_tensor(2))
    expected = (step - x[0, -1, 0]) ** (1 + squared)
    assert_close(matchops.emd(x, y, squared=squared)[0], expected)


@pytest.mark.parametrize("name", ["surfaces", "even_clusters", "duplicates", "nearly_identical"])
@pytest.mark.parametrize(
    ("dtype", "each"), [(torch.float32, 3e-8), (torch.float64, 5e-13)], ids=str
)
def test_at_the_least_certain_tolerance(name, dtype, each, device):
    x, y = EMD.inputs(SHAPES[name], device, dtype)
    tolerance = each * x.shape[1]
    cost = matchops.emd(x, y, tolerance=tolerance)[0].item()
    rounding = 8 * torch.finfo(dtype).eps
    assert cost == pytest.approx(optimum(x[0], y[0], False), tolerance + rounding)


def test_it_gives_nan_and_not_an_uncertified_matching(device):
    x, y = EMD.inputs(pairs(2, 400, torch.clone), device, torch.float64)
    cost, grad_x, grad_y = value_and_grads(lambda *t: matchops.emd(*t, tolerance=1e-30), [x, y])
    assert all(result.isnan().all() for result in (cost, grad_x, grad_y))
    assert matchops.emd_match(x, y, tolerance=1e-30).eq(-1).all()


@pytest.mark.parametrize("mistake", EMD_MISTAKES.values(), ids=EMD_MISTAKES)
def test_emd_matchs_mistakes(mistake):
    with pytest.raises(mistake.error, match=f"^emd_match: {mistake.message}"):
        matchops.emd_match(*mistake.inputs(*EMD.inputs(EMD.typical, "cpu")), **mistake.options)


@pytest.mark.tracing
def test_emd_match_compiles(device):
    inputs = [cloud.requires_grad_() for cloud in EMD.inputs(EMD.tiny, device)]
    torch.library.opcheck(torch.ops.matchops.emd_match, (*inputs, None, False, 0.01))
    compiled = torch.compile(matchops.emd_match, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), matchops.emd_match(*inputs))
