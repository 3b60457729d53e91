import pytest
import torch

import matchops
from matchops.functions import _pairwise

from .helpers import assert_close

each_distance = pytest.mark.parametrize(
    "distance", [matchops.chamfer, matchops.approx_emd, matchops.emd], ids=lambda f: f.__name__
)


@pytest.fixture(autouse=True)
def _few_pairs_at_a_time(monkeypatch):
    for name in "_CPU_POINTS", "_GPU_POINTS":
        monkeypatch.setattr(_pairwise, name, 250)


def one_by_one(distance, x, y, **options):
    return torch.stack([torch.cat([distance(a[None], b[None], **options) for b in y]) for a in x])


@each_distance
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_every_pair_and_no_gradient(dtype, distance, device):
    x, y = (torch.rand(count, 30, 3).to(device, dtype).requires_grad_() for count in (5, 3))
    out, expected = (
        matchops.pairwise(distance, x, y, squared=True),
        one_by_one(distance, x, y, squared=True),
    )
    assert (out.dtype, out.requires_grad) == (expected.dtype, False)
    assert_close(out, expected)


@each_distance
@pytest.mark.parametrize("count", [1, 2, 5, 6])
def test_a_set_against_itself(count, distance, device):
    x, options = torch.rand(count, 30, 3, device=device), {}
    if distance is matchops.emd:
        options["tolerance"] = 1e-6
    out = matchops.pairwise(distance, x, x, **options)
    assert_close(out, one_by_one(distance, x, x, **options))
    assert distance is matchops.approx_emd or torch.equal(out, out.T)


@pytest.mark.parametrize("distance", [matchops.chamfer, matchops.approx_emd])
def test_lengths(distance, device):
    x, ours, theirs = torch.rand(3, 30, 3, device=device), [30, 7, 12], [5, 30, 21]
    out = matchops.pairwise(distance, x, x, x_lengths=ours, y_lengths=torch.tensor(theirs))
    clouds = ([cloud[:n] for cloud, n in zip(x, each, strict=True)] for each in (ours, theirs))
    assert_close(out, one_by_one(distance, *clouds), 1e-4)


def test_calls_are_of_a_bounded_size():
    sizes = []

    def distance(x, y):
        sizes.append(len(x))
        return matchops.chamfer(x, y)

    matchops.pairwise(distance, torch.rand(5, 30, 3), torch.rand(3, 20, 3))
    matchops.pairwise(distance, torch.rand(1, 300, 3), torch.rand(2, 20, 3))
    assert sizes == [5, 5, 5, 1, 1]


@pytest.mark.parametrize("shape", [(0, 0), (0, 2), (2, 0)])
def test_no_clouds(shape, device):
    x, y = (torch.rand(count, 4, 3, device=device) for count in shape)
    assert matchops.pairwise(matchops.emd, x, y).shape == shape
    assert matchops.pairwise(matchops.emd, x, x).shape == (len(x), len(x))


def test_mistakes():
    x = torch.rand(2, 4, 3)
    with pytest.raises(TypeError, match=r"distance must be a function .* got 'emd'"):
        matchops.pairwise("emd", x, x)
    with pytest.raises(ValueError, match=r"pairwise: y must have shape .* got \(4, 3\)"):
        matchops.pairwise(matchops.emd, x, x[0])
    with pytest.raises(ValueError, match="emd: y must have 4 points like x, got 3"):
        matchops.pairwise(matchops.emd, x, x[:, 1:])
    with pytest.raises(ValueError, match="lengths cannot be given"):
        matchops.pairwise(matchops.emd, x, x, lengths=[4, 4])
    with pytest.raises(ValueError, match=r"pairwise: x_lengths must have shape \(2,\)"):
        matchops.pairwise(matchops.chamfer, x, x, x_lengths=[4])
    with pytest.raises(ValueError, match="pairwise: y_lengths must be from 0 to 4, got 5"):
        matchops.pairwise(matchops.chamfer, x, x, y_lengths=torch.tensor([4, 5]))
