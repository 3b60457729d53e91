"""torch.func and forward mode give what they give for the reference."""

from unittest.mock import patch

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import matchops
from matchops._runtime import native, plain_form, private

from ..helpers import Calls, assert_all_close, assert_close, value_and_grads
from ..specs import each_spec, each_spec_that

each_differentiable = each_spec_that(lambda spec: spec.differentiable)
each_twice = each_spec_that(lambda spec: spec.twice_differentiable)
needs_transforms_key = pytest.mark.skipif(
    not private.TRANSFORMS_KEY, reason="needs torch's private names"
)


def tiny(spec, device):
    """The function, its reference, and inputs in float64."""
    inputs = tuple(spec.inputs(spec.tiny, device, torch.float64))
    return spec.bound(spec.tiny), spec.plain(spec.tiny, inputs), inputs


def loss_of(function):
    return lambda *tensors: function(*tensors).sin().sum()


def no_plain_form():
    return patch.object(plain_form, "evaluate", side_effect=AssertionError)


@each_differentiable
def test_reverse_mode_stays_on_the_kernels(spec, device):
    function, reference, inputs = tiny(spec, device)
    every = tuple(range(len(inputs)))
    with no_plain_form():
        grads = func.grad(loss_of(function), every)(*inputs)
        jacobians = func.jacrev(function, every)(*inputs)
    assert_all_close(grads, func.grad(loss_of(reference), every)(*inputs))
    assert_all_close(jacobians, func.jacrev(reference, every)(*inputs))


@each_differentiable
def test_forward_mode(spec, device):
    function, _, inputs = tiny(spec, device)
    every, tangents = tuple(range(len(inputs))), tuple(map(torch.randn_like, inputs))
    jacobians = func.jacrev(function, every)(*inputs)
    assert_all_close(func.jacfwd(function, every)(*inputs), jacobians)
    terms = [torch.tensordot(*pair, pair[1].ndim) for pair in zip(jacobians, tangents, strict=True)]
    assert_close(func.jvp(function, inputs, tangents)[1], sum(terms))
    for index, term in enumerate(terms):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(inputs[index], tangents[index])
            out = function(*inputs[:index], dual, *inputs[index + 1 :])
            assert_close(forward_ad.unpack_dual(out).tangent, term)


@each_spec_that(lambda spec: not spec.clouds)
def test_derivatives_for_features_stay_on_the_kernels(spec, device):
    function, reference, (features, *others) = tiny(spec, device)

    def derivatives(function):
        loss = loss_of(lambda features: function(features, *others))
        return func.jvp(func.grad(loss), (features,), (features.cos(),))

    expected = derivatives(reference)
    with no_plain_form():
        assert_all_close(derivatives(function), expected)


@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd], ids=["rev", "fwd"])
@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd], ids=["rev", "fwd"])
@each_twice
def test_hessians(spec, outer, inner, device):
    """Along one direction of each input, which gives every block of the whole matrix a number."""
    function, reference, inputs = tiny(spec, device)
    directions = [torch.randn_like(tensor) for tensor in inputs]

    def along(function):
        def moved(steps):
            return function(*(t + s * d for t, s, d in zip(inputs, steps, directions, strict=True)))

        return loss_of(moved)

    steps = inputs[0].new_zeros(len(inputs))
    expected = torch.autograd.functional.hessian(along(reference), steps)
    assert_close(outer(inner(along(function)))(steps), expected, 1e-9)


@pytest.mark.parametrize("half", [False, True])
@each_twice
def test_a_gradient_penalty_under_autocast(spec, half, device):
    def penalty(function, inputs):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.autocast(device, torch.bfloat16, enabled=half):
            out = function(*leaves)
        grads = torch.autograd.grad(out.double().square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    inputs = [tensor.float() for tensor in spec.inputs(spec.typical, device, torch.bfloat16)]
    expected = penalty(spec.plain(spec.typical, inputs), [tensor.double() for tensor in inputs])
    assert_all_close(penalty(spec.bound(spec.typical), inputs), expected, 3e-2 if half else 1e-3)


@each_spec
def test_vmap_is_one_call(spec, device):
    function = spec.bound(spec.tiny)
    samples = [spec.inputs(spec.tiny, device) for _ in range(3)]
    stacked = [torch.stack(tensors, 1) for tensors in zip(*samples, strict=True)]
    with Calls() as seen:
        out = torch.vmap(function, 1)(*stacked)
    assert len(seen.calls) == 1
    assert_close(out, torch.stack([function(*sample) for sample in samples]))
    for index, tensors in enumerate(stacked):

        def of_one(tensor, index=index):
            return function(*samples[0][:index], tensor, *samples[0][index + 1 :])

        actual = value_and_grads(torch.vmap(of_one, 1), [tensors])
        looped = value_and_grads(lambda t: torch.stack([*map(of_one, t.unbind(1))]), [tensors])
        assert_all_close(actual, looped)


@each_differentiable
def test_gradients_of_each_sample(spec, device):
    function, _, inputs = tiny(spec, device)
    every = tuple(range(len(inputs)))
    dims = tuple(None if index in spec.unbatched else 0 for index in every)

    def of_one(*sample):
        return function(
            *(t if dim is None else t[None] for t, dim in zip(sample, dims, strict=True))
        )

    grads = torch.vmap(func.grad(loss_of(of_one), every), dims)(*inputs)
    grads = [grad.sum(0) if dim is None else grad for grad, dim in zip(grads, dims, strict=True)]
    assert_all_close(grads, func.grad(loss_of(function), every)(*inputs))


@needs_transforms_key
@each_spec
def test_functionalize(spec, device):
    function, _, inputs = tiny(spec, device)
    assert_close(func.functionalize(function)(*inputs), function(*inputs))


@needs_transforms_key
@pytest.mark.tracing
@each_differentiable
def test_transforms_compile(spec, device):
    torch._dynamo.reset()
    function, _, inputs = tiny(spec, device)
    stacked = [torch.stack([tensor, 0.9 * tensor]) for tensor in inputs]
    transformed = torch.vmap(func.grad(loss_of(function)))
    compiled = torch.compile(transformed, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*stacked), transformed(*stacked))


def test_the_jacobian_of_nearest():
    x, y = torch.zeros(1, 1, 3), torch.tensor([[[1.0, 2, 3]]])
    assert func.jacrev(lambda x: matchops.nearest(x, y)[0])(x).flatten().tolist() == [-2, -4, -6]


@pytest.mark.parametrize("name", ["chamfer", "emd"])
def test_second_derivatives_are_zero_between_coincident_points_and_for_padding(name, device):
    x = torch.rand(2, 5, 3, device=device)
    x[1, 3:] = torch.nan
    lengths = {"lengths": [5, 3]} if name == "emd" else {"x_lengths": [5, 3], "y_lengths": [5, 3]}
    distance = getattr(matchops, name)
    assert not func.hessian(lambda y: distance(x, y, squared=False, **lengths).sum())(x).any()


def test_vmap_folds_lengths_but_not_level_shapes(device):
    x, y = torch.randn(2, 3, 2, 6, 3, device=device)
    lengths = torch.tensor([[1, 6], [4, 2], [3, 3]])

    def chamfer(x, y, lengths):
        return matchops.chamfer(x, y, x_lengths=lengths, y_lengths=[5, 4])

    assert_all_close(torch.vmap(chamfer)(x, y, lengths), list(map(chamfer, x, y, lengths)))

    values, shapes = torch.randn(2, 1, 6, 1, 4, device=device), torch.tensor([[[2, 3]], [[3, 2]]])
    points = torch.rand(1, 3, 1, 1, 2, 2, device=device), torch.rand(1, 3, 1, 1, 2, device=device)

    def attend(value, shapes):
        return matchops.deform_attention(value, shapes, *points)

    expected = [attend(value, shapes[0]) for value in values]
    assert_all_close(torch.vmap(attend, (0, None))(values, shapes[0]), expected)
    with native.strategies() as ran, pytest.raises(ValueError, match="level_shapes must not vary"):
        torch.vmap(attend)(values, shapes)
    assert not ran
