"""What is particular to deform2d: its conventions, known faults elsewhere, and the packed ops."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import conv2d, pad

import matchops
from matchops._runtime import native
from matchops.functions._deform2d_launch import parse_options
from matchops.functions._deform2d_packed import deform2d_packed

from .helpers import (
    DTYPES,
    LAYOUTS,
    Calls,
    assert_all_close,
    assert_close,
    check,
    check_non_finite,
    deterministic,
    name_of,
    value_and_grads,
)
from .specs.deform2d import CASES, DEFORM2D, PLAIN, WHOLE, WIDE, case, spread
from .specs.spec import outliers


@pytest.mark.parametrize("function", [matchops.deform2d, matchops.reference.deform2d])
@pytest.mark.parametrize("options", [{}, {"padding": (0, 2)}, {"stride": 2, "dilation": (2, 1)}])
def test_without_offsets_it_is_a_depthwise_convolution(function, options, device):
    options = {"padding": (1, 2)} | options
    value, kernel = torch.randn(2, 9, 11, 4, device=device), torch.randn(2, 3, 5, device=device)
    filters = kernel.repeat_interleave(2, 0)[:, None].double()
    expected = conv2d(value.movedim(3, 1).double(), filters, groups=4, **options).movedim(1, 3)
    weight = kernel.mT.flatten(1).expand(*expected.shape[:3], 2, 15)  # x is the slow index
    offset = weight.new_zeros(*weight.shape, 2)
    assert_close(function(value, offset, weight, (3, 5), **options), expected)


@pytest.mark.parametrize(
    ("x", "sample", "slope"), [(-1, 0, 1), (0, 1, 1), (1, 2, 2), (2, 4, -4), (3, 0, 0)]
)
def test_at_an_integer_the_derivative_is_from_the_right(x, sample, slope, device):
    row = torch.tensor([1.0, 2.0, 4.0], device=device).view(1, 1, 3, 1).expand(1, 1, 3, 8)
    offset = torch.tensor([x, 0.0], device=device).repeat(1, 1, 3, 1, 1, 1).requires_grad_()
    out = matchops.deform2d(row, offset, row[..., :1, None] ** 0, 1)[0, 0, 0, 0]
    assert out.item() == sample
    assert torch.autograd.grad(out, offset)[0][0, 0, 0].flatten().tolist()[0] == slope


def test_a_batch_gives_what_each_image_does_alone(device):
    inputs = DEFORM2D.inputs(CASES["batch8_7x7"], device)
    grad = torch.randn_like(inputs[0])
    alone = [
        value_and_grads(matchops.deform2d, [t[i, None] for t in inputs], grad[i, None])
        for i in range(8)
    ]
    expected = [torch.cat(results) for results in zip(*alone, strict=True)]
    assert_all_close(value_and_grads(matchops.deform2d, inputs, grad), expected)


def test_fractions_survive_far_from_the_origin(device):
    value, offset, weight = DEFORM2D.inputs(case(1, 1, 8, 2, 70_000), device)
    check(DEFORM2D, [value, 1e-3 * offset, weight], {})


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["value", "weight", "grad"])
def test_non_finite_numbers_reach_only_what_they_touch(where, bad, dtype, device):
    value, offset, weight = DEFORM2D.inputs(WIDE, device, dtype)
    offset = offset.round() + 0.25  # a share of zero times infinity may be either 0 or NaN
    tensors = {"value": value, "weight": weight, "grad": torch.randn_like(value)}
    tensors[where][0, 17, 20].view(-1)[3] = bad
    check_non_finite(DEFORM2D, [value, offset, weight], {}, tensors["grad"])


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_whole_images_keep_non_finite_numbers_in_their_place(dtype):
    """The first and the last cell lie beside the zeros that stand for the cells outside."""
    value, offset, weight = DEFORM2D.inputs(spread(WHOLE, 15), "cpu")
    offset = outliers(offset.round() + 0.25)
    value[:, 0, 0], value[:, -1, -1], weight[0, 17, 20] = torch.inf, torch.nan, torch.inf
    inputs = [tensor.to("cuda", dtype) for tensor in (value, offset, weight)]
    with native.limits(multiprocessors=1):
        check_non_finite(DEFORM2D, inputs, {}, torch.randn_like(inputs[0]))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
def test_a_captured_graph_follows_offsets_that_scatter_and_gather_again(dtype):
    value, offset, weight = DEFORM2D.inputs(WHOLE, "cuda", dtype)
    packed, graph = pack(offset, weight, 5), torch.cuda.CUDAGraph()
    with native.limits(multiprocessors=1):
        packed_function(WHOLE)(value, packed)
        with torch.cuda.graph(graph):
            out = packed_function(WHOLE)(value, packed)
    for pixels in 16, 1, 32:
        packed.copy_(pack(pixels * offset, weight, 5))
        graph.replay()
        exact = value.double(), pixels * offset.double(), weight.double()
        assert_close(out, matchops.reference.deform2d(*exact))


@pytest.mark.tracing
@pytest.mark.parametrize("name", ["strided", "uneven_padding"])
def test_compiled_output_is_smaller_than_the_input(name, device):
    function, inputs = DEFORM2D.bound(CASES[name]), DEFORM2D.inputs(CASES[name], device)

    def model(*tensors):
        return function(*tensors).tanh()

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True)
    assert_all_close(value_and_grads(compiled, inputs), value_and_grads(model, inputs))


def pack(offset, weight, padding):
    packed = torch.cat([offset.flatten(4), weight], 4).flatten(3)
    return pad(packed, (0, padding), value=torch.nan)


def packed_function(case):
    defaults = {"kernel_size": 3, **matchops.deform2d.__kwdefaults__}
    options = parse_options(**defaults | case.options)
    return lambda value, offset_mask: deform2d_packed(value, offset_mask, case.size[1], options)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("padding", [0, 5, 70])
@pytest.mark.parametrize("name", ["channels3", "channels32", "kernel5", "softmax", "no_center"])
def test_packed_matches_reference(name, padding, dtype, device):
    value, offset, weight = inputs = DEFORM2D.inputs(CASES[name], device, dtype)
    grad = torch.randn_like(value)
    out, grad_value, *points = value_and_grads(
        lambda *tensors: matchops.reference.deform2d(*tensors, **CASES[name].options),
        [tensor.double() for tensor in inputs],
        grad,
    )
    with deterministic():
        function = packed_function(CASES[name])
        actual = value_and_grads(function, [value, pack(offset, weight, padding)], grad)
    assert_all_close(actual, [out, grad_value, pack(*points, padding).nan_to_num()])
    assert not actual[2][..., actual[2].shape[3] - padding :].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_layouts(layout, device):
    value, offset, weight = DEFORM2D.inputs(PLAIN, device)
    packed, function = LAYOUTS[layout](pack(offset, weight, 4)), packed_function(PLAIN)
    expected = value_and_grads(function, [value, packed.contiguous()])
    assert_all_close(value_and_grads(function, [value, packed]), expected)


def test_packed_points_and_views_of_them_are_not_copied(device, monkeypatch):
    value, offset, weight = DEFORM2D.inputs(PLAIN, device)
    packed, seen, run = pack(offset, weight, 4), [], native.run

    def spy(kernel, like, tensors, options):
        seen.append([None if t is None else t.data_ptr() for t in tensors])
        run(kernel, like, tensors, options)

    monkeypatch.setattr(native, "run", spy)
    groups = packed[..., :-4].unflatten(3, (4, 27))
    with deterministic():  # in which no launch is replayed
        grad = value_and_grads(packed_function(PLAIN), [value, packed])[2]
        matchops.deform2d(value, groups[..., :18].unflatten(4, (9, 2)), groups[..., 18:])
    assert [pointers[1] for pointers in seen] == [packed.data_ptr()] * 3
    assert seen[1][5] == grad.data_ptr()
    assert seen[2][2] == groups[..., 18:].data_ptr()


@pytest.mark.tracing
def test_packed_opcheck(device):
    tiny = replace(DEFORM2D.tiny, adjust=lambda v, o, w: (v, pack(o, w, 3).nan_to_num()))
    with Calls() as seen:
        value_and_grads(packed_function(tiny), DEFORM2D.inputs(tiny, device))
    assert len(seen.calls) == 2
    for (op, args), needed in zip(seen.calls, (True, False), strict=True):
        args = [a.detach().requires_grad_(needed) if torch.is_tensor(a) else a for a in args]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_packed_ops_check_their_arguments(device):
    value, offset, weight = DEFORM2D.inputs(PLAIN, device)
    with Calls() as seen:
        value_and_grads(packed_function(PLAIN), [value, pack(offset, weight, 0)])
    for op, args in seen.calls:
        for index, arg in enumerate(args):
            spoiled = [0, -4, 3, 8] if type(arg) is int else []
            if torch.is_tensor(arg):
                spoiled = [arg[1:], arg[..., 1:], arg[0], arg.double(), arg.to("meta")]
            for bad in spoiled:
                with pytest.raises((ValueError, TypeError), match=r"^\w+: \w+ must "):
                    op(*args[:index], bad, *args[index + 1 :])
