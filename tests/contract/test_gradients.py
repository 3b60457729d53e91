"""Every input gets its gradient, to any order, and none is computed for nothing."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from ..helpers import Calls, assert_all_close, assert_close, value_and_grads
from ..specs import each_spec_that

each_spec = each_spec_that(lambda spec: spec.differentiable)
each_twice = each_spec_that(lambda spec: spec.twice_differentiable)


def tiny_leaves(spec, device):
    return [t.requires_grad_() for t in spec.inputs(spec.tiny, device, torch.float64)]


@each_spec_that(lambda spec: spec.differentiable and spec.true_gradient)
def test_gradcheck(spec, device):
    noise = 0 if spec.always_repeatable else 1e-13
    leaves = tiny_leaves(spec, device)
    assert gradcheck(spec.bound(spec.tiny), leaves, nondet_tol=noise, check_batched_grad=True)


@each_spec_that(lambda spec: spec.differentiable and not spec.twice_differentiable)
def test_a_missing_second_derivative_raises(spec, device):
    leaves = tiny_leaves(spec, device)
    for grad in torch.autograd.grad(
        spec.bound(spec.tiny)(*leaves).sum(), leaves, create_graph=True
    ):
        with pytest.raises(NotImplementedError, match=f"^{spec} has no second .* Use "):
            grad.square().sum().backward(retain_graph=True)


@each_twice
def test_gradgradcheck(spec, device):
    # On a GPU the plain form's backward pass adds with atomics.
    noise, leaves = 0 if device == "cpu" else 1e-12, tiny_leaves(spec, device)
    function = spec.bound(spec.tiny)
    assert gradgradcheck(
        function, leaves, nondet_tol=noise, check_fwd_over_rev=True, fast_mode=True
    )


@each_twice
def test_third_derivatives(spec, device):
    leaves = tiny_leaves(spec, device)

    def derivatives(function):
        found = [function(*leaves)]
        for _ in range(3):
            loss = sum(t.sin().sum() for t in found)
            found = torch.autograd.grad(loss, leaves, create_graph=True)
        return found

    expected = derivatives(spec.plain(spec.tiny, leaves))
    assert_all_close(derivatives(spec.bound(spec.tiny)), expected, 1e-9)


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
        # A pyramid may have made one of its op's tensors from two inputs.
        tensors = list(filter(torch.is_tensor, seen.calls[0][1]))
        joined = len(inputs) - len(tensors)
        shape = tensors[max(index - joined, 0)].shape if spec.composite else leaf.shape
        # The gradient of a bias is torch's sum.
        assert shapes == [shape] * (leaf.ndim > 1) * (1 if spec.true_gradient else 2)
        assert_close(leaf.requires_grad_(False).grad, expected[index])
