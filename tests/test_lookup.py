"""What the lookup does beyond the contract, and its drop-ins against the code they replace."""

from functools import partial

import pytest
import torch
from skimage.data import stereo_motorcycle
from torch.nn.functional import grid_sample

import matchops
from matchops.compat.raft import AlternateCorrBlock, CorrBlock
from matchops.compat.roma import local_correlation

from .helpers import Calls, assert_all_close, assert_close, check, value_and_grads
from .specs.lookup import LOOKUP, PYRAMID, look, pixels


def test_whole_coordinates_give_the_local_correlation(device):
    first, second = torch.randn(2, 2, 16, 11, 14, device=device)
    coords = pixels(11, 14).expand(2, -1, -1, -1).to(first)
    expected = matchops.correlation(first, second, 7)
    assert_close(matchops.correlation_lookup(first, second, coords, 3), expected, 1e-4)


@pytest.mark.tracing
def test_a_compiled_pyramid_serves_fewer_and_more_pixels_than_channels():
    model = PYRAMID.bound(look(2, 8, 4, 4, levels=2, radius=1))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((3, 96, 6, 9), "default"), ((4, 8, 11, 14), "fail_on_recompile"):
        inputs = PYRAMID.inputs(look(*size), "cpu")
        with torch.compiler.set_stance(stance):
            actual = value_and_grads(compiled, inputs)
        assert_all_close(actual, value_and_grads(model, inputs))


def test_coordinates_stay_float32_under_autocast(device):
    second = torch.zeros(1, 1, 1, 400, device=device)
    second[..., 301] = 8
    coords = torch.tensor([300.25, 0], device=device).view(1, 2, 1, 1)
    first = torch.ones(1, 1, 1, 1, device=device)
    with torch.autocast(device, torch.bfloat16):
        for out in (
            matchops.correlation_lookup(first, second, coords, 0),
            matchops.CorrelationPyramid(first, second, 1, 0)(coords),
        ):
            assert (out.dtype, out.item()) == (torch.bfloat16, 2)


def test_levels_of_one_pixel_and_of_none(device):
    first, second = torch.ones(1, 1, 1, 1, device=device), torch.ones(1, 1, 2, 9, device=device)
    coords = torch.tensor([3.0, 0.5], device=device).view(1, 2, 1, 1)
    out = matchops.CorrelationPyramid(first, second, 3, 0)(coords)
    assert out.flatten().tolist() == [1, 0.75, 0]


def test_half_sums_are_scaled_before_they_are_rounded(device):
    first = torch.full((1, 4096, 2, 2), 30.0, dtype=torch.float16, device=device)
    coords = torch.full((1, 2, 2, 2), 0.5, device=device)
    assert matchops.correlation_lookup(first, first, coords, 0, scale=1 / 4096).eq(900).all()


def test_positions_that_are_not_finite_are_outside(device):
    first, second, coords = LOOKUP.inputs(LOOKUP.typical, device)
    coords[:, 0, 0], coords[:, 1, 1], coords[:, 0, 2] = torch.nan, torch.inf, -1e30
    out, by_first, by_second, by_coords = value_and_grads(
        LOOKUP.bound(LOOKUP.typical), [first, second, coords]
    )
    assert by_second.isfinite().all()
    for result in out, by_first, by_coords:
        assert result.isfinite().all()
        assert not result[:, :, :3].any()


@pytest.mark.parametrize("channels", [8, 136, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spec", [LOOKUP, PYRAMID], ids=str)
def test_non_finite_features_reach_only_their_windows(spec, dtype, channels, device):
    case = look(2, channels, 21, 38, radius=2)
    first, second, coords = spec.inputs(case, device, dtype)
    first[0, -1, 9, 10] = first[1, 3, 20, 37] = second[0, -2, 15, 30] = torch.nan
    second[1, 5, 2, 3] = torch.inf
    grad = torch.randn_like(spec.bound(case)(first, second, coords))
    grad[0, 12, 5, 25] = torch.nan
    actual = value_and_grads(spec.bound(case), [first, second, coords], grad)
    exact = [tensor.double() for tensor in (first, second, coords)]
    expected = value_and_grads(partial(spec.reference, **case.options), exact, grad)
    for a, e in zip(actual[1:3], expected[1:3], strict=True):
        assert torch.equal(a.isfinite(), e.isfinite())
        assert_close(a[e.isfinite()], e[e.isfinite()], spec.tolerance[dtype])


def test_a_non_finite_pixel_that_looks_outside_reaches_nothing(device):
    first, second, coords = LOOKUP.inputs(look(1, 8, 16, 16), device)
    first[0, :, 5, 6], coords[0, :, 5, 6] = torch.nan, -100
    for result in value_and_grads(matchops.correlation_lookup, [first, second, coords]):
        assert result.isfinite().all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("block", [matchops.CorrelationPyramid, CorrBlock])
def test_a_pyramid_keeps_the_maps_that_it_was_made_of(block, layout, device):
    *maps, coords = PYRAMID.inputs(look(1, 8, 9, 10), device)
    first, second = (tensor.contiguous(memory_format=layout) for tensor in maps)
    pyramid = block(first, second)
    before = pyramid(coords)
    first.normal_(), second.normal_()
    assert torch.equal(pyramid(coords), before)


@pytest.mark.parametrize("spec", [LOOKUP, PYRAMID], ids=str)
def test_real_motion_edges(spec, device):
    left, right, disparity = (torch.from_numpy(a[::5, ::5]).float() for a in stereo_motorcycle())
    coords = pixels(*disparity.shape).float()
    coords[0] -= disparity  # infinite where it is unknown, and with steps of up to 50 pixels
    inputs = [image.movedim(2, 0) / 128 - 1 for image in (left, right)] + [coords]
    check(spec, [tensor[None].to(device) for tensor in inputs], {"radius": 2})


@pytest.fixture
def raft():
    return pytest.importorskip("torchvision.models.optical_flow.raft")


@pytest.mark.parametrize("block", [CorrBlock, AlternateCorrBlock])
def test_raft_blocks(block, raft, device):
    inputs = PYRAMID.inputs(look(2, 16, 17, 22), device)

    def all_pairs(first, second, coords):
        theirs = raft.CorrBlock(num_levels=3, radius=2)
        theirs.build_pyramid(first, second)
        return theirs.index_pyramid(coords)

    def ours(first, second, coords):
        return block(first, second, num_levels=3, radius=2)(coords)

    expected = value_and_grads(all_pairs, [tensor.cpu().double() for tensor in inputs])
    assert_all_close(value_and_grads(ours, inputs), expected, 1e-4)
    out = ours(*(t.contiguous(memory_format=torch.channels_last).half() for t in inputs))
    assert out.is_contiguous()
    assert out.dtype == torch.float32


def sampled_like_roma(first, second, radius, warp, **modes):
    _, channels, height, width = first.shape
    taps = [
        grid_sample(
            second,
            warp.movedim(1, 3) + warp.new_tensor([2 * dx / width, 2 * dy / height]),
            modes.get("sample_mode", "bilinear"),
            modes.get("padding_mode", "zeros"),
            align_corners=False,
        )
        for dy in range(-radius, radius + 1)
        for dx in range(-radius, radius + 1)
    ]
    return (first[:, None] * torch.stack(taps, 1).detach()).sum(2) / channels**0.5


@pytest.mark.parametrize(
    ("size", "modes"),
    [
        ((9, 12), {}),
        ((7, 15), {}),
        ((9, 12), {"padding_mode": "border"}),
        ((9, 12), {"sample_mode": "nearest"}),
    ],
)
def test_roma(size, modes, device):
    shapes = (2, 8, 9, 12), (2, 8, *size), (2, 2, 9, 12)
    first, second, warp = (torch.randn(s, device=device, requires_grad=True) for s in shapes)
    with Calls() as seen:
        out = local_correlation(first, second, 2, warp, use_custom_corr=False, **modes)
    assert len(seen.calls) == (size == (9, 12) and modes in ({}, {"padding_mode": "border"}))
    expected = sampled_like_roma(first, second, 2, warp, **modes)
    assert_close(out, expected, 1e-4)
    out.square().sum().backward()
    assert_close(first.grad, *torch.autograd.grad(expected.square().sum(), first), 1e-4)
    assert second.grad is None
    assert warp.grad is None


@pytest.mark.parametrize(("custom", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_romas_dtype_and_layout(custom, dtype, device):
    features = torch.randn(1, 5, 6, 8, device=device).bfloat16().movedim(3, 1)
    warp = torch.rand(1, 2, 5, 6, device=device)
    out = local_correlation(features, features, 1, warp, use_custom_corr=custom)
    assert (out.dtype, out.is_contiguous()) == (dtype, True)
    with pytest.raises(
        ValueError, match=r"warp must have shape \(1, 2, 5, 6\), got \(1, 5, 6, 2\)"
    ):
        local_correlation(features, features, 1, warp.movedim(1, 3), use_custom_corr=custom)
