"""What is particular to the stereo operators: shared gradients, real images and the drop-ins."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from skimage.data import stereo_motorcycle
from torch.nn.functional import avg_pool1d, grid_sample

import matchops
from matchops._runtime import native
from matchops.compat import igev, raft, raft_stereo

from .helpers import (
    DTYPES,
    assert_all_close,
    assert_close,
    check,
    deterministic,
    name_of,
    value_and_grads,
)
from .specs.stereo import DISPARITY, STEREO_PYRAMID, VOLUME_PYRAMID

each_pyramid = pytest.mark.parametrize("spec", [VOLUME_PYRAMID, STEREO_PYRAMID], ids=str)


def sampled(rows, position, levels, radius):
    """``[B, levels, C, taps, H, W]`` from ``[B, H, W, C, D]``, with torch's own operators."""
    batch, height, width, channels, entries = rows.shape
    rows, found = rows.reshape(-1, channels, entries), []
    for level in range(levels):
        x = position.reshape(-1, 1, 1) / 2**level + torch.arange(-radius, radius + 1).to(rows)
        pooled = avg_pool1d(rows, 2**level)
        grid = torch.stack([(2 * x + 1) / pooled.shape[2] - 1, 0 * x], 3)
        found.append(grid_sample(pooled[:, :, None], grid, align_corners=False))
    return (
        torch.stack(found, 1)
        .view(batch, height, width, levels, channels, -1)
        .movedim((1, 2), (4, 5))
    )


def products(left, right):
    return torch.einsum("bcyx,bcyd->byxd", left, right)[:, :, :, None]


def doubles(*shapes, device):
    return [torch.rand(shape, dtype=torch.float64, device=device) for shape in shapes]


def test_a_volume_pyramid_is_pooling_and_grid_sample(device):
    def plain(volume, at):
        return sampled(volume.permute(0, 3, 4, 1, 2), 25 * at - 3, 3, 2).flatten(1, 3)

    inputs = doubles((2, 3, 19, 4, 5), (2, 1, 4, 5), device=device)
    ours = value_and_grads(lambda v, at: matchops.VolumePyramid(v, 3, 2)(25 * at - 3), inputs)
    assert_all_close(ours, value_and_grads(plain, inputs))


def test_a_disparity_volume_is_a_loop_over_slices(device):
    def plain(left, right):
        volume = left.new_zeros(2, 3, 7, 4, 9)
        for d in range(7):
            volume[:, :, d, :, d:] = (
                (left[..., d:] * right[..., : 9 - d]).unflatten(1, (3, 2)).mean(2)
            )
        return volume

    inputs = doubles((2, 6, 4, 9), (2, 6, 4, 9), device=device)
    ours = value_and_grads(lambda *maps: igev.build_gwc_volume(*maps, 7, 3), inputs)
    assert_all_close(ours, value_and_grads(plain, inputs))
    assert_close(igev.groupwise_correlation(*inputs, 3), ours[0][:, :, 0])


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
@pytest.mark.parametrize("width", [12, 13, 16])
def test_the_constant_part_of_a_volume_passes_on_no_nan(width, dtype, device):
    left, right = torch.randn(2, 1, 4, 2, width, device=device).to(dtype)
    outside = (torch.arange(width) < torch.arange(7)[:, None, None]).to(device)
    grad = torch.randn(1, 1, 7, 2, width).to(left).masked_fill(outside, torch.nan)
    results = value_and_grads(
        lambda *maps: matchops.disparity_volume(*maps, 7), [left, right], grad
    )
    assert all(result.isfinite().all() for result in results)
    assert (
        not matchops.disparity_volume(left * torch.nan, right, 7)[0, 0].masked_select(outside).any()
    )


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
@pytest.mark.parametrize("width", [21, 22, 24])
@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_stays_within_its_row_and_disparities(side, width, dtype, device):
    maps = list(torch.randn(2, 1, 6, 6, width, device=device).to(dtype))
    maps[side][0, 1, 1, 0] = maps[side][0, 4, 3, -1] = maps[side][0, 2, 5, 9] = torch.nan
    grad = torch.randn(1, 2, 5, 6, width).to(maps[0])

    def plain(left, right):
        volume = left.new_zeros(grad.shape)
        for d in range(5):
            terms = left[..., d:] * right[..., : width - d]
            volume[:, :, d, :, d:] = terms.unflatten(1, (2, 3)).sum(2)
        return volume

    actual = value_and_grads(
        lambda *both: matchops.disparity_volume(*both, 5, groups=2), maps, grad
    )
    expected = value_and_grads(plain, [t.double() for t in maps], grad)
    for a, e in zip(actual, expected, strict=True):
        assert torch.equal(a.isnan(), e.isnan())
        assert_close(a.nan_to_num(), e.nan_to_num())


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
def test_a_real_pair(dtype, device):
    *images, disparity = (torch.tensor(a[200:220]).to(device) for a in stereo_motorcycle())
    left, right = (image.permute(2, 0, 1)[None].div(255).to(dtype) for image in images)
    x = torch.arange(disparity.shape[1], device=device) - disparity[None, None]
    check(DISPARITY, [left, right], {"disparities": 64})
    check(STEREO_PYRAMID, [left, right, x], {})


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [(1, 64, 1), (130, 77, 5), (64, 256, 132), (201, 65, 259)])
@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
def test_the_products_in_every_layout(turned, sizes):
    if native.cuda_arch(0) < 80:
        pytest.skip("needs code for sm_80")
    first, second = (5 + torch.randn(2, 3, *sizes[i : i + 2], device="cuda") for i in (0, 1))
    pair = [
        t.mT.contiguous().mT if turn else t for t, turn in zip((first, second), turned, strict=True)
    ]
    for a, b in pair, (pair[0][:, :, ::2], pair[1][..., ::3]):
        with native.strategies() as ran, deterministic():
            actual = torch.ops.matchops.pyramid_products(a, b)
        assert ran == {"products.tiled"}
        assert_close(actual, a.double() @ b.double(), 5e-6)


@pytest.mark.parametrize("channels", [64, 256])
def test_a_positions_gradient_on_smooth_features_is_as_good_as_in_float32(channels, device):
    case = STEREO_PYRAMID.smooth.with_size(1, channels)
    inputs = STEREO_PYRAMID.inputs(case, device)
    plain = STEREO_PYRAMID.plain(case, inputs)
    exact = value_and_grads(plain, [tensor.double() for tensor in inputs])[-1]
    ours, theirs = (
        (value_and_grads(function, inputs)[-1] - exact).norm()
        for function in (STEREO_PYRAMID.bound(case), plain)
    )
    assert ours < 2 * theirs


@pytest.mark.parametrize("learned", [False, True])
@each_pyramid
def test_many_lookups_add_up(spec, learned, device):
    def several(pyramid):
        def run(*tensors):
            look_up, at = pyramid(*tensors[:-1], **spec.typical.options), tensors[-1]
            at = at if learned else at.detach()
            return sum((k + 1) * look_up(at + 0.7 * k - 9) for k in range(27)) + tensors[-1]

        return run

    inputs = spec.inputs(spec.typical, device, torch.float64)
    expected = value_and_grads(several(getattr(matchops.reference, spec.name)), inputs)
    for _ in range(3):  # the later ones replay
        assert_all_close(value_and_grads(several(getattr(matchops, spec.name)), inputs), expected)


@each_pyramid
def test_lookups_share_one_gradient(spec, device):
    if matchops._runtime.private.backward_pass is None:
        pytest.skip("needs torch's private names")
    *features, position = spec.inputs(spec.typical, device)
    pyramid = getattr(matchops, spec.name)(*(tensor.requires_grad_() for tensor in features))
    outs, returned = [pyramid(position + k) for k in range(3)], []
    for out in outs:
        out.grad_fn.register_hook(lambda grads, _: returned.append(grads[0]))
    first, again = (
        torch.autograd.grad(sum(outs).sum(), features, retain_graph=True) for _ in range(2)
    )
    assert returned == [None] * 6
    assert_all_close(first, again)


@pytest.mark.parametrize("block", ["CorrBlock1D", "CorrBlockFast1D", "PytorchAlternateCorrBlock1D"])
def test_raft_stereos_blocks(block, device):
    left, right, x = torch.rand(2, 9, 4, 7), torch.rand(2, 9, 4, 21), 21 * torch.rand(2, 1, 4, 7)
    inputs = [left.to(device), right.to(device)]
    coords = torch.cat([x, torch.arange(4.0)[:, None].expand_as(x)], 1).to(device).requires_grad_()

    def ours(*maps):
        return getattr(raft_stereo, block)(*maps, num_levels=3, radius=2)(coords)

    def plain(*maps):
        return sampled(products(*maps) / 3, coords[:, :1], 3, 2).flatten(1, 3)

    assert_all_close(value_and_grads(ours, inputs), value_and_grads(plain, inputs), 1e-4)
    assert ours(*inputs).requires_grad == (block != "CorrBlockFast1D")
    assert_close(raft_stereo.CorrBlock1D.corr(*inputs), products(*inputs) / 3)


@pytest.mark.usefixtures("install_is_undone")
def test_corr_sampler(device):
    matchops.compat.install()
    module = importlib.import_module("corr_sampler")
    volume, coords = (
        torch.rand(2, 4, 7, 11, device=device),
        11 * torch.rand(2, 1, 4, 7, device=device),
    )
    grad = torch.randn(2, 5, 4, 7, device=device)
    ours = *module.forward(volume, coords, 2), *module.backward(volume, coords, grad, 2)
    plain = value_and_grads(
        lambda v: sampled(v[:, :, :, None], coords, 1, 2)[:, 0, 0], [volume], grad
    )
    assert_all_close(ours, plain)


def test_igevs_volume(device):
    columns = torch.arange(17.0, device=device).view(1, 1, 17, 1).repeat(2, 3, 1, 1)

    def ours(left, right, geometry, disp):
        return igev.Combined_Geo_Encoding_Volume(left, right, geometry, radius=2)(9 * disp, columns)

    def plain(left, right, geometry, disp):
        one = sampled(geometry.permute(0, 3, 4, 1, 2), 9 * disp, 2, 2)
        other = sampled(products(left, right), columns.view_as(disp) - 9 * disp, 2, 2)
        return torch.cat([one, other], 2).flatten(1, 3)

    inputs = doubles((2, 6, 3, 17), (2, 6, 3, 17), (2, 4, 9, 3, 17), (2, 1, 3, 17), device=device)
    assert_all_close(value_and_grads(ours, inputs), value_and_grads(plain, inputs), 1e-6)


def test_sea_rafts_constructor_and_call(device):
    first, second = torch.randn(2, 2, 8, 6, 7, device=device)
    coords, ones = 5 * torch.rand(2, 2, 6, 7, device=device), torch.ones(2, 1, 6, 7, device=device)
    block = raft.CorrBlock(first, second, SimpleNamespace(corr_levels=2, corr_radius=1))
    assert torch.equal(block(coords, dilation=ones), raft.CorrBlock(first, second, 2, 1)(coords))
    with pytest.raises(NotImplementedError, match="dilation must be 1 everywhere"):
        block(coords, 2 * ones)
    heads = torch.einsum("bhcyx,bhcij->byxhij", *(m.unflatten(1, (2, 4)) for m in (first, second)))
    assert_close(raft.CorrBlock.corr(first, second, 2), heads / 8**0.5)


@pytest.mark.tracing
def test_sea_rafts_call_compiles():
    args = SimpleNamespace(corr_levels=2, corr_radius=1)

    def look_up(first, coords, dilation):
        return raft.CorrBlock(first, first, args)(coords, dilation)

    inputs = torch.randn(1, 8, 6, 7), 5 * torch.rand(1, 2, 6, 7), torch.ones(1, 1, 6, 7)
    compiled = torch.compile(look_up, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), look_up(*inputs))
    assert compiled(*inputs[:2], 2 * inputs[2]).isnan().all()


@pytest.mark.parametrize("levels", [1, 3])
def test_border_padding_is_grid_samples(levels, device):
    def plain(first, second, coords):
        taps = []
        for level in range(levels):
            pooled = torch.nn.functional.avg_pool2d(second, 2**level)
            size = coords.new_tensor(pooled.shape[:1:-1])
            for step in torch.cartesian_prod(*[torch.arange(-2, 3).to(coords)] * 2).flip(1):
                at = (30 * coords - 8).movedim(1, 3) / 2**level + step
                sample = grid_sample(pooled, (2 * at + 1) / size - 1, "bilinear", "border", False)
                taps.append((first * sample).sum(1))
        return torch.stack(taps, 1)

    def ours(first, second, coords):
        if levels == 1:
            return matchops.correlation_lookup(
                first, second, 30 * coords - 8, 2, padding_mode="border"
            )
        return matchops.CorrelationPyramid(first, second, 3, 2, padding_mode="border")(
            30 * coords - 8
        )

    inputs = doubles((2, 4, 5, 6), (2, 4, 11, 14), (2, 2, 5, 6), device=device)
    assert_all_close(value_and_grads(ours, inputs), value_and_grads(plain, inputs))
