"""Work runs on the inputs' device and the current stream, and the host never waits for it."""

import pytest
import torch

from ..helpers import value_and_grads
from ..specs import each, each_spec

pytestmark = pytest.mark.cuda


@each_spec
def test_side_stream(spec):
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, "cuda")
    grad = torch.randn_like(function(*inputs))
    expected = value_and_grads(function, inputs, grad)
    late = [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the sleep, and read zeros.
        torch.cuda._sleep(100_000_000)
        torch._foreach_copy_(late, inputs)
        actual = value_and_grads(function, late, grad)
    torch.cuda.synchronize()
    spec.assert_same(actual, expected)


@each_spec
def test_other_device(spec):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    function, inputs = spec.bound(spec.typical), spec.inputs(spec.typical, "cuda:1")
    with torch.cuda.device(1):
        expected = value_and_grads(function, inputs)
    with torch.cuda.device(0):
        spec.assert_same(value_and_grads(function, inputs), expected)
        assert torch.cuda.current_device() == 0


@pytest.mark.tracing
@each("cases", "case")
def test_graph_capture(spec, case):
    """Capture also fails on a host sync, and on memory that is not from torch's allocator."""
    function, inputs = spec.bound(case), spec.inputs(case, "cuda")
    grad = torch.randn_like(function(*inputs))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = value_and_grads(function, inputs, grad)
    torch._foreach_copy_(inputs, spec.inputs(case, "cuda"))
    graph.replay()
    spec.assert_same(actual, value_and_grads(function, inputs, grad))
