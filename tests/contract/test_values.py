"""Values and gradients agree with the reference, in every dtype and through every kernel."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import matchops
from matchops._runtime import native

from ..helpers import DTYPES, LAYOUTS, ROOT, check, name_of, value_and_grads
from ..specs import SPECS, each, each_spec, each_spec_that

ROUTES = [
    pytest.param(
        spec,
        route,
        dtype,
        id=f"{spec}-{name}-{name_of(dtype)}",
        marks=[pytest.mark.cuda] * (route.device != "cpu"),
    )
    for spec in SPECS
    for name, route in spec.routes.items()
    for dtype in DTYPES[2 if route.half else 1 :]
]


def test_every_public_function_has_a_spec():
    functions = {name for name in matchops.__all__ if callable(getattr(matchops, name))}
    functions.remove("pairwise")  # a loop over the others
    assert functions == {name for spec in SPECS for name in (spec.name, *spec.also)}


def test_every_strategy_has_a_route():
    paths = [
        path
        for path in (ROOT / "kernels").rglob("*")
        if path.suffix in (".cu", ".cuh", ".cpp", ".h") and path.name != "ptx.cuh"  # instructions
    ]
    source = "".join(path.read_text() for path in paths)
    declared = set(re.findall(r'"(repack|\w+\.(?!c?u?h")[\w.]+)"', source))
    assert declared == {name for s in SPECS for r in s.routes.values() for name in r.strategies}


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each("cases", "case")
def test_matches_reference(spec, case, layout, dtype, device):
    inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(case, device, dtype)]
    assert check(spec, inputs, case.options)[0].dtype == spec.result_dtype(dtype)


@pytest.mark.parametrize(("spec", "route", "dtype"), ROUTES)
def test_strategy(spec, route, dtype):
    route.skip_if_out_of_reach()
    if route.needs_arch and native.cuda_arch(0) < route.needs_arch:
        pytest.skip(f"needs code for sm_{route.needs_arch}")
    if route.needs_shared_memory and native.cuda_shared_memory(0) < route.needs_shared_memory:
        pytest.skip(f"needs {route.needs_shared_memory // 1024} KB of shared memory")
    inputs = [LAYOUTS[route.layout](t) for t in spec.inputs(route.case, route.device, dtype)]
    with native.limits(**route.limits), native.strategies() as ran:
        check(spec, inputs, route.case.options)
    assert ran >= route.strategies


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@each_spec
def test_fits_the_least_gpu(spec, dtype):
    with native.limits(cuda_arch=75, shared_memory=64 * 1024):
        check(spec, spec.inputs(spec.typical, "cuda", dtype), spec.typical.options)


@each_spec
def test_random_cases(spec, device):
    usual = st.sampled_from(["contiguous", "channels_last"])
    layouts = usual | st.sampled_from(list(LAYOUTS))

    @given(spec.random_cases, st.sampled_from(DTYPES), layouts, st.data())
    def run(case, dtype, common, data):
        def arrange(tensor):
            return LAYOUTS[data.draw(st.just(common) | layouts)](tensor)

        torch.manual_seed(0)
        inputs = [arrange(tensor) for tensor in spec.inputs(case, device, dtype)]
        check(spec, inputs, case.options, arrange)

    run()


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=name_of)
@each_spec_that(lambda spec: spec.positions)
def test_matches_reference_with_float32_positions(spec, dtype, device):
    inputs = spec.inputs(spec.typical, device)
    for count in range(len(spec.positions)):
        for wide in itertools.combinations(spec.positions, count + 1):
            mixed = [t if i in wide else t.to(dtype) for i, t in enumerate(inputs)]
            assert check(spec, mixed, spec.typical.options)[0].dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
@each_spec_that(lambda spec: spec.casts)
def test_autocast_casts_features_down(spec, dtype, device):
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, device)
    cast = [t if i in spec.positions else t.to(dtype) for i, t in enumerate(inputs)]
    expected = value_and_grads(function, cast)
    with torch.autocast(device, dtype):
        actual = value_and_grads(function, inputs)
        mixed = function(inputs[0].to(dtype), *inputs[1:])
        double = function(*(tensor.double() for tensor in inputs))
    assert [t.dtype for t in actual] == [dtype] + [torch.float32] * len(inputs)
    spec.assert_same([a.to(e.dtype) for a, e in zip(actual, expected, strict=True)], expected)
    assert torch.equal(mixed, expected[0])
    assert double.dtype == torch.float64


@each_spec_that(lambda spec: not spec.casts)
def test_autocast_leaves_the_others_alone(spec, device):
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, device)
    with torch.autocast(device, torch.bfloat16):
        actual = value_and_grads(function, inputs)
    assert actual[0].dtype == torch.float32
    spec.assert_same(actual, value_and_grads(function, inputs))


@each_spec
def test_backward_under_autocast_keeps_the_forward_dtype(spec, device):
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, device)

    def in_float32(*tensors):
        with torch.autocast(device, enabled=False):
            return function(*tensors)

    with torch.autocast(device, torch.bfloat16):
        actual = value_and_grads(in_float32, inputs)
    spec.assert_same(actual, value_and_grads(function, inputs))
