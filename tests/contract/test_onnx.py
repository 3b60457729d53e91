"""torch.onnx.export needs no help, and its file serves other inputs than those it was given."""

from functools import partial

import pytest
import torch

import matchops
from matchops.compat import msda

from ..helpers import Wrapper, assert_close
from ..layers import MODELS
from ..onnx_export import DYNAMO, TORCHSCRIPT, each_exporter, export
from ..specs import each_spec_that
from ..specs.spec import outliers

pytestmark = [pytest.mark.tracing, pytest.mark.filterwarnings("ignore")]

TOLERANCE = 1e-4  # GridSample rounds positions to float32


@pytest.fixture
def exported(dynamo, tmp_path, request):
    if dynamo and "farthest_points" in request.node.name and torch.__version__ < "2.11":
        pytest.skip("this exporter writes loops from torch 2.11 on")
    return partial(export, dynamo=dynamo, path=tmp_path / "model.onnx")


@each_exporter
@each_spec_that(lambda spec: spec.onnx)
def test_operators(spec, exported):
    function = spec.bound(spec.tiny)
    inputs, others = spec.inputs(spec.tiny, "cpu"), spec.inputs(spec.tiny.larger(), "cpu")
    operators, run = exported(function, inputs, others)
    assert ("GridSample" in operators) == (
        bool(spec.positions) and spec.name not in ("splat", "gather_points")
    )
    assert_close(run(*others), function(*others), TOLERANCE)
    for index in spec.positions[: spec.name != "gather_points"]:  # whose float32 input is a weight
        others[index] = outliers(others[index])
        assert_close(run(*others), function(*others), TOLERANCE)


@each_exporter
@each_spec_that(lambda spec: not spec.onnx)
def test_the_others_say_why_not(spec, exported):
    inputs = spec.inputs(spec.tiny, "cpu")
    with pytest.raises(Exception, match=f"{spec} cannot be exported to ONNX: .* use chamfer"):
        exported(spec.bound(spec.tiny), inputs, inputs)


# The newer exporter takes seconds for each, so it gets those with most around their operator.
SLOW = "nn.DCNv4", "nn.Deform2d", "nn.MSDeformAttn", "CorrBlock", "local_correlation"


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, *exporter.values, id=f"{name}-{exporter.id}", marks=exporter.marks)
        for exporter, names in ((DYNAMO, SLOW), (TORCHSCRIPT, MODELS))
        for name in names
        if MODELS[name].onnx
    ],
)
def test_layers_and_drop_ins(name, exported):
    model = MODELS[name]
    others = model.inputs(batch=5)
    _, run = exported(model.call, model.inputs(), others)
    assert_close(run(*others), model.call(*others), TOLERANCE)


@each_exporter
@pytest.mark.parametrize("as_tensor", [False, True])
def test_levels_follow_the_image(as_tensor, exported):
    def model(image, location, weight):
        maps = image, torch.nn.functional.avg_pool2d(image, 2)
        value = torch.cat([level.flatten(2) for level in maps], 2).transpose(1, 2)[:, :, None]
        shapes = [level.shape[2:] for level in maps]
        if as_tensor:
            shapes = torch.stack(
                [torch.full((), n, dtype=torch.int64) for pair in shapes for n in pair]
            ).view(2, 2)
        return msda.MSDeformAttnFunction.apply(value, shapes, None, location, weight, 64)

    inputs, others = (
        [torch.rand(b, 4, h, w), torch.rand(b, 5, 1, 2, 3, 2), torch.rand(b, 5, 1, 2, 3)]
        for b, h, w in ((2, 8, 10), (3, 13, 6))
    )
    assert_close(exported(model, inputs, others)[1](*others), model(*others), TOLERANCE)


@each_exporter
def test_lengths_are_inputs(exported):
    def model(x, y, x_lengths, y_lengths):
        return matchops.nearest(x, y, x_lengths=x_lengths, y_lengths=y_lengths)[1]

    inputs = torch.rand(2, 5, 3), torch.rand(2, 6, 3), torch.tensor([5, 4]), torch.tensor([6, 2])
    others = torch.rand(3, 9, 3), torch.rand(3, 4, 3), *torch.tensor([[9, 0, 3], [2, 4, 0]])
    assert torch.equal(exported(model, inputs, others)[1](*others), model(*others))


@pytest.mark.parametrize("dynamo", [DYNAMO])
def test_a_program_that_was_exported_before(dynamo):
    inputs = tuple(torch.rand(2, 1, 4, 5, 6))
    model = Wrapper(partial(matchops.correlation, patch_size=3))
    program = torch.onnx.export(torch.export.export(model, inputs), dynamo=dynamo, verbose=False)
    assert_close(program(*inputs)[0], model(*inputs))
