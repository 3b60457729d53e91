"""A whole training step of other people's models, as they come and with matchops inside."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import matchops
from matchops.compat import spatial_correlation_sampler as our_sampler

from . import timing
from .race import OURS, Figures, Row, attempt, distance, show

BEFORE = "before"


class OnDemand(nn.Module):
    """In place of the ``corr_block`` of torchvision's RAFT."""

    def __init__(self, radius: int) -> None:
        super().__init__()
        self.radius = radius

    def build_pyramid(self, first: Tensor, second: Tensor) -> None:
        self.block = matchops.compat.raft.CorrBlock(first, second, radius=self.radius)

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        return self.block(centroids_coords)


class Sampler(nn.Module):
    """In place of the ``attn`` of transformers' deformable attention."""

    def forward(self, value: Tensor, _: Tensor, shapes: Any, *rest: Any) -> Tensor:
        _, location, weight, _ = rest
        return matchops.deform_attention(value, shapes, location, weight)


# A model, and a function from two batches of images to what it learns from.
_Built = tuple[nn.Module, Callable[[Tensor, Tensor], list[Tensor]]]


def _sample(ours: bool) -> Callable[..., Tensor]:
    """The original has no bfloat16, so it gets float32 as its users give it."""
    if ours:
        return our_sampler.spatial_correlation_sample
    original = import_module("spatial_correlation_sampler").spatial_correlation_sample
    return lambda first, second, **options: original(first.float(), second.float(), **options)


def _from_ptlflow(name: str) -> _Built:
    model = import_module("ptlflow").get_model(name)
    return model, lambda *images: model({"images": torch.stack(images, 1)})["flow_preds"]


@contextmanager
def _pwcnet(ours: bool) -> Iterator[_Built]:
    sample, built = _sample(ours), _from_ptlflow("pwcnet")
    with patch.object(built[0].corr, "forward", lambda *maps: sample(*maps, patch_size=9)):
        yield built


@contextmanager
def _flownetc(ours: bool) -> Iterator[_Built]:
    sample, built = _sample(ours), _from_ptlflow("flownetc")
    users = import_module("ptlflow.models.flownet.submodules")
    with patch.object(users, "spatial_correlation_sample", sample):
        yield built


@contextmanager
def _raft(ours: bool) -> Iterator[_Built]:
    model = import_module("torchvision.models.optical_flow").raft_large()
    if ours:
        model.corr_block = OnDemand(radius=4)
    yield model, model


@contextmanager
def _deformable_detr(ours: bool) -> Iterator[_Built]:
    transformers = import_module("transformers")
    resnet50 = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=resnet50)
    model = transformers.DeformableDetrModel(config)
    for module in model.modules():
        if ours and hasattr(module, "sampling_offsets"):
            module.attn = Sampler()
    yield model, lambda images, _: [model(images).last_hidden_state]


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[bool], AbstractContextManager[_Built]]  # with matchops, or as it comes
    batch: int  # on a GPU
    size: tuple[int, int]


MODELS = [
    Model("PWC-Net", _pwcnet, 8, (384, 448)),
    Model("FlowNetC", _flownetc, 8, (384, 512)),
    Model("RAFT", _raft, 6, (368, 496)),
    Model("Deformable DETR", _deformable_detr, 2, (640, 864)),
]


def _measure(model: Model, ours: bool, images: Tensor, bfloat16: bool) -> tuple[Figures, Tensor]:
    """The figures of a step of AdamW, and the last prediction of the first step."""
    torch.manual_seed(0)
    with model.build(ours) as (network, predict):
        network.to(images.device).train()
        # The weights stay as they are, so that every step samples at the same places.
        optimizer = torch.optim.AdamW(network.parameters(), lr=0, fused=True)

        def step() -> Tensor:
            with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16):
                predictions = predict(*images)
            torch.stack([out.float().abs().mean() for out in predictions]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return predictions[-1].detach().float()

        first = step()
        if not images.is_cuda:
            return Figures(both=timing.cpu_time(step)), first
        return Figures(both=timing.wall_time(step), peak=timing.peak_mib(step)), first


def races(device: str, only: str, wanted: Callable[[str], bool]) -> Iterator[Row]:
    """The CPU gets a batch of one, in float32."""
    for model in MODELS:
        batch = model.batch if device == "cuda" else 1
        for dtype in ["f32", "bf16"] if device == "cuda" else ["f32"]:
            label = f"{model.name} {'x'.join(map(str, (batch, *model.size)))} {dtype}"
            if only not in label:
                continue
            torch.manual_seed(0)
            images = torch.rand(2, batch, 3, *model.size, device=device)
            row = Row(label=label, headline=False, ours={}, peers={})
            with attempt(label, OURS):
                row["ours"][OURS], expected = _measure(model, True, images, dtype == "bf16")
                show(label, OURS, row["ours"][OURS])
            if row["ours"] and wanted(BEFORE):
                with attempt(label, BEFORE):
                    figures, out = _measure(model, False, images, dtype == "bf16")
                    figures["error"] = distance(out, expected)
                    row["peers"][BEFORE] = figures
                    show(label, BEFORE, figures)
            if row["ours"]:
                yield row
