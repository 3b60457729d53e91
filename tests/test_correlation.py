"""What is particular to correlation: inputs that break other libraries, and known values."""

import itertools
import math

import pytest
import torch

import matchops
from matchops._runtime import native

from .helpers import (
    DTYPES,
    LAYOUTS,
    assert_all_close,
    assert_close,
    check,
    name_of,
    value_and_grads,
)
from .specs.correlation import CORRELATION, PATCHES, WINDOWS, case

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def test_reference_is_the_formula():
    first, second = torch.randn(2, 1, 2, 6, 7, dtype=torch.float64)
    out = matchops.reference.correlation(
        first, second, (2, 3), kernel_size=(2, 3), stride=(1, 2), padding=(1, -1),
        dilation=(3, 1), patch_dilation=(2, 3), scale=0.5,
    )  # fmt: skip
    expected = torch.zeros(1, 6, 5, 2, dtype=torch.float64)
    for i, j, y, x, u, v in itertools.product(*map(range, (2, 3, 5, 2, 2, 3))):
        row, column = y - 1 + 3 * u, 2 * x + 1 + v
        other_row, other_column = row + 2 * i, column + 3 * (j - 1)
        if 0 <= row < 6 and 0 <= other_row < 6 and 0 <= other_column < 7:
            product = first[0, :, row, column] @ second[0, :, other_row, other_column]
            expected[0, 3 * i + j, y, x] += 0.5 * product
    assert_close(out, expected)


def test_transpose_is_the_adjoint(device):
    first, second = torch.randn(2, 2, 3, 7, 8, dtype=torch.float64, device=device)
    weight = torch.randn(2, 12, 7, 8, dtype=torch.float64, device=device)
    options = {"patch_size": (3, 4), "patch_dilation": 2, "scale": 0.3}
    assert_close(
        (weight * matchops.correlation(first, second, **options)).sum(),
        (first * matchops.correlation_transpose(weight, second, **options)).sum(),
    )


def test_even_dilated_patch(device):
    first, second = torch.zeros(2, 1, 1, 12, 12, device=device)
    first[0, 0, 5, 5] = 1
    second[0, 0] = 100 * torch.arange(-5, 7)[:, None] + torch.arange(-5, 7)
    out = matchops.correlation(first, second, 4, patch_dilation=2)[0, :, 5, 5]
    assert out.tolist() == [100 * dy + dx for dy in (-2, 0, 2, 4) for dx in (-2, 0, 2, 4)]


@pytest.mark.parametrize("option", ["patch_dilation", "stride", "padding", "dilation"])
def test_huge_steps_cost_no_more_than_their_results(option, device):
    far, x = 2**29, torch.tensor([[[[2.0, 3.0], [5.0, 7.0]]]], device=device)
    options, total, gradient = {
        "patch_dilation": ({"patch_size": 3, "patch_dilation": far}, 87, [4, 6, 10, 14]),
        "stride": ({"patch_size": (1, 3), "stride": far}, 10, [7, 2, 0, 0]),
        "padding": ({"patch_size": (1, 3), "stride": far, "padding": far}, 10, [7, 2, 0, 0]),
        "dilation": (
            {"patch_size": 1, "kernel_size": 3, "dilation": far, "padding": far},
            87,
            [4, 6, 10, 14],
        ),
    }[option]
    out = matchops.correlation(x.requires_grad_(), x, **options)
    out.sum().backward()
    assert out.sum().item() == total
    assert x.grad.flatten().tolist() == gradient


@each_dtype
def test_sums_are_wide(dtype, device):
    ones = torch.ones(1, 4096, 2, 4, dtype=dtype, device=device)
    assert matchops.correlation(ones, ones, 1).unique().tolist() == [4096]


@each_layout
def test_long_positive_sums_keep_float32_accuracy(layout, device):
    """Rounding errors of one sign, such as the tensor cores' truncation, add up only here."""
    inputs = [LAYOUTS[layout](1 + torch.rand(1, 4096, 8, 8, device=device)) for _ in range(2)]
    check(CORRELATION, inputs, {}, torch.abs)


@pytest.mark.parametrize("magnitude", [1e-15, 1e15])
def test_float32_keeps_its_range(magnitude, device):
    check(CORRELATION, [magnitude * t for t in CORRELATION.inputs(case(1, 20, 9, 12), device)], {})


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_scale_comes_before_rounding(kernel_size, device):
    thirty = torch.full((1, 256, 8, 8), 30.0, dtype=torch.float16, device=device)
    scale = 1 / (256 * kernel_size**2)
    out = matchops.correlation(thirty, thirty, 3, kernel_size=kernel_size, scale=scale)
    assert out[0, 4].unique().tolist() == [900]


def test_gradients_near_the_top_of_float16(device):
    """Summed over the kernel's taps they overflow a half, though the result does not."""
    inputs = CORRELATION.inputs(case(1, 8, 12, 12), device, torch.float16)
    options = {"patch_size": 3, "kernel_size": 3, "scale": 1e-3}
    check(CORRELATION, inputs, options, lambda grad: torch.full_like(grad, 3e4))


@each_dtype
@each_layout
@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("index", range(3), ids=["first", "second", "grad"])
def test_a_non_finite_value_reaches_only_its_window(index, value, layout, dtype, device):
    shapes = (1, 8, 20, 24), (1, 8, 20, 24), (1, 25, 20, 24)
    tensors = [LAYOUTS[layout](torch.randn(shape).to(device, dtype)) for shape in shapes]
    tensors[index][0, 3, 9, 10] = value
    *inputs, grad = tensors
    actual = value_and_grads(lambda a, b: matchops.correlation(a, b, 5), inputs, grad)
    exact = [tensor.double() for tensor in inputs]
    expected = value_and_grads(lambda a, b: matchops.reference.correlation(a, b, 5), exact, grad)
    for a, e in zip(actual, expected, strict=True):
        finite = e.isfinite()
        torch.testing.assert_close(a[~finite].double(), e[~finite], equal_nan=True)
        assert_close(a[finite], e[finite])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_every_half_value_is_read_and_rounded_as_torch_does(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, 256, 256)
    values = values.to(device)
    for scale in 1, 0.75, 3:
        out = matchops.correlation(values, torch.ones_like(values), 1, scale=scale)
        expected = (values.float() * scale).to(dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.tracing
def test_the_same_tensor_twice_under_compile(device):
    def model(x):
        return matchops.correlation(x, x, 3, scale=1 / x.shape[1])

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for channels, stance in (5, "default"), (12, "fail_on_recompile"):
        x = torch.randn(2, channels, 7, 8, device=device)
        with torch.compiler.set_stance(stance):
            assert_all_close(value_and_grads(compiled, [x]), value_and_grads(model, [x]))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
@each_layout
@pytest.mark.parametrize(
    "workload",
    [
        case(8, 32, 96, 112),
        case(8, 96, 24, 28),
        case(8, 256, 64, 64),
        case(8, 196, 47, 78),
        case(8, 256, 48, 64, patch_size=21, patch_dilation=2),
        case(4, 64, 96, 96, kernel_size=3, padding=1),
        case(8, 64, 96, 128, patch_size=7, stride=2, patch_dilation=2),
        case(4, 128, 48, 64, patch_size=13),
        case(1, 25, 500, 741, patch_size=(1, 65), kernel_size=5, padding=2),
    ],
    ids=lambda workload: "x".join(map(str, workload.size)),
)
def test_real_sizes_run_on_tensor_cores(workload, layout, dtype):
    """These fill the GPU, and so get larger tiles than the contract's small cases."""
    inputs = [LAYOUTS[layout](t) for t in CORRELATION.inputs(workload, "cuda", dtype)]
    with native.strategies() as ran:
        check(CORRELATION, inputs, workload.options)
    assert any("general_" in name for name in ran) == (native.cuda_arch(0) < 80)


@pytest.mark.cuda
@pytest.mark.parametrize("limits", [{"cuda_arch": 75}, {"shared_memory": 64 * 1024}], ids=str)
@pytest.mark.parametrize("name", PATCHES | WINDOWS)
def test_lesser_gpus(name, limits):
    workload = CORRELATION.cases[name]
    for layout, dtype in ("contiguous", torch.float32), ("channels_last", torch.float16):
        inputs = [LAYOUTS[layout](t) for t in CORRELATION.inputs(workload, "cuda", dtype)]
        with native.limits(**limits):
            check(CORRELATION, inputs, workload.options)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
@pytest.mark.parametrize("name", ["odd_sizes", "flownetc", "kernel3", "kernel_strided", "strided"])
def test_scratch_is_at_most_a_float32_copy_of_the_results(name, dtype):
    workload = CORRELATION.cases[name].with_size(0, 8)
    function = CORRELATION.bound(workload)
    inputs = CORRELATION.inputs(workload, "cuda", dtype)
    grad = torch.randn_like(function(*inputs))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = value_and_grads(function, inputs, grad)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert peak <= sum(t.nbytes + 4 * t.numel() for t in results)
