"""Mistakes raise before any launch, and bad values stay in their sample."""

import pytest
import torch

from matchops._runtime import native

from ..helpers import DTYPES, LAYOUTS, Calls, name_of, value_and_grads
from ..specs import each, each_spec


@each("mistakes", "mistake")
def test_mistake(spec, mistake, device):
    inputs = mistake.inputs(*spec.inputs(spec.typical, device))
    with (
        native.strategies() as ran,
        pytest.raises(mistake.error, match=f"^{spec}: {mistake.message}"),
    ):
        spec.function(*inputs, **spec.typical.options | mistake.options)
    # A pyramid is made before it is given its coordinates.
    making = {"repack", "lookup.pool", "lookup.cpu_pool"}
    assert ran <= (making if "coords" in mistake.message else set())


@each_spec
def test_raw_ops_check_every_tensor_and_size(spec, device):
    """``torch.ops.matchops``, the backward ops too, is as safe as the public function."""
    with Calls() as seen:
        value_and_grads(spec.bound(spec.typical), spec.inputs(spec.typical, device))
    assert len(seen.calls) > spec.differentiable
    for op, args in seen.calls:
        for index, arg in enumerate(args):
            if torch.is_tensor(arg):
                name = op._schema.arguments[index].name
                narrow = arg[:, 1:] if name in spec.any_width else arg[..., 1:]
                spoiled = [arg[1:], narrow, arg[0], arg.double(), arg.to("meta")]
                spoiled += [arg.cpu()] * arg.is_cuda
                spoiled = [arg[0, 0], arg[None]] if name in spec.unconstrained else spoiled
            elif isinstance(arg, list) and arg:
                spoiled = [arg[:1], arg * 2] + [[-(2**40)] * 2, [2**40] * 2] * (type(arg[0]) is int)
            else:
                continue
            for bad in spoiled:
                with pytest.raises((ValueError, TypeError), match=r"^\w+: \w+ must "):
                    op(*args[:index], bad, *args[index + 1 :])


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=name_of)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -6e4])
@each_spec
def test_bad_sample_leaves_its_neighbours_alone(spec, value, layout, dtype, device):
    function = spec.bound(spec.typical)
    inputs = [LAYOUTS[layout](t) for t in spec.inputs(spec.typical.with_size(0, 3), device, dtype)]
    expected = value_and_grads(function, inputs)
    batched = [index for index in range(len(inputs)) if index not in spec.unbatched]
    for index in batched:
        inputs[index][1] = value
    actual = value_and_grads(function, inputs)
    kept = [0, *(1 + index for index in batched if spec.differentiable)]
    spec.assert_same([actual[i][::2] for i in kept], [expected[i][::2] for i in kept])
