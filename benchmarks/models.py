"""A whole training step of models, as they come and with matchops inside."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import matchops
from matchops.compat import spatial_correlation_sampler as our_sampler

from . import small_models, stereo, timing
from .race import OURS, Figures, Row, attempt, distance, show

BEFORE = "before"


# A model, and a function from two batches of images to what it learns from.
_Built = tuple[nn.Module, Callable[[Tensor, Tensor], list[Tensor]]]
_Step = Callable[[], Tensor]


def _sample(ours: bool) -> Callable[..., Tensor]:
    """The original has no bfloat16, so it gets float32 as its users give it."""
    if ours:
        return our_sampler.spatial_correlation_sample
    original = import_module("spatial_correlation_sampler").spatial_correlation_sample
    return lambda first, second, **options: original(first.float(), second.float(), **options)


def _from_ptlflow(name: str) -> _Built:
    model = import_module("ptlflow").get_model(name)
    return model, lambda *images: model({"images": torch.stack(images, 1)})["flow_preds"]


def _pwcnet(ours: bool) -> _Built:
    sample, (model, predict) = _sample(ours), _from_ptlflow("pwcnet")
    model.get_submodule("corr").forward = lambda *maps: sample(*maps, patch_size=9)
    return model, predict


def _pwcnet_warping_on_device(ours: bool) -> _Built:
    """As it comes, each warp builds a grid and a mask on the CPU and waits for their copies."""
    model, predict = _pwcnet(ours)
    warp: Any = model.warp

    def on_device(features: Tensor, flow: Tensor) -> Any:
        with torch.device(features.device):
            return warp(features, flow)

    vars(model)["warp"] = on_device
    return model, predict


def _flownetc(ours: bool) -> _Built:
    sample, (model, predict) = _sample(ours), _from_ptlflow("flownetc")
    users = import_module("ptlflow.models.flownet.submodules")
    return model, patch.object(users, "spatial_correlation_sample", sample)(predict)


def _patched(model: nn.Module, ours: bool) -> nn.Module:
    if ours:
        matchops.compat.patch(model)
    return model


def _raft(ours: bool) -> _Built:
    model = _patched(import_module("torchvision.models.optical_flow").raft_large(), ours)
    return model, model


def _deformable_detr(ours: bool) -> _Built:
    transformers = import_module("transformers")
    resnet50 = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=resnet50)
    model = _patched(transformers.DeformableDetrModel(config), ours)
    return model, lambda images, _: [model(images).last_hidden_state]


def _mask2former(ours: bool) -> _Built:
    transformers = import_module("transformers")
    swin_tiny = transformers.SwinConfig(out_indices=[1, 2, 3, 4], drop_path_rate=0)
    config = transformers.Mask2FormerConfig(backbone_config=swin_tiny)
    model = _patched(transformers.Mask2FormerModel(config), ours)
    return model, lambda images, _: list(model(images).masks_queries_logits)


def _stereo(ours: bool) -> _Built:
    model = small_models.Stereo(matchops.compat.igev.build_gwc_volume if ours else stereo.looped)
    return model, model


def _points(ours: bool) -> _Built:
    """Its cloud is the colours of a random image, which fill a cube."""
    model = small_models.PointNet(
        matchops.compat.pointnet2 if ours else import_module("pointnet2_ops.pointnet2_modules")
    )
    return model, lambda images, _: model(images.flatten(2).mT.contiguous())


def _alignment(ours: bool) -> _Built:
    model = _patched(small_models.Alignment(), ours)
    return model, model


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[bool], _Built]  # with matchops, or as it comes
    batch: int  # on a GPU
    size: tuple[int, int]
    devices: tuple[str, ...] = ("cpu", "cuda")


MODELS = [
    Model("PWC-Net", _pwcnet, 8, (384, 448)),
    Model("PWC-Net, warps on the GPU", _pwcnet_warping_on_device, 8, (384, 448), ("cuda",)),
    Model("FlowNetC", _flownetc, 8, (384, 512)),
    Model("RAFT", _raft, 6, (368, 496)),
    Model("Deformable DETR", _deformable_detr, 2, (640, 864)),
    Model("Mask2Former", _mask2former, 2, (1024, 1024), ("cuda",)),
    Model("Stereo network", _stereo, 4, (320, 736), ("cuda",)),
    Model("PointNet++", _points, 8, (1, 20000), ("cuda",)),
    Model("Frame alignment", _alignment, 8, (128, 128), ("cuda",)),
]


def _training_step(model: Model, ours: bool, images: Tensor, bfloat16: bool) -> _Step:
    """A step of AdamW, which returns its last prediction."""
    torch.manual_seed(0)
    network, predict = model.build(ours)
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

    return step


def _race(
    label: str, model: Model, images: Tensor, bfloat16: bool, names: list[str]
) -> dict[str, tuple[_Step, Figures]]:
    """Those of ``names`` that run, if the first does."""
    found: dict[str, tuple[_Step, Figures]] = {}
    predictions = []
    for name in names:
        with attempt(label, name):
            step = _training_step(model, name == OURS, images, bfloat16)
            predictions.append(step())
            found[name] = step, Figures(error=distance(predictions[-1], predictions[0]))
        if not found:
            return found
    steps = [step for step, _ in found.values()]
    times = timing.wall_times(steps) if images.is_cuda else map(timing.cpu_time, steps)
    for (name, (step, figures)), time in zip(found.items(), times, strict=True):
        figures["both"] = time
        if images.is_cuda:
            figures["peak"] = timing.peak_mib(step)
        show(label, name, figures)
    return found


def races(device: str, only: str, wanted: Callable[[str], bool]) -> list[Row]:
    """The CPU gets a batch of one, in float32."""
    rows: list[Row] = []
    on_gpu: list[tuple[_Step, Figures]] = []
    for model in MODELS:
        batch = model.batch if device == "cuda" else 1
        for dtype in ["f32", "bf16"] if device == "cuda" else ["f32"]:
            label = f"{model.name} {'x'.join(map(str, (batch, *model.size)))} {dtype}"
            if only not in label or device not in model.devices:
                continue
            torch.manual_seed(0)
            images = torch.rand(2, batch, 3, *model.size, device=device)
            found = _race(label, model, images, dtype == "bf16", [OURS, *filter(wanted, [BEFORE])])
            if peers := {name: figures for name, (_, figures) in found.items()}:
                ours = {OURS: peers.pop(OURS)}
                rows.append(Row(label=label, headline="", ours=ours, peers=peers, untimed=[]))
            on_gpu += found.values() if device == "cuda" else ()
    for step, figures in on_gpu:  # last, so that the profiler slows no other measurement
        figures["busy"] = timing.busy_time(step)
    return rows
