"""ptlflow's models, unedited, give the same under install() as with what they were written for."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest
import torch
from skimage.data import stereo_motorcycle

import matchops
from benchmarks import models

from ..helpers import Calls, assert_close

NAMES = "pwcnet", "liteflownet", "flownetc", "raft"


def round_alike(sampler):
    """LiteFlowNet masks a pixel if four bilinear shares add up to less than 1, so a change in the
    last bit of a correlation moves its flow by 2%. From float64, both samplers round alike."""
    sampler.register_forward_pre_hook(lambda _, maps: tuple(m.double() for m in maps))
    sampler.register_forward_hook(lambda _, maps, volume: volume.float())


def run_models(install, device):
    """For each model its flow, its parameters' gradients and how often it called matchops."""
    if install:
        matchops.compat.install()
    import ptlflow

    # ptlflow falls back to plain PyTorch in silence.
    sampler = sys.modules["spatial_correlation_sampler"].SpatialCorrelationSampler
    assert sampler.__module__.startswith("matchops") == install
    torch.backends.cudnn.allow_tf32 = False
    crops = [torch.from_numpy(image[100:228, 300:492]) for image in stereo_motorcycle()[:2]]
    images = torch.stack(crops).movedim(3, 1)[None].contiguous().to(device) / 255
    results = {}
    for name in NAMES:
        torch.manual_seed(0)
        options = {"alternate_corr": install, "iters": 3} if name == "raft" else {}
        model = ptlflow.get_model_reference(name)(**options).to(device).eval()
        for layer in model.modules():
            # With their own first weights, the correlation hardly reaches the flow.
            if isinstance(layer, torch.nn.Conv2d) and name != "raft":
                torch.nn.init.kaiming_normal_(layer.weight, 0.1)
            if isinstance(layer, sampler) and name == "liteflownet":
                round_alike(layer)
        with Calls() as seen:
            flow = model({"images": images})["flows"]
        flow.square().mean().backward()
        grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        results[name] = flow.detach().cpu().numpy(), grads.cpu().numpy(), len(seen.calls)
    return results


@cache
def in_a_new_process(install, device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run_models, install, device).result()


@pytest.mark.parametrize("name", NAMES)
def test_the_same_flow_and_gradients(name, device):
    """RAFT is compared with its all-pairs block, as the original alt_cuda_corr is no package."""
    (*ours, calls), (*theirs, none) = (in_a_new_process(i, device)[name] for i in (True, False))
    assert calls > none == 0
    assert_close(*(torch.from_numpy(run[0]) for run in (ours, theirs)), 1e-4)
    # A ReLU that falls on the other side changes a gradient by much more than it does a flow.
    assert_close(*(torch.from_numpy(run[1]) for run in (ours, theirs)), 5e-3)


@pytest.mark.parametrize("model", models.MODELS, ids=lambda model: model.name)
def test_the_benchmark_swaps_in_matchops_and_changes_nothing_else(model):
    images, runs = torch.rand(2, 1, 3, 128, 192), []
    for ours in True, False:
        torch.manual_seed(0)
        _, predict = model.build(ours)
        with torch.no_grad(), Calls() as seen:
            runs.append(predict(*images)[-1])
        assert bool(seen.calls) == ours
    assert_close(*runs, 1e-4)
