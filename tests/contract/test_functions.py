"""Each differentiable operator's public ``autograd.Function``."""

import inspect

import pytest
import torch

import matchops
from matchops import functions

from ..helpers import Wrapper, assert_all_close, assert_close, value_and_grads
from ..specs import SPECS, each_spec_that

each_spec = each_spec_that(lambda spec: spec.differentiable)
CLASSES = {name.lower(): getattr(functions, name) for name in functions.__all__}


def class_of(spec):
    return CLASSES[spec.name.replace("_", "").lower() + "function"]


def applied(spec, function):
    """``function.apply`` on the tiny case, with every argument given by position."""
    signature = inspect.signature(function.apply)

    def by_position(*args, **options):
        bound = signature.bind(*args, **options)
        bound.apply_defaults()
        return function.apply(*bound.args)

    adapted = by_position if spec.composite else spec.adapt(by_position)
    return lambda *tensors: adapted(*tensors, **spec.tiny.options)


def test_every_class_has_an_operator():
    assert {class_of(spec) for spec in SPECS if spec.differentiable} == set(CLASSES.values())


@each_spec
def test_apply_is_the_function(spec, device):
    function = class_of(spec)
    assert issubclass(function, torch.autograd.Function)
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (function.apply, getattr(matchops, spec.name))
    )
    if spec.composite:  # whose last tensor goes to the call, and not to the constructor
        del ours[spec.positions[0]]
    assert ours == theirs
    inputs = spec.inputs(spec.tiny, device)
    actual = value_and_grads(applied(spec, function), inputs)
    assert_all_close(actual, value_and_grads(spec.bound(spec.tiny), inputs))


@pytest.mark.tracing
@each_spec
def test_apply_exports_with_its_gradients(spec):
    torch._dynamo.reset()
    function, inputs = class_of(spec), spec.inputs(spec.tiny, "cpu")

    def apply(*args, **options):
        return function.apply(*args, **options)

    adapted = apply if spec.composite else spec.adapt(apply)
    model = Wrapper(lambda *tensors: adapted(*tensors, **spec.tiny.options))
    exported = torch.export.export(model, tuple(inputs), strict=True).module()
    assert_all_close(value_and_grads(exported, inputs), value_and_grads(model, inputs))


@each_spec
def test_a_subclass_may_override_backward(spec, device):
    function, inputs = class_of(spec), spec.inputs(spec.tiny, device)

    class Reversed(function):
        @staticmethod
        def backward(ctx, grad, *others):
            return function.backward(ctx, -grad, *others)

    out, *grads = value_and_grads(applied(spec, function), inputs)
    expected, subclass = [out, *(-grad for grad in grads)], applied(spec, Reversed)
    assert_all_close(value_and_grads(subclass, inputs), expected)
    mapped = value_and_grads(lambda *t: torch.vmap(subclass)(*(x[None] for x in t))[0], inputs)
    assert_all_close(mapped, expected)
    with torch.autocast(device, torch.bfloat16):
        assert_close(subclass(*inputs), spec.bound(spec.tiny)(*inputs))
