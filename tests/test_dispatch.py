"""A plain eager call skips torch's dispatcher. Everything that watches or wraps one must not."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import matchops

from .helpers import assert_all_equal, value_and_grads


def function(a, b):
    return matchops.correlation(a, b, 3, scale=0.5)


def op(a, b):
    return torch.ops.matchops.correlation(a, b, 3, 1, 1, 0, 1, 1, 0.5)


@pytest.fixture
def inputs():
    return list(torch.randn(2, 2, 3, 5, 6))


def test_the_op_is_the_function(inputs):
    assert_all_equal(value_and_grads(op, inputs), value_and_grads(function, inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_recorded_without_grad(mode, inputs):
    with mode():
        assert not function(*(tensor.requires_grad_() for tensor in inputs)).requires_grad


def test_inference_mode_records_nothing_even_with_grad_enabled(inputs):
    inputs[0].requires_grad_()
    with torch.inference_mode(), torch.enable_grad():
        assert function(*inputs).grad_fn is None


def test_lazy_negation(inputs):
    assert torch.equal(function(inputs[0]._neg_view(), inputs[1]), -function(*inputs))


def test_meta_and_fake_tensors(inputs):
    assert function(*(tensor.to("meta") for tensor in inputs)).shape == (2, 9, 5, 6)
    with FakeTensorMode():
        assert function(*torch.empty(2, 2, 3, 5, 6)).shape == (2, 9, 5, 6)


def test_subclasses_and_function_modes(inputs):
    class Tagged(torch.Tensor):
        pass

    class Seen(TorchFunctionMode, list):
        def __torch_function__(self, called, types, args=(), kwargs=None):
            self.append(called)
            return called(*args, **kwargs or {})

    assert type(function(inputs[0].as_subclass(Tagged), inputs[1])) is Tagged
    with Seen() as seen:
        function(*inputs)
    assert seen.count(torch.ops.matchops.correlation.default) == 1


def test_profiler(inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        value_and_grads(function, inputs)
    names = {event.name for event in profile.events()}
    assert {"matchops::correlation", "matchops::correlation_backward"} <= names


def test_symbolic_trace(inputs):
    traced = torch.fx.symbolic_trace(function)
    assert_all_equal(value_and_grads(traced, inputs), value_and_grads(function, inputs))


def test_activation_checkpointing(inputs):
    actual = value_and_grads(lambda *args: checkpoint(function, *args, use_reentrant=False), inputs)
    assert_all_equal(actual, value_and_grads(function, inputs))
