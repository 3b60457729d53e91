"""The same bits from run to run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ..helpers import assert_all_equal, deterministic, name_of, value_and_grads
from ..specs import each, each_spec, each_spec_that


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=name_of)
@each("cases", "case")
def test_deterministic_mode(spec, case, dtype, device):
    function, inputs = spec.bound(case), spec.inputs(case, device, dtype)
    with deterministic():
        first, *others = (value_and_grads(function, inputs) for _ in range(3))
    for other in others:
        assert_all_equal(other, first)


@each_spec_that(lambda spec: not spec.by_taps)
def test_any_number_of_cpu_threads(spec):
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, "cpu")
    expected, before = value_and_grads(function, inputs), torch.get_num_threads()
    try:
        for threads in 1, 5:
            torch.set_num_threads(threads)
            assert_all_equal(value_and_grads(function, inputs), expected)
    finally:
        torch.set_num_threads(before)


@each_spec
def test_calls_from_several_threads(spec, device):
    function = spec.bound(spec.typical)
    jobs = [spec.inputs(spec.typical.with_size(0, n + 1), device) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: value_and_grads(function, inputs), jobs))
    for inputs, actual in zip(jobs, results, strict=True):
        spec.assert_same(actual, value_and_grads(function, inputs))
