"""The options, the data and the pictures that the examples have in common."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, pad, unfold

_FOCAL, _BASELINE, _SHIFT = 994.978, 0.193001, 31.086  # of the motorcycle: pixels, metres, pixels


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive and whole, got {text}")
    return int(text)


def _device(name: str) -> torch.device:
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"must be cpu or cuda, got {name}")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("is a GPU, but torch sees none")
    return torch.device(name)


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """With ``--device``, and ``--output`` for the picture."""
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default)
    parser.add_argument("--output", type=Path, default=Path(f"out/{name}.png"))
    return parser


def motorcycle(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A stereo pair as ``[1, 3, H, W]`` from 0 to 1, and its disparity: infinite where unknown."""
    left, right, disparity = (torch.tensor(a, device=device) for a in stereo_motorcycle())
    return left.movedim(2, 0)[None] / 255, right.movedim(2, 0)[None] / 255, disparity


def patch_features(image: Tensor, shrink: int) -> Tensor:
    """At a smaller size, each pixel's 5 x 5 colours, less their mean, as a unit vector."""
    small = avg_pool2d(image, shrink)
    patches = unfold(pad(small, (2,) * 4, "replicate"), 5).view(1, 3, 25, *small.shape[2:])
    return normalize((patches - patches.mean(2, keepdim=True)).flatten(1, 2), eps=0.02)


def median(field: Tensor) -> Tensor:
    """Of each 7 x 7 pixels of ``[1, C, H, W]``."""
    around = unfold(pad(field, (3,) * 4, "replicate"), 7)
    return around.view(*field.shape[:2], 49, *field.shape[2:]).median(2).values


def scan() -> Tensor:
    """``[N, 3]``: its known disparities as points in metres, with the camera at the origin."""
    disparity = torch.tensor(stereo_motorcycle()[2])
    pixels = disparity.isfinite().nonzero().flip(1) - torch.tensor(disparity.shape[::-1]) / 2
    depth = _FOCAL * _BASELINE / (disparity[disparity.isfinite()][:, None] + _SHIFT)
    return torch.cat([pixels * depth / _FOCAL, depth], 1)


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")
