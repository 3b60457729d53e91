"""A pyramid's levels, and the totals into which its lookups add their gradients."""

import weakref
from itertools import cycle
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import avg_pool2d
from torch.utils.checkpoint import checkpoint

import matchops
from matchops._runtime import native, private
from matchops.functions import _pyramid

from .helpers import (
    DTYPES,
    LAYOUTS,
    Calls,
    assert_all_close,
    assert_all_equal,
    assert_close,
    deterministic,
    name_of,
    value_and_grads,
)
from .specs.lookup import PYRAMID, look

levels_op, levels_backward_op = (
    torch.ops.matchops.pyramid_levels.default,
    torch.ops.matchops.pyramid_levels_backward.default,
)


def pooled(level, levels):
    found = [level]
    while len(found) < levels and min(found[-1].shape[2:]) > 1:
        found.append(avg_pool2d(found[-1], 2))
    return torch.cat([level.flatten(2) for level in found], 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(
    ("shape", "levels"),
    [
        ((2, 3, 1, 1), 4),
        ((2, 17, 9, 15), 1),
        ((3, 33, 23, 17), 4),
        ((2, 1, 3, 70), 4),
        ((2, 5, 47, 63), 5),
        ((1, 2, 271, 301), 16),
    ],
)
def test_each_level_matches_reference(shape, levels, dtype, device):
    second = torch.randn(shape, device=device).to(dtype)
    sizes = [(shape[2] >> level) * (shape[3] >> level) for level in range(levels)]
    with deterministic():
        cells, grad = value_and_grads(lambda t: levels_op(t, levels), [second])
    expected = value_and_grads(lambda t: pooled(t, levels), [second.double()])
    for ours, exact in zip(cells.split(sizes, 2), expected[0].split(sizes, 2), strict=True):
        assert_close(ours, exact)
    assert_close(grad, expected[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_levels_in_all_layouts(layout, device):
    second, grad = torch.randn(2, 6, 17, 19, device=device), torch.randn(2, 6, 416, device=device)
    second, grad = LAYOUTS[layout](second), LAYOUTS[layout](grad)
    actual = value_and_grads(lambda t: levels_op(t, 5), [second], grad)
    assert_all_close(actual, value_and_grads(lambda t: pooled(t, 5), [second.double()], grad))


def test_a_dropped_row_that_is_not_finite_stays_in_its_level(device):
    second = torch.randn(1, 2, 9, 9, device=device)
    second[..., 8, :] = second[..., 8] = torch.nan
    assert levels_op(second, 4)[..., 81:].isfinite().all()


@pytest.mark.tracing
def test_opcheck_of_the_levels(device):
    second = torch.randn(2, 3, 5, 7, device=device, requires_grad=True)
    cells = torch.randn(2, 3, 42, device=device)
    for op, args in (levels_op, (second, 3)), (levels_backward_op, (cells, [5, 7], 3)):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (levels_op, (torch.ones(2, 3, 4), 1), r"second must have shape \[B, C, H, W\]"),
        (levels_op, (torch.ones(1, 1, 4, 4).long(), 1), "second must be float64, "),
        (levels_op, (torch.ones(1, 1, 4, 4), 17), "levels must be from 1 to 16, got 17"),
        (levels_op, (torch.ones(()).expand(1, 1, 2**14, 2**13), 1), r"C and H \* W must be at"),
        (levels_backward_op, (torch.ones(1, 1, 19), [4, 4], 2), "grad must have 20 cells, got 19"),
        (levels_backward_op, (torch.ones(1, 1, 16), [-4, -4], 1), "size must be from 0 to"),
        (levels_backward_op, (torch.ones(1, 1, 16), [4, 4], 0), "levels must be from 1 to 16"),
    ],
)
def test_the_levels_check_their_arguments(op, args, message):
    with pytest.raises((ValueError, TypeError), match=rf"^pyramid_levels\w*: {message}"):
        op(*args)


def test_second_is_not_kept(device):
    first, leaf, coords = PYRAMID.inputs(look(2, 8, 9, 10), device)
    second = leaf.requires_grad_() * 1
    pyramid = matchops.CorrelationPyramid(first, second)
    expected = torch.autograd.grad(pyramid(coords).sum(), leaf, retain_graph=True)
    second.detach().zero_()
    assert_all_equal(torch.autograd.grad(pyramid(coords).sum(), leaf), expected)


def lookups(module, second_of=lambda pyramid, coords: pyramid(coords)):
    """Three of them, of which the second can be wrapped."""

    def function(first, second, coords):
        pyramid = module.CorrelationPyramid(first, second, 2, 1)
        return pyramid(coords) + second_of(pyramid, coords + 0.5) - pyramid(coords - 1.5)

    return function


def exact(inputs):
    return value_and_grads(lookups(matchops.reference), [tensor.double() for tensor in inputs])


@pytest.fixture
def inputs(device):
    return PYRAMID.inputs(look(2, 12, 9, 10), device)


def test_a_pyramid_prepares_once(inputs):
    with Calls() as seen:
        assert_all_close(value_and_grads(lookups(matchops), inputs), exact(inputs), 1e-4)
    assert len(seen.calls) == 6
    assert len({(args[0].data_ptr(), args[1].data_ptr()) for _, args in seen.calls[:3]}) == 1


@pytest.mark.parametrize("limits", [{}, {"cuda_arch": 75}, {"indices": 500}], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("channels", [0, 1, 5, 64, 136, 139])
def test_total_matches_reference(channels, dtype, layout, limits, device):
    *maps, coords = PYRAMID.inputs(look(2, channels, 9, 10, 13, 7), device)
    inputs = [LAYOUTS[layout](t.to(dtype)) for t in maps]
    inputs.append(coords.to(torch.promote_types(dtype, torch.float32)))
    with native.limits(**limits):
        with deterministic():
            actual = value_and_grads(lookups(matchops), inputs)
        assert_all_close(actual, exact(inputs), PYRAMID.tolerance[dtype])
        for _ in "recorded", "replayed":
            assert_all_equal(value_and_grads(lookups(matchops), inputs), actual)


needs_accumulators = pytest.mark.skipif(
    not private.backward_pass, reason="needs torch's private names"
)


@needs_accumulators
def test_lookups_share_one_gradient_for_each_map(inputs):
    with patch.object(_pyramid, "_add_up", wraps=_pyramid._add_up) as add_up:
        value_and_grads(lookups(matchops), inputs)
    adding = [call.args[-1] for call in add_up.call_args_list]
    assert adding == ([False] if inputs[0].is_cuda else [False, True, True])


@pytest.mark.parametrize("field", ["smooth", "colliding", "outliers"])
@pytest.mark.parametrize("learned", [(0, 1), (0,), (1,)], ids=str)
def test_more_lookups_than_one_launch_takes(learned, field, device):
    """Their gradients have every layout, and the taps both orders."""
    *maps, coords = PYRAMID.inputs(look(1, 8, 35, 37, field=field), device)
    steps = [coords + torch.randn_like(coords) for _ in range(30)]
    grads = [torch.randn(1, 18, 35, 37, device=device) for _ in steps]
    grads = [arrange(grad) for arrange, grad in zip(cycle(LAYOUTS.values()), grads)]
    found = []
    for module, dtype in (matchops, torch.float32), (matchops.reference, torch.float64):
        leaves = [t.to(dtype).detach().requires_grad_(i in learned) for i, t in enumerate(maps)]
        pyramid = module.CorrelationPyramid(*leaves, 2, 1)
        volumes = [pyramid(step.to(dtype)) for step in steps]
        if module is matchops:
            turned = _pyramid.look_up(pyramid, steps[0], True, False).unflatten(1, (2, 3, 3))
            volumes[0] = turned.transpose(2, 3).flatten(1, 3)
        found.append(torch.autograd.grad(volumes, [leaves[i] for i in learned], grads))
    assert_all_close(*found, 1e-4)


def watched(pyramid, coords):
    with Calls():
        return pyramid(coords)


WRAPPERS = {
    "checkpoint": lambda *args: checkpoint(*args, use_reentrant=False),
    "watched": watched,
    "compiled": pytest.param(
        lambda *args: torch.compile(lambda f, at: f(at), backend="aot_eager")(*args),
        marks=pytest.mark.tracing,
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_one_lookup_goes_another_way(wrapper, inputs):
    assert_all_close(value_and_grads(lookups(matchops, wrapper), inputs), exact(inputs), 1e-4)


def gradients_by_backward(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    function(*leaves).sum().backward()
    return [leaf.grad for leaf in leaves]


def test_a_backward_pass_within_another(inputs):
    nested = lookups(matchops, lambda *args: checkpoint(*args, use_reentrant=True))
    expected = gradients_by_backward(lookups(matchops), inputs)
    assert_all_close(gradients_by_backward(nested, inputs), expected)


@pytest.mark.tracing
def test_compiled_autograd(inputs):
    expected = gradients_by_backward(lookups(matchops), inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert_all_close(gradients_by_backward(lookups(matchops), inputs), expected)


def test_each_backward_pass_starts_from_zero(inputs):
    leaves = [tensor.requires_grad_() for tensor in inputs]
    expected = gradients_by_backward(lookups(matchops), inputs)
    loss = lookups(matchops)(*leaves).sum()
    found = [
        torch.autograd.grad(loss, leaves[begin:end], retain_graph=True, create_graph=graph)
        for begin, end, graph in [(2, 3, False), (0, 1, False), (0, 3, True), *[(0, 3, False)] * 2]
    ]
    assert_all_close([*found[0], *found[1]], [expected[2], expected[0]])
    for grads in found[2:]:
        assert_all_close(grads, expected)


def test_a_failed_pass_leaves_nothing_to_the_next(inputs):
    expected = gradients_by_backward(lookups(matchops), inputs)
    hooks = []

    def failing(pyramid, coords):
        volume = pyramid(coords)
        hooks.append(volume.register_hook(lambda _: 1 / 0))
        return volume

    loss = lookups(matchops, failing)(*(tensor.requires_grad_() for tensor in inputs)).sum()
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(loss, inputs, retain_graph=True)
    hooks[0].remove()
    assert_all_equal(torch.autograd.grad(loss, inputs), expected)


@needs_accumulators
def test_no_total_outlives_its_pass(inputs):
    made, add_up = [], _pyramid._add_up

    def noted(maps, sums, waiting, *options):
        made.extend(map(weakref.ref, (*sums, *waiting)))
        add_up(maps, sums, waiting, *options)

    loss = lookups(matchops)(*(tensor.requires_grad_() for tensor in inputs)).sum()
    # A GPU's autograd thread may hold a pass's results for a moment after the pass has returned.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, patch.object(_pyramid, "_add_up", noted):
        torch.autograd.grad(loss, inputs[:2], retain_graph=True)
    assert made
    assert all(grad() is None for grad in made)


@pytest.mark.cuda
def test_a_lookup_on_another_stream():
    inputs, side = PYRAMID.inputs(look(2, 12, 9, 10), "cuda"), torch.cuda.Stream()

    def aside(pyramid, coords):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            volume = pyramid(coords)
            late = volume * 1
            volume.register_hook(lambda _: torch.cuda._sleep(50_000_000))
        torch.cuda.current_stream().wait_stream(side)
        return late

    assert_all_close(value_and_grads(lookups(matchops, aside), inputs), exact(inputs), 1e-4)
