"""Estimate disparity for a rectified stereo pair by block matching, with one correlation.

Without arguments it runs on the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et
al., "High-resolution stereo datasets with subpixel-accurate ground truth").
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import _common
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from skimage.data import stereo_motorcycle
from torch import Tensor
from torch.nn import functional as F

import matchops

PATCH = 5  # pixels each way, of a feature and of the block over which its scores are summed
CLOSE = 2  # pixels from the truth that count as right


def features(image: Tensor) -> Tensor:
    """An ``[H, W, 3]`` image as ``[1, 25, H, W]``: grey patches, centred and of length 1."""
    grey = F.pad(image.mean(2)[None, None], [PATCH // 2] * 4, mode="replicate")
    patches = F.unfold(grey, PATCH).unflatten(2, image.shape[:2])
    return F.normalize(patches - patches.mean(1, keepdim=True), dim=1, eps=1e-4)


def scores(correlation: Callable[..., Tensor], left: Tensor, right: Tensor, radius: int) -> Tensor:
    """Plane ``j`` compares ``left[y, x]`` with ``right[y, x + j - radius]``."""
    return correlation(left, right, (1, 2 * radius + 1), kernel_size=PATCH, padding=PATCH // 2)


def milliseconds(step: Callable[[], Tensor], device: torch.device) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[1:])


def draw(left: Tensor, maps: dict[str, Tensor], most: int) -> Figure:
    height, width, _ = left.shape
    figure = Figure((4 * len(maps) + 4.6, 0.5 + 4 * height / width), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(maps))
    first.imshow(left.numpy())
    first.set_title("left image")
    for axes, (title, disparity) in zip(others, maps.items(), strict=True):
        shown = axes.imshow(disparity.numpy(), cmap="turbo", vmin=0, vmax=most)
        axes.set_title(title)
    for axes in first, *others:
        axes.set_axis_off()
    figure.colorbar(shown, label="disparity in pixels")
    return figure


def read_image(path: str) -> Tensor:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # deeper than RGB, which would clip it
                grey = torch.from_numpy(np.array(image, np.float32))
                return (grey / grey.max().clamp_min(1))[..., None].expand(-1, -1, 3)
            return torch.from_numpy(np.array(image.convert("RGB"))) / 255
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror or error}") from None


def arguments() -> argparse.Namespace:
    parser = _common.parser("stereo", __doc__)
    parser.add_argument("images", nargs="*", type=read_image, metavar="LEFT RIGHT")
    parser.add_argument(
        "--max-disparity", type=_common.positive, default=64, help="in pixels (default: 64)"
    )
    args = parser.parse_args()
    if len(args.images) not in (0, 2):
        parser.error(f"give a left and a right image, or none; got {len(args.images)}")
    if len(sizes := {f"{i.shape[1]}x{i.shape[0]}" for i in args.images}) > 1:
        parser.error(f"the images must have the same size, got {' and '.join(sorted(sizes))}")
    return args


def main() -> None:
    args = arguments()
    device, truth = args.device, None
    if args.images:
        left, right = args.images
    else:
        left, right, truth = map(torch.tensor, stereo_motorcycle())
        left, right = left / 255, right / 255

    # A patch is centred on no shift, so move the right image by half the range of disparities.
    radius, width = (args.max_disparity + 1) // 2, left.shape[1]
    ours = features(left.to(device))
    theirs = F.pad(features(right.to(device)), (radius, 0))[..., :width].contiguous()

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{width}x{left.shape[0]} pixels, {2 * radius + 1} disparities, on {where}")
    maps = {}
    for name, module in ("plain PyTorch", matchops.reference), ("matchops", matchops):
        step = partial(scores, module.correlation, ours, theirs, radius)
        maps["estimate"] = 2 * radius - step()[0].argmax(0).cpu()
        line = f"{name:14}{milliseconds(step, device):8.2f} ms"
        if truth is not None:
            errors = (maps["estimate"] - truth)[truth.isfinite()].abs()
            line += f"   {(errors <= CLOSE).float().mean():.1%} of pixels within {CLOSE} px"
        print(line)
    if truth is not None:
        maps["truth"] = truth
    _common.save(draw(left, maps, 2 * radius), args.output)


if __name__ == "__main__":
    main()
