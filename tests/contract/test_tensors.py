"""Any tensor is accepted: any strides, any size."""

import pytest
import torch

from ..helpers import (
    DTYPES,
    LAYOUTS,
    assert_all_close,
    check,
    name_of,
    value_and_grads,
)
from ..specs import each, each_spec, each_spec_that


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@each_spec
def test_layouts(spec, layout, dtype, device):
    arrange, options = LAYOUTS[layout], spec.typical.options
    inputs = spec.inputs(spec.typical, device, dtype)
    check(spec, [arrange(tensor) for tensor in inputs], options, arrange)
    for index, tensor in enumerate(inputs):
        check(spec, [*inputs[:index], arrange(tensor), *inputs[index + 1 :]], options)


@each_spec
def test_gradient_of_a_sum(spec, device):
    inputs = spec.inputs(spec.typical, device)
    check(spec, inputs, spec.typical.options, lambda grad: grad.new_ones(()).expand_as(grad))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec_that(lambda spec: spec.channels_first)
def test_results_keep_the_layout(spec, layout, device):
    inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(spec.typical, device)]
    for result in value_and_grads(spec.bound(spec.typical), inputs)[: spec.composite or None]:
        planar = layout == "contiguous" or result.ndim == 1
        assert (result if planar else result.movedim(1, -1)).is_contiguous()


@pytest.mark.parametrize("value", [0, 1])
@each_spec
def test_empty_and_single_dimensions(spec, value, device):
    for dim in range(len(spec.typical.size)):
        case = spec.typical.with_size(dim, value)
        check(spec, spec.inputs(case, device), case.options)


@each_spec
def test_many_samples(spec, device):
    check(spec, spec.inputs(spec.many_samples, device), spec.many_samples.options)


@pytest.mark.parametrize("dim", range(4))
@each_spec
def test_offsets_past_32_bits(spec, dim, device):
    """One dimension is spread over a large allocation, most of which is never touched."""
    inputs = spec.inputs(spec.typical, device, torch.float16)
    memory = torch.empty(2**31 + 2**24, dtype=torch.float16, device=device)
    for index, tensor in enumerate(inputs):
        strides = list(tensor.stride())
        strides[dim % tensor.ndim] = 8 * (2**28 // max(1, tensor.shape[dim % tensor.ndim] - 1) + 1)
        far = memory.as_strided(tensor.shape, strides).copy_(tensor)
        check(spec, [*inputs[:index], far, *inputs[index + 1 :]], spec.typical.options)


@pytest.mark.large
@each("many_elements", "case")
def test_many_elements(spec, case, device):
    """The batch repeats three samples, so the last three must give what those do alone."""
    three = spec.inputs(case.with_size(0, 3), device, torch.float16)
    expected = value_and_grads(spec.bound(case), three, spec.bound(case)(*three))
    copies = [1 if index in spec.unbatched else case.size[0] // 3 for index in range(len(three))]
    inputs = [t.repeat(n, *[1] * (t.ndim - 1)) for t, n in zip(three, copies, strict=True)]
    for index, leaf in enumerate(inputs):
        if index in spec.unbatched:
            continue
        leaf.requires_grad_()
        out = spec.bound(case)(*inputs)
        grads = torch.autograd.grad(out, leaf, out.detach()) if spec.differentiable else []
        assert max(t.numel() for t in (*inputs, out)) > 2**31
        for part in slice(3), slice(-3, None):
            actual = [t[part] for t in (out, *grads)]
            alone = [expected[0], *expected[1 + index : 2 + index]]
            assert_all_close(actual, alone, by_dtype=spec.tolerance)
        leaf.requires_grad_(False)
        del out, grads, actual
