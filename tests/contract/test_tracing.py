"""torch.compile, torch.export and opcheck."""

import io
from dataclasses import replace

import pytest
import torch

import matchops
from matchops.compat import dsr, flownet2, raft, roma, softsplat

from ..helpers import LAYOUTS, Calls, assert_all_close, value_and_grads
from ..specs import each_spec

pytestmark = pytest.mark.tracing


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec
def test_opcheck_forward_and_backward_ops(spec, layout, device):
    inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(spec.tiny, device)]
    with Calls() as seen:
        value_and_grads(spec.bound(spec.tiny), inputs)
    assert len(seen.calls) > spec.differentiable
    for op, args in seen.calls:
        needed = spec.twice_differentiable or op is seen.calls[0][0]
        args = [a.detach().requires_grad_(needed) if torch.is_tensor(a) else a for a in args]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@each_spec
def test_compile_once_for_all_sizes(spec, layout, device):
    function = spec.bound(spec.typical)

    def model(*tensors):
        return function(*(2 * tensor for tensor in tensors)).relu()

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    larger = replace(spec.typical, size=tuple(n + 3 for n in spec.typical.size))
    for case, stance in (spec.typical, "default"), (larger, "fail_on_recompile"):
        inputs = [LAYOUTS[layout](tensor) for tensor in spec.inputs(case, device)]
        with torch.compiler.set_stance(stance):
            actual = value_and_grads(compiled, inputs)
        assert_all_close(actual, value_and_grads(model, inputs))


@each_spec
def test_compile_under_autocast(spec, device):
    function, inputs = spec.bound(spec.tiny), spec.inputs(spec.tiny, device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        actual, expected = value_and_grads(compiled, inputs), value_and_grads(function, inputs)
    assert actual[0].dtype == (torch.bfloat16 if spec.casts else torch.float32)
    assert_all_close(actual, expected)


def exported_and_loaded(function, inputs, strict):
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Wrapper(function), tuple(inputs), dynamic_shapes=((batch,) * len(inputs),), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
@each_spec
def test_export_saves_loads_and_trains(spec, strict, device):
    function, inputs = spec.bound(spec.tiny), spec.inputs(spec.tiny, device)
    loaded = exported_and_loaded(function, inputs, strict)
    inputs = spec.inputs(spec.tiny.with_size(0, 5), device)
    assert_all_close(value_and_grads(loaded, inputs), value_and_grads(function, inputs))


class Attend(matchops.nn.DeformAttention):
    def forward(self, *tensors):
        return super().forward(*tensors, [(4, 6), (2, 3)])


class Refine(matchops.nn.LocalCorr):
    def forward(self, *tensors):
        return torch.cat(super().forward(*tensors), 1)


MAP, FLOW = (8, 6, 7), (2, 6, 7)
# Those with torch's operators around ours, and the shapes of a sample.
COMPOSITES = {
    "DeformAttention": (lambda: Attend(16, 2, 2), [(5, 16), (5, 2, 2), (30, 16)]),
    "Deform2d": (lambda: matchops.nn.Deform2d(16), [(6, 7, 16)]),
    "LocalCorr": (lambda: Refine(out_dim=3).eval(), [MAP, MAP, FLOW]),
    "dsr": (lambda: dsr.Forward_Warp_Cupy.apply, [(2, 4, 5, 6), (3, 4, 5, 6), (4, 5, 6)]),
    "flownet2": (lambda: flownet2.Correlation(2, 3, 2, 1, 1), [MAP, MAP]),
    "raft": (lambda: lambda a, b, at: raft.CorrBlock(a, b, 2, 1)(at), [MAP, MAP, FLOW]),
    "roma": (lambda: lambda a, b, at: roma.local_correlation(a, b, 1, at), [MAP, MAP, FLOW]),
    "softsplat": (lambda: lambda *t: softsplat.softsplat(*t, "soft"), [MAP, FLOW, (1, 6, 7)]),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", COMPOSITES)
def test_layers_and_drop_ins_export_for_any_batch(name, strict):
    make, shapes = COMPOSITES[name]
    function = make()
    small, large = ([torch.rand(batch, *shape) for shape in shapes] for batch in (3, 5))
    loaded = exported_and_loaded(function, small, strict)
    assert_all_close([loaded(*large)], [function(*large)])
