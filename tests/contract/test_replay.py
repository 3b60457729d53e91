"""A call like an earlier one skips checks and planning. It must give the same, and only it may."""

from unittest.mock import patch

import pytest
import torch

import matchops
from matchops._runtime import native, replay

from ..helpers import LAYOUTS, assert_close, usual_kernels_in_filled_memory, value_and_grads
from ..specs import each_spec


def long_way(function, inputs):
    with usual_kernels_in_filled_memory():
        return value_and_grads(function, inputs)


@each_spec
def test_second_call_is_replayed(spec, device):
    if spec.by_taps and (device == "cpu" or native.cuda_arch(0) < 80):
        pytest.skip("only a single launch is replayed")
    function = spec.bound(spec.typical)
    first = value_and_grads(function, spec.inputs(spec.typical, device))
    kept = [tensor.clone() for tensor in first]
    inputs = spec.inputs(spec.typical, device)
    with patch.object(native, "run", wraps=native.run) as run:
        second = value_and_grads(function, inputs)
    # A pyramid's launches outside its ops come once for all its lookups.
    outside = {"copy_channels_last", "lookup_sum", "row_lookup_sum"}
    assert {call.args[0] for call in run.call_args_list} <= outside
    spec.assert_same(second, long_way(function, inputs))
    assert all(map(torch.equal, first, kept))


@each_spec
def test_layouts_are_told_apart(spec, device):
    function = spec.bound(spec.typical)
    for arrange in 2 * [*LAYOUTS.values()]:
        inputs = [arrange(tensor) for tensor in spec.inputs(spec.typical, device)]
        actual, expected = value_and_grads(function, inputs), long_way(function, inputs)
        spec.assert_same(actual, expected)
        assert [t.stride() for t in actual] == [t.stride() for t in expected]


@each_spec
def test_mistakes_still_raise(spec, device):
    inputs = spec.inputs(spec.typical, device)
    spec.function(*inputs, **spec.typical.options)
    for mistake in 2 * [*spec.mistakes.values()]:
        with pytest.raises(mistake.error):
            spec.function(*mistake.inputs(*inputs), **spec.typical.options | mistake.options)


def test_one_tensor_in_two_roles(device):
    first, second = torch.randn(2, 1, 2, 3, 17, device=device)
    first, second = first.clone(), second.clone()
    for inputs in (first, first), (first, second), (second, second):
        expected = matchops.reference.correlation(*inputs, 3)
        assert_close(matchops.correlation(*inputs, 3), expected)


def test_memory_of_signatures_is_bounded():
    first, second = torch.randn(1, 1, 2, 2), torch.randn(1, 1, 2, 2)
    with patch.object(replay, "_MAX_SIGNATURES", 2):
        for scale in 0.125, 0.25, 0.375:
            matchops.correlation(first, second, 1, scale=scale)
        with patch.object(native, "run", wraps=native.run) as run:
            matchops.correlation(first, second, 1, scale=0.125)
    assert run.call_count == 1
