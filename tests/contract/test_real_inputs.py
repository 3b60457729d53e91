"""Inputs that noise does not stand for: smooth, not finite, changed later, or from NumPy."""

import math

import numpy as np
import pytest
import torch

from ..helpers import (
    DTYPES,
    LAYOUTS,
    assert_all_equal,
    assert_close,
    name_of,
    value_and_grads,
)
from ..specs import SPECS, each_spec, each_spec_that


def exact_results(spec, inputs, options, grad, dtype=torch.float64):
    reference = spec.oracle(*inputs, **options) if spec.oracle else spec.reference
    return value_and_grads(lambda *t: reference(*t, **options), [t.to(dtype) for t in inputs], grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec
def test_smooth_fields_with_a_large_mean(spec, layout, dtype, device):
    """The gradient of a position is then a small difference of large numbers."""
    wide, options = torch.promote_types(dtype, torch.float32), spec.smooth.options
    inputs = [
        LAYOUTS[layout](tensor.to(wide if index in spec.positions else dtype))
        for index, tensor in enumerate(spec.inputs(spec.smooth, device, torch.float64))
    ]
    function = spec.bound(spec.smooth)
    grad = torch.randn_like(function(*inputs))
    actual = value_and_grads(function, inputs, grad)
    expected = exact_results(spec, inputs, options, grad)
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        tolerance = max(spec.tolerance[a.dtype], spec.tolerance[actual[0].dtype])
        assert_close(a, e, tolerance, f"result {index}")


# Those of spec.typical's tensors that may be bad by themselves, and -1 for the result's gradient.
PLACES = [
    pytest.param(spec, place, id=f"{spec}-{place}")
    for spec in SPECS
    if spec.differentiable
    for place in range(-1, 0 if spec.clouds else len(spec.shapes(spec.typical)))
]


def with_one(tensors, place, value):
    changed = [tensor.clone() for tensor in tensors]
    shape = changed[place].shape
    changed[place][tuple(size // 2 for size in shape)] = value
    return changed


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("spec", "place"), PLACES)
def test_a_non_finite_number_reaches_only_what_depends_on_it(spec, place, value, dtype, device):
    function, options = spec.bound(spec.typical), spec.typical.options
    inputs = spec.inputs(spec.typical, device, dtype)
    tensors = [*inputs, torch.randn_like(function(*inputs))]

    def exact_with(number):
        *inputs, grad = with_one(tensors, place, number)
        return exact_results(spec, inputs, options, grad)

    *inputs, grad = with_one(tensors, place, value)
    actual = value_and_grads(function, inputs, grad)
    results = zip(actual, exact_with(value), exact_with(0.3), exact_with(0.7), strict=True)
    for a, e, one, another in results:
        finite = e.isfinite()
        assert_close(
            a[finite], e[finite], spec.tolerance[actual[0].dtype if spec.composite else a.dtype]
        )
        if math.isnan(value):
            assert a[~finite & ((one - another).abs() > 1e-6)].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("place", [0, 1])
@each_spec_that(lambda spec: not spec.clouds)
def test_a_feature_near_the_largest_float(spec, place, dtype, device):
    """Beside small factors it gives finite results."""
    function, options = spec.bound(spec.typical), spec.typical.options
    place %= len(spec.shapes(spec.typical))
    inputs = [
        tensor if index in spec.positions[:1] else tensor / 128
        for index, tensor in enumerate(spec.inputs(spec.typical, device, dtype))
    ]
    grad = torch.randn_like(function(*inputs)) / 128
    inputs = with_one(inputs, place, torch.finfo(dtype).max)
    actual = value_and_grads(function, inputs, grad)
    for a, e in zip(actual, exact_results(spec, inputs, options, grad), strict=True):
        assert_close(a, e, spec.tolerance[dtype])


@each_spec_that(lambda spec: spec.differentiable)
def test_an_input_that_is_changed_after_the_call(spec, device):
    """The result stays, and backward either refuses or gives the gradients of the old values."""
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, device)
    grad = torch.randn_like(function(*inputs))
    expected = value_and_grads(function, inputs, grad)
    for layout in "contiguous", "channels_last":
        for index in range(len(inputs)):
            leaves = [LAYOUTS[layout](tensor).clone().requires_grad_() for tensor in inputs]
            out = function(*leaves)
            leaves[index].detach().add_(1)
            assert_close(out, expected[0], spec.tolerance[out.dtype])
            try:
                grads = torch.autograd.grad(out, leaves, grad)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error)
            else:
                for a, e in zip(grads, expected[1:], strict=True):
                    assert_close(a, e, spec.tolerance[out.dtype])


def in_numpy(value):
    if isinstance(value, dict):
        return {name: in_numpy(each) for name, each in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value)(map(in_numpy, value))
    fits = isinstance(value, (int, float, str)) and not (type(value) is int and value >= 2**63)
    return np.array(value)[()] if fits else value


@each_spec
def test_numpy_scalars_as_options(spec):
    for case in spec.typical, spec.tiny, *spec.cases.values():
        if case.options and math.prod(case.size) < 5000:
            inputs = spec.inputs(case, "cpu")
            out = spec.function(*inputs, **in_numpy(case.options))
            assert_all_equal([out], [spec.function(*inputs, **case.options)])


@each_spec
def test_mistakes_in_numpy_scalars(spec):
    inputs = spec.inputs(spec.typical, "cpu")
    for mistake in spec.mistakes.values():
        options = in_numpy(spec.typical.options | mistake.options)
        with pytest.raises(mistake.error, match=f"^{spec}: "):
            spec.function(*mistake.inputs(*inputs), **options)
