"""torch.compile, torch.export and opcheck."""

import io

import pytest
import torch

from matchops._runtime import private

from ..helpers import LAYOUTS, Calls, Wrapper, assert_all_close, value_and_grads
from ..layers import MODELS
from ..specs import each_spec

pytestmark = pytest.mark.tracing


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec
def test_opcheck_forward_and_backward_ops(spec, layout, device):
    inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(spec.tiny, device)]
    with Calls() as seen:
        value_and_grads(spec.bound(spec.tiny), inputs)
    assert len(seen.calls) > spec.differentiable
    for op, args in seen.calls:
        needed = op is seen.calls[0][0]  # compiled code has no second derivatives
        args = [
            a.detach().requires_grad_(needed and a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec
def test_compile_once_for_all_sizes(spec, layout, device):
    function = spec.bound(spec.typical)

    def model(*tensors):
        return function(*(2 * tensor for tensor in tensors)).relu()

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for case, stance in (spec.typical, "default"), (spec.typical.larger(), "fail_on_recompile"):
        inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(case, device)]
        with torch.compiler.set_stance(stance):
            actual = value_and_grads(compiled, inputs)
        assert_all_close(actual, value_and_grads(model, inputs))


@each_spec
def test_compile_under_autocast(spec, device, monkeypatch):
    # An eager pyramid then has the gradient kernels of a compiled one, and rounds as that does.
    monkeypatch.setattr(private, "backward_pass", None)
    function, inputs = spec.bound(spec.tiny), spec.inputs(spec.tiny, device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        actual, expected = value_and_grads(compiled, inputs), value_and_grads(function, inputs)
    assert actual[0].dtype == (torch.bfloat16 if spec.casts else torch.float32)
    assert_all_close(actual, expected)


def exported_and_loaded(function, inputs, strict, unbatched=()):
    batch = {0: torch.export.Dim("batch")}
    shapes = tuple(None if index in unbatched else batch for index in range(len(inputs)))
    program = torch.export.export(
        Wrapper(function), tuple(inputs), dynamic_shapes=(shapes,), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
@each_spec
def test_export_saves_loads_and_trains(spec, strict, device):
    function, inputs = spec.bound(spec.tiny), spec.inputs(spec.tiny, device)
    loaded = exported_and_loaded(function, inputs, strict, spec.unbatched)
    inputs = spec.inputs(spec.tiny.with_size(0, 5), device)
    assert_all_close(value_and_grads(loaded, inputs), value_and_grads(function, inputs))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_layers_and_drop_ins_export_for_any_batch(model, strict):
    loaded, inputs = exported_and_loaded(model.call, model.inputs(), strict), model.inputs(batch=5)
    assert_all_close([loaded(*inputs)], [model.call(*inputs)])
