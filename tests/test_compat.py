"""The drop-in replacements give what their originals' kernels gave."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import pad

import matchops
from matchops.compat import dkm, flownet2
from matchops.compat import spatial_correlation_sampler as sampler

from .helpers import LAYOUTS, assert_all_close, assert_close, golden, value_and_grads


def assert_replays(function, record, device):
    expected = [record[name] for name in ("out", "grad_first", "grad_second")]
    for layout in "contiguous", "channels_last":
        inputs = [LAYOUTS[layout](record[name].to(device)) for name in ("first", "second")]
        actual = value_and_grads(function, inputs, record["grad_out"])
        assert_all_close(actual, expected)
        assert actual[0].is_contiguous()


@pytest.mark.parametrize("record", golden("sampler"))
def test_sampler_records(record, device):
    args = record["args"]
    assert_replays(lambda a, b: sampler.spatial_correlation_sample(a, b, **args), record, device)
    assert_replays(sampler.SpatialCorrelationSampler(**args), record, device)


def test_sampler_takes_its_arguments_in_the_original_order():
    a, b = torch.randn(2, 1, 3, 11, 12)
    expected = matchops.correlation(
        a, b, 5, kernel_size=3, stride=2, padding=1, dilation=4, patch_dilation=6
    ).unflatten(1, (5, 5))
    assert torch.equal(sampler.spatial_correlation_sample(a, b, 3, 5, 2, 1, 4, 6), expected)
    assert torch.equal(sampler.SpatialCorrelationSampler(3, 5, 2, 1, 4, 6)(a, b), expected)
    assert sampler.spatial_correlation_sample(input1=a, input2=b).shape == (1, 1, 1, 11, 12)


@pytest.mark.parametrize("record", golden("dkm"))
def test_dkm_records(record, device):
    assert_replays(dkm.FunctionCorrelation, record, device)
    assert_replays(dkm.ModuleCorrelation(), record, device)


@pytest.mark.parametrize("record", golden("dkm"))
def test_dkm_transpose_is_the_recorded_gradient(record, device):
    inputs = [record[name].to(device) for name in ("grad_out", "second")]
    expected = [record[name] for name in ("grad_first", "out", "grad_second")]
    for function in dkm.FunctionCorrelationTranspose, dkm.ModuleCorrelationTranspose():
        assert_all_close(value_and_grads(function, inputs, record["first"]), expected)


@pytest.mark.parametrize(
    "names",
    [
        ("reference_features", "query_features"),
        ("tenOne", "tenTwo"),
        ("tenFirst", "tenSecond"),
        ("tensorFirst", "tensorSecond"),
    ],
)
def test_dkm_keywords(names):
    a, b = torch.randn(2, 1, 3, 5, 6)
    for function in dkm.FunctionCorrelation, dkm.ModuleCorrelation():
        assert torch.equal(function(**{names[1]: b, names[0]: a}), function(a, b))
        assert torch.equal(function(a, **{names[1]: b}), function(a, b))


def test_dkm_wrong_keywords():
    a = torch.randn(1, 3, 5, 6)
    with pytest.raises(TypeError, match="unexpected keyword argument 'tenThree'"):
        dkm.FunctionCorrelation(a, tenThree=a)
    with pytest.raises(TypeError, match="reference_features must be given once, got it 2 times"):
        dkm.FunctionCorrelation(a, a, tenOne=a)
    with pytest.raises(TypeError, match="query_features must be given once, got it 0 times"):
        dkm.FunctionCorrelation(a)


def flownet_definition(first, second, pad_size, k, reach, stride1, stride2):
    """Kernels that begin `reach` inside the padded maps, as in FlowNet's Caffe layer."""
    sizes = [math.ceil((n + 2 * (pad_size - reach) - k + 1) / stride1) for n in first.shape[2:]]
    first, second = (pad(t, [pad_size] * 4) for t in (first, second))
    shifts = range(-(reach // stride2) * stride2, reach + 1, stride2)
    means = []
    for dy, dx, y, x in itertools.product(shifts, shifts, *map(range, sizes)):
        top, left = (reach + stride1 * n for n in (y, x))
        a = first[..., top : top + k, left : left + k]
        b = second[..., top + dy : top + dy + k, left + dx : left + dx + k]
        means.append((a * b).mean((1, 2, 3)))
    return torch.stack(means, 1).view(len(first), -1, *sizes)


@pytest.mark.parametrize(
    "args", [(4, 1, 4, 1, 2), (2, 1, 2, 1, 1), (3, 3, 3, 2, 2), (0, 1, 2, 2, 1), (4, 3, 1, 3, 1)]
)
def test_flownet2(args, device):
    inputs = [LAYOUTS["channels_last"](t) for t in torch.randn(2, 2, 3, 7, 8, device=device)]
    actual = value_and_grads(flownet2.Correlation(*args, 1), inputs)
    exact = [tensor.cpu().double() for tensor in inputs]
    assert_all_close(actual, value_and_grads(lambda a, b: flownet_definition(a, b, *args), exact))
    assert actual[0].is_contiguous()


def test_flownet2_centres_its_kernel(device):
    ones = torch.ones(1, 1, 3, 3, device=device)
    assert_close(flownet2.Correlation(0, 3, 0, 1, 1)(ones, ones), torch.ones(1, 1, 1, 1))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "kernel_size must be odd and positive, got 0"),
        ((4, 2, 4), "kernel_size must be odd and positive, got 2"),
        ((4, 1, 4, 1, 0), "stride2 must be at least 1, got 0"),
        ((0, 1, 4), r"input1 must be larger than 8 pixels each way .* got \(8, 9\)"),
    ],
)
def test_flownet2_mistakes(args, message):
    with pytest.raises(ValueError, match=message):
        flownet2.Correlation(*args)(*torch.randn(2, 1, 3, 8, 9))


@pytest.mark.tracing
@pytest.mark.parametrize(
    "module",
    [
        sampler.SpatialCorrelationSampler(1, 3),
        dkm.ModuleCorrelation(),
        flownet2.Correlation(3, 3, 2, 2, 1),
    ],
    ids=lambda module: type(module).__name__,
)
def test_compiles_whole(module):
    torch._dynamo.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = list(torch.randn(2, 2, 3, 7, 8))
    assert_close(compiled(*inputs), module(*inputs))
