"""Exports a model to ONNX, and runs the file in onnxruntime."""

import inspect

import onnx
import onnxruntime
import pytest
import torch

from .helpers import Wrapper

_HAS_TORCHSCRIPT = "dynamo" in inspect.signature(torch.onnx.export).parameters
DYNAMO = pytest.param(
    True,
    id="dynamo",
    marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="needs torch 2.7"),
)
TORCHSCRIPT = pytest.param(
    False,
    id="torchscript",
    marks=pytest.mark.skipif(not _HAS_TORCHSCRIPT, reason="this torch has one exporter"),
)
each_exporter = pytest.mark.parametrize("dynamo", [DYNAMO, TORCHSCRIPT])


def export(function, inputs, others, dynamo, path):
    """The file's operators, and a function to run it. Sizes that differ in ``others`` are free."""
    names = [f"input{index}" for index in range(len(inputs))]
    free = [
        [dim for dim in range(a.ndim) if a.shape[dim] != b.shape[dim]]
        for a, b in zip(inputs, others, strict=True)
    ]
    if dynamo:
        shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in free)
        options = {"dynamic_shapes": (shapes,), "verbose": False}
    else:
        axes = {n: {d: f"{n}_{d}" for d in dims} for n, dims in zip(names, free, strict=True)}
        options = {"dynamic_axes": axes}
    model = Wrapper(function).eval()
    torch.onnx.export(model, tuple(inputs), path, input_names=names, dynamo=dynamo, **options)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    used = {entry.name for entry in session.get_inputs()}

    def run(*tensors):
        feed = {n: t.numpy() for n, t in zip(names, tensors, strict=True) if n in used}
        return torch.from_numpy(session.run(None, feed)[0])

    return {node.op_type for node in nodes}, run
