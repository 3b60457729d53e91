"""Every input gets its gradient, to any order, and none is computed for nothing."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from ..helpers import Calls, assert_all_close, assert_close, value_and_grads
from ..specs import each_spec_that

each_spec = each_spec_that(lambda spec: spec.differentiable)
each_twice = each_spec_that(lambda spec: spec.twice_differentiable)


def tiny_leaves(spec, device):
    return [t.requires_grad_() for t in spec.inputs(spec.tiny, device, torch.float64)]


@each_spec_that(lambda spec: spec.differentiable and spec.true_gradient)
def test_gradcheck(spec, device):
    noise = 0 if spec.always_repeatable else 1e-13
    assert gradcheck(spec.bound(spec.tiny), tiny_leaves(spec, device), nondet_tol=noise)


@each_spec_that(lambda spec: spec.differentiable and not spec.twice_differentiable)
def test_a_missing_second_derivative_raises(spec, device):
    leaves = tiny_leaves(spec, device)
    for grad in torch.autograd.grad(
        spec.bound(spec.tiny)(*leaves).sum(), leaves, create_graph=True
    ):
        with pytest.raises(NotImplementedError, match="cannot be differentiated again"):
            grad.square().sum().backward(retain_graph=True)


@each_twice
def test_gradgradcheck(spec, device):
    assert gradgradcheck(spec.bound(spec.tiny), tiny_leaves(spec, device))


@each_twice
def test_third_derivatives(spec, device):
    leaves = tiny_leaves(spec, device)

    def derivatives(function):
        found = [function(*leaves, **spec.tiny.options)]
        for _ in range(3):
            loss = sum(t.sin().sum() for t in found)
            found = torch.autograd.grad(loss, leaves, create_graph=True)
        return found

    assert_all_close(derivatives(spec.function), derivatives(spec.reference))


@each_spec
def test_only_needed_gradients_are_computed(spec, device):
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, device)
    grad = torch.randn_like(function(*inputs))
    expected = value_and_grads(function, inputs, grad)[1:]
    for index, leaf in enumerate(inputs):
        with Calls() as seen:
            function(*inputs[:index], leaf.requires_grad_(), *inputs[index + 1 :]).backward(grad)
        # Where the gradient holds a matching constant, forward has computed it too.
        first = len(seen.calls[0][0]._schema.returns) if spec.true_gradient else 1
        shapes = [t.shape for t in seen.results[first:] if t.numel()]
        shape = seen.calls[0][1][index].shape if spec.composite else leaf.shape
        assert shapes == [shape] * (1 if spec.true_gradient else 2)
        assert_close(leaf.requires_grad_(False).grad, expected[index])


@each_spec
def test_forward_mode_and_torch_func_raise(spec, device):
    function = spec.bound(spec.tiny)
    first, *others = spec.inputs(spec.tiny, device)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        function(forward_ad.make_dual(first, first.clone()), *others)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: function(x, *others).sum())(first)
