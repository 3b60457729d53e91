"""A device without kernels runs the plain form. These tests make the CPU and CUDA such devices."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from matchops._runtime import native
from matchops.compat import _alt_cuda_corr, _msda_extension, softsplat

from ..dropins import ATTENTION, FLOW, LEVELS, MAP
from ..helpers import LAYOUTS, assert_all_close, assert_close, value_and_grads, without_kernels
from ..layers import MODELS
from ..specs import each_spec

pytestmark = pytest.mark.filterwarnings("ignore:matchops has no kernels")


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        self.seen |= {t.dtype for t in (*args, out) if torch.is_tensor(t)}
        return out


def both_ways(function):
    """What it gives without the kernels, and with them."""
    with without_kernels(), native.strategies() as ran:
        actual = function()
    assert ran <= {"emd.cpu"}
    return actual, function()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec
def test_results_are_those_of_the_kernels(spec, layout, dtype, device):
    case = spec.tiny if spec.oracle else spec.typical  # where both devices find the one best match
    inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(case, device, dtype)]
    actual, expected = both_ways(lambda: value_and_grads(spec.bound(case), inputs))
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert actual[0].stride() == expected[0].stride()
    assert_all_close(actual, expected, by_dtype=spec.tolerance)


@each_spec
def test_one_warning_and_no_float64(spec):
    function, inputs = spec.bound(spec.tiny), spec.inputs(spec.tiny, "cpu")
    with without_kernels(), Dtypes() as dtypes, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value_and_grads(function, inputs), value_and_grads(function, inputs)
    assert ["no kernels for this cpu device" in str(each.message) for each in caught] == [True]
    assert torch.float32 in dtypes.seen
    assert torch.float64 not in dtypes.seen


@each_spec
def test_inference_mode_autocast_and_vmap(spec):
    function, inputs = spec.bound(spec.tiny), spec.inputs(spec.tiny, "cpu")
    for context in torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16):
        with context():
            actual, expected = both_ways(lambda: function(*inputs))
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, spec.tolerance[actual.dtype])
    stacked = [torch.stack([tensor, 0.9 * tensor]) for tensor in inputs]
    assert_close(*both_ways(lambda: torch.vmap(function)(*stacked)), spec.tolerance[torch.float32])


@each_spec
def test_mistakes_raise(spec):
    inputs = spec.inputs(spec.typical, "cpu")
    for mistake in spec.mistakes.values():
        arguments = mistake.inputs(*inputs), spec.typical.options | mistake.options
        with without_kernels():
            if "lengths must be from" in mistake.message and any(
                map(torch.is_tensor, mistake.options.values())
            ):  # the host does not read a tensor of lengths here
                out = spec.function(*arguments[0], **arguments[1])
                assert (out[1] == -1).all() if spec.indices else out.isnan().any()
                continue
            with pytest.raises(mistake.error, match=f"^{spec}: {mistake.message}"):
                spec.function(*arguments[0], **arguments[1])


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_layers_and_drop_ins(model):
    inputs = model.inputs()
    learned, others = inputs[: model.learned], inputs[model.learned or len(inputs) :]
    results = both_ways(lambda: value_and_grads(lambda *t: model.call(*t, *others), learned))
    assert_all_close(*results, 1e-3)


@pytest.mark.parametrize("ending", ["", "-zeroeps", "-clipeps"])
@pytest.mark.parametrize("weights", ["linear", "soft"])
def test_softsplats_divisors(weights, ending):
    metric = torch.rand(2, 1, 6, 7, dtype=torch.float64)
    metric = metric - 16 if weights == "soft" else 2e-7 * metric  # as small as eps
    inputs = torch.rand(2, *MAP).double(), 2 * torch.randn(2, *FLOW).double(), metric

    def function(*tensors):
        return softsplat.softsplat(*tensors, weights + ending)

    assert_all_close(*both_ways(lambda: value_and_grads(function, inputs)))


def test_the_compiled_modules_backward_functions():
    value, location, weight = (torch.rand(2, *shape) for shape in ATTENTION)
    args = value, LEVELS, None, location, weight, torch.randn(2, 5, 16), 64
    assert_all_close(*both_ways(lambda: _msda_extension.ms_deform_attn_backward(*args)), 1e-4)
    args = *torch.rand(2, 2, 6, 7, 8), 5 * torch.rand(2, 1, 6, 7, 2), torch.rand(2, 1, 9, 6, 7), 1
    assert_all_close(*both_ways(lambda: _alt_cuda_corr.backward(*args)), 1e-4)
