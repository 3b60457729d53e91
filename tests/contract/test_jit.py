"""torch.jit.trace: the trace reloads, follows its inputs' sizes, and trains."""

import io

import pytest
import torch

import matchops

from ..helpers import Wrapper, assert_all_close, assert_close, value_and_grads
from ..layers import LAYERS, MODELS
from ..specs import each_spec

pytestmark = [
    pytest.mark.tracing,
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit"),
    pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning"),
]


def traced_and_loaded(function, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Wrapper(function), tuple(inputs)), file)
    file.seek(0)
    return torch.jit.load(file)


@each_spec
def test_operators(spec, device):
    function = spec.bound(spec.tiny)
    leaves = [tensor.requires_grad_() for tensor in spec.inputs(spec.tiny, device)]
    loaded, inputs = traced_and_loaded(function, leaves), spec.inputs(spec.tiny.larger(), device)
    assert "matchops::" in str(loaded.inlined_graph)
    for _ in range(3):  # TorchScript optimises after it has profiled
        assert_all_close(value_and_grads(loaded, inputs), value_and_grads(function, inputs))


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_layers_and_drop_ins(model):
    loaded, inputs = traced_and_loaded(model.call, model.inputs()), model.inputs(batch=5)
    assert_close(loaded(*inputs), model.call(*inputs))


def test_the_table_has_every_layer():
    assert set(matchops.nn.__all__) <= set(LAYERS)


def test_options_that_come_from_sizes_follow_them():
    def model(maps, location, weight):
        value = maps.flatten(2).mT[:, :, None]
        attended = matchops.deform_attention(value, [maps.shape[2:]], location, weight)
        return attended.sum() * matchops.correlation(maps, maps, 3, scale=1 / maps.shape[1])

    points = torch.rand(1, 5, 1, 1, 2, 2), torch.rand(1, 5, 1, 1, 2)
    loaded = traced_and_loaded(model, [torch.rand(1, 4, 5, 6), *points])
    maps = torch.rand(1, 7, 3, 9)
    assert_close(loaded(maps, *points), model(maps, *points))
