"""Other people's models in onnxruntime on the CPU, exported as they come and with matchops inside.

Run it as ``python -m benchmarks.onnx_models``.
"""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from matchops.compat import patch

from . import timing
from .race import distance


class _Raft(nn.Module):
    images, size = 2, (368, 496)

    def __init__(self) -> None:
        super().__init__()
        self.model = import_module("torchvision.models.optical_flow").raft_large()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.model(first, second)[-1]


class _RtDetr(nn.Module):
    images, size = 1, (640, 640)

    def __init__(self) -> None:
        super().__init__()
        transformers = import_module("transformers")
        self.model = transformers.RTDetrModel(transformers.RTDetrConfig())
        for module in self.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1
        # Without fitted statistics the queries' scores tie, and their order would be arbitrary.
        self.model.train()(torch.rand(1, 3, *self.size))

    def forward(self, image: Tensor) -> Tensor:
        return self.model(image).last_hidden_state.sum(1)


MODELS: dict[str, Any] = {"RT-DETR": _RtDetr, "RAFT": _Raft}


def exported(model: nn.Module, images: Sequence[Tensor], dynamo: bool) -> Callable[..., Tensor]:
    """The model as a function that runs in onnxruntime."""
    onnxruntime = import_module("onnxruntime")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(model, tuple(images), path, dynamo=dynamo, verbose=False)
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def run(*tensors: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.onnx_models", description=__doc__)
    parser.add_argument("--torchscript", action="store_true", help="use the older exporter")
    dynamo = not parser.parse_args().torchscript
    warnings.simplefilter("ignore")
    for name, build in MODELS.items():
        examples, images = torch.rand(2, build.images, 1, 3, *build.size)
        steps, errors = [], []
        for ours in False, True:
            torch.manual_seed(0)
            model = build().eval()
            if ours:
                patch(model)
            steps.append(partial(exported(model, list(examples), dynamo), *images))
            errors.append(distance(steps[-1](), model(*images)))
        turns = [[timing.cpu_time(step) / 1000 for step in steps] for _ in range(3)]
        before, after = map(statistics.median, zip(*turns, strict=True))
        print(
            f"{name}: {before:.0f} ms as it comes, {after:.0f} ms with matchops "
            f"({after / before:.2f}x); {errors[0]:.0e} and {errors[1]:.0e} from eager"
        )


if __name__ == "__main__":
    main()
