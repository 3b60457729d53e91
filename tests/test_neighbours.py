"""What is particular to knn, ball_query, farthest_points and gather_points."""

from itertools import pairwise

import pytest
import torch
from scipy.spatial import KDTree

import matchops
from matchops import reference

from .helpers import (
    assert_all_close,
    assert_all_equal,
    assert_close,
    deterministic,
    value_and_grads,
)
from .real_scan import draw, scan
from .specs.clouds import on_a_grid
from .specs.farthest import fine_grid

# Sizes of the second cloud that reach each search, on both devices.
each_size = pytest.mark.parametrize("size", [100, 5000])

SEARCHES = {
    "nearest": lambda on, x, y, unit: on.nearest(x, y)[1],
    "knn": lambda on, x, y, unit: on.knn(x, y, 7)[1],
    "ball_query": lambda on, x, y, unit: on.ball_query(x, y, 0.75 * unit, 7),
    "farthest_points": lambda on, x, y, unit: on.farthest_points(y.repeat(1, 2, 1), 600),
}
each_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)


def test_knn_agrees_with_scipy_on_a_whole_scan(device):
    x, y = draw(20_000, device), scan()[None].to(device)
    distance, index = matchops.knn(x, y, 16, squared=False)
    expected = KDTree(y[0].cpu()).query(x[0].cpu(), 16)[0]
    assert_close(distance[0], torch.from_numpy(expected))
    assert_close((x[0, :, None] - y[0, index[0]]).norm(dim=2), distance[0])


def test_ball_query_agrees_with_scipy_on_a_whole_scan(device):
    """In float64, which rounds as SciPy does."""
    x, y = draw(3000, device).double(), scan()[None].to(device).double()
    hits = KDTree(y[0].cpu()).query_ball_point(x[0].cpu(), 0.014, return_sorted=True)
    expected = torch.tensor([[*found, *[-1] * 48][:48] for found in hits])
    assert 0.2 < (expected[:, -1] < 0).float().mean() < 0.8
    assert torch.equal(matchops.ball_query(x, y, 0.014, 48)[0].cpu(), expected)


def test_farthest_points_of_a_scan(device):
    """Each is as far from those before it as any point is, up to the rounding of float32."""
    cloud = scan()[::4].to(device)
    taken = matchops.farthest_points(cloud[None], 520, start=12345)[0]
    assert taken[0] == 12345
    exact, clearance = cloud.double(), torch.full((len(cloud),), torch.inf, device=device)
    for previous, index in pairwise(taken):
        clearance = clearance.minimum((exact - exact[previous]).square().sum(1))
        assert clearance[index] >= (1 - 1e-6) * clearance.max()


@each_size
@pytest.mark.parametrize("k", [1, 20, 50, 1024])
def test_ties_go_to_the_lowest_index(k, size, device):
    x, y = (on_a_grid(torch.randn(2, n, 3, device=device)) for n in (70, size))
    assert_all_equal(matchops.knn(x, y, k), reference.knn(x, y, k))


def test_a_cloud_that_searches_itself(device):
    cloud = on_a_grid(torch.randn(2, 3000, 3, device=device))
    assert_all_equal(matchops.knn(cloud, cloud, 9), reference.knn(cloud, cloud, 9))
    actual = value_and_grads(lambda x: matchops.knn(x, x, 9)[0], [cloud])
    assert_all_close(actual, value_and_grads(lambda x: reference.knn(x, x, 9)[0], [cloud]))
    assert torch.equal(
        matchops.ball_query(cloud, cloud, 0.6, 9), reference.ball_query(cloud, cloud, 0.6, 9)
    )


@each_search
@each_size
@pytest.mark.parametrize(
    ("dtype", "power"),
    [(torch.float32, p) for p in (-140, -76, 100)] + [(torch.float64, p) for p in (-900, 900)],
    ids=str,
)
def test_any_scale(dtype, power, size, search, device):
    """2^-76 is 1e-23, at which squares underflow, and 2^-140 is not a normal number."""
    x, y = (on_a_grid(torch.randn(2, n, 3, device=device, dtype=dtype)) for n in (70, size))
    unit, expected = 2.0**power, search(reference, x, y, 1)
    for on in matchops, reference:
        assert torch.equal(search(on, x * unit, y * unit, unit), expected)


@pytest.mark.parametrize("dims", [3, 5])
@pytest.mark.parametrize("unit", [1e-23, 1e25])
@pytest.mark.parametrize("name", ["nearest", "knn"])
def test_distances_and_gradients_at_any_scale(name, unit, dims, device):
    def distances(on):
        options = {"k": 3} if name == "knn" else {}
        return lambda x, y: getattr(on, name)(x, y, squared=False, **options)[0]

    inputs = [unit * torch.randn(2, n, dims, device=device) for n in (50, 400)]
    expected = value_and_grads(distances(reference), [t.double() for t in inputs])
    for on in matchops, reference:
        assert_all_close(value_and_grads(distances(on), inputs), expected)


@each_search
@pytest.mark.parametrize("far", [1e6, 1e16, 1e30])
def test_outliers_and_many_orders_of_magnitude(far, search, device):
    x, y = (fine_grid(torch.randn(1, n, 3, device=device)) for n in (300, 6000))
    y[0, 1:100] *= 2.0 ** torch.arange(99, device=device)[:, None].remainder(12)
    x[0, 0] = y[0, 0] = far
    actual, expected = search(matchops, x, y, 1), search(reference, x, y, 1)
    if search is SEARCHES["farthest_points"]:  # seen from that far, the others tie in any order
        assert actual[0, 0] == 0 and len(actual.unique()) == 600
    else:
        assert torch.equal(actual, expected)


@each_size
def test_slots_without_a_neighbour(size, device):
    x, y = torch.rand(3, 70, 3, device=device), torch.rand(3, size, 3, device=device)
    lengths = {"x_lengths": [1, 70, 70], "y_lengths": [2, 0, size]}
    y[2, 5, 1] = torch.nan
    distance, index = matchops.knn(x, y, 3, **lengths)
    assert sorted(index[0, 0, :2].tolist()) == [0, 1]
    assert (index.flatten()[2:] == -1).all()
    assert distance[0, 0, 2] == torch.inf and not distance[0, 1:].any()
    assert distance[1].isposinf().all() and distance[2].isnan().all()
    assert (matchops.ball_query(x, y, 9, 3, **lengths).flatten()[2:] == -1).all()
    taken = matchops.farthest_points(y, 3, lengths=lengths["y_lengths"])
    assert taken.tolist() == [[0, 1, -1], [-1] * 3, [-1] * 3]

    _, grad_x, grad_y = value_and_grads(lambda *t: matchops.knn(*t, 3, **lengths)[0], [x, y])
    assert grad_x[0, 0].all() and not grad_x[0, 1:].any() and not grad_x[1].any()
    assert grad_x[2].isnan().all() and grad_y[2].isnan().all()


@pytest.mark.cuda
@pytest.mark.parametrize("size", [100, 9000])
def test_non_finite_results_for_lengths_and_starts_out_of_range_on_the_gpu(size):
    cloud = torch.rand(3, size, 3, device="cuda")
    for wrong in -1, size + 1:
        values = torch.tensor([50, wrong, 50], device="cuda")
        distance, index = matchops.knn(cloud, cloud, 2, y_lengths=values)
        assert distance.isnan().all(2).all(1).tolist() == [False, True, False]
        for found in (
            index.flatten(1),
            matchops.ball_query(cloud, cloud, 9, 2, y_lengths=values).flatten(1),
            matchops.farthest_points(cloud, 5, lengths=values),
            matchops.farthest_points(cloud, 5, start=values),
        ):
            assert (found < 0).sum(1).tolist() == [0, found.shape[1], 0]


def test_a_start_past_its_samples_length():
    with pytest.raises(ValueError, match="farthest_points: start must be from 0 to 3, got 4"):
        matchops.farthest_points(torch.rand(2, 9, 3), 2, start=4, lengths=[9, 4])


@pytest.mark.parametrize("size", [70, 9000])
def test_no_point_is_taken_twice(size, device):
    cloud = torch.arange(size, device=device).remainder(3).float().view(1, size, 1)
    taken = matchops.farthest_points(cloud, size + 1)[0].tolist()
    assert taken == [0, 2, 1, *range(3, size), -1]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("planar", [False, True])
def test_gather_points_of_balls(planar, weighted, device):
    """Each sample has its own indices, and some of them are -1."""
    cloud = torch.rand(3, 500, 3, device=device)
    index = matchops.ball_query(cloud[:, :80], cloud, 0.2, 16)
    features = torch.randn(3, 12, 500, device=device).mT
    inputs = [
        features if planar else features.contiguous(),
        *[torch.rand_like(index.float())] * weighted,
    ]

    def on(module):
        return lambda features, *weight: module.gather_points(features, index, *weight)

    actual = value_and_grads(on(matchops), inputs)
    assert_all_close(actual, value_and_grads(on(reference), [t.double() for t in inputs]))
    for result in actual[:2]:
        assert (result.movedim(-1, 1) if planar else result).is_contiguous()
    with deterministic():
        assert_all_equal(*(value_and_grads(on(matchops), inputs) for _ in range(2)))


@pytest.mark.parametrize("wrong", [-2, 5, 2**32 + 1, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("planar", [False, True])
def test_non_finite_results_for_an_index_out_of_range(planar, wrong, device):
    features = torch.ones(1, 4, 5, device=device).mT
    features = (features if planar else features.contiguous()).requires_grad_()
    index = torch.tensor([[0, wrong, 4, -1, 4]], device=device)
    if device == "cpu":
        with pytest.raises(IndexError, match=f"index must be from -1 to 4, got {wrong}"):
            matchops.gather_points(features, index)
        return
    out = matchops.gather_points(features, index)
    assert out[0].sum(1).nan_to_num(-1).tolist() == [4, -1, 4, 0, 4]
    (grad,) = torch.autograd.grad(out, features, torch.ones_like(out))
    assert grad[0, :, 0].tolist() == [1, 0, 0, 0, 2]


def test_a_million_sources_of_one_point(device):
    features = torch.zeros(1, 3, 2, device=device, requires_grad=True)
    out = matchops.gather_points(features, torch.ones(1, 10**6, dtype=torch.int64, device=device))
    (grad,) = torch.autograd.grad(out, features, torch.full_like(out, 0.1))
    assert_close(grad[0, :, 0], torch.tensor([0, 1e5, 0]))


@pytest.mark.large
def test_thirty_million_points(device):
    """Points of a lattice, shuffled, find themselves and then neighbours one step away."""
    steps = torch.arange(310.0, device=device)
    cloud = torch.cartesian_prod(steps, steps, steps)[torch.randperm(310**3, device=device)][None]
    distance, index = matchops.knn(cloud, cloud, 2)
    assert torch.equal(index[0, :, 0], torch.arange(310**3, device=device))
    assert (distance[0, :, 1] == 1).all()
    assert matchops.chamfer(cloud, cloud + 0.25).item() == 2 * 3 * 0.25**2
    corners = cloud[0, matchops.farthest_points(cloud, 2)[0, 1]]
    assert (corners % 309 == 0).all()
