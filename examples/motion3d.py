"""Recover the 3D motion of a head by gradient descent through a forward warp.

The volume is the MRI scan that nibabel ships with its tests. It is turned and moved by known
amounts, and those six numbers are then fitted from zero.
"""

from pathlib import Path

import _common
import nibabel
import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

import matchops

TURN = 5.0, -4.0, 9.0  # degrees about each axis
SHIFT = 2.0, -1.5, 1.0  # voxels


def load() -> Tensor:
    """``[1, 1, D, H, W]`` in [0, 1]."""
    path = Path(nibabel.__file__).parent / "tests/data/anatomical.nii"
    volume = torch.tensor(nibabel.Nifti1Image.from_filename(path).get_fdata(), dtype=torch.float32)
    return (volume / volume.quantile(0.999)).clamp(0, 1).contiguous()[None, None]


def move(volume: Tensor, turn: Tensor, shift: Tensor) -> Tensor:
    """The volume turned about its centre and then shifted."""
    axes = [torch.arange(n, device=volume.device) - (n - 1) / 2 for n in volume.shape[2:]]
    voxels = torch.stack(torch.meshgrid(*axes, indexing="ij"), 3)
    cross = torch.linalg.cross(turn.deg2rad()[None], torch.eye(3, device=volume.device))
    flow = voxels @ cross.matrix_exp() + shift - voxels
    # With a large eps the border fades out, and does not jump as voxels come and go.
    return matchops.splat(volume, flow.movedim(3, 0)[None], mode="mean", eps=0.5, indexing="ij")


def fit(volume: Tensor, target: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    turn, shift = (torch.zeros(3, device=volume.device, requires_grad=True) for _ in range(2))
    optimiser = torch.optim.Adam([{"params": [turn], "lr": 0.6}, {"params": [shift], "lr": 0.15}])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in (progress := trange(steps, desc="fitting")):
        error = (move(volume, turn, shift) - target).square().mean()
        optimiser.zero_grad()
        error.backward()
        optimiser.step()
        schedule.step()
        progress.set_postfix(error=f"{error.item():.5f}", refresh=False)
    return turn.detach(), shift.detach()


def draw(volumes: dict[str, Tensor]) -> Figure:
    figure = Figure((2.2 * len(volumes), 2.9), layout="constrained")
    for axes, (title, volume) in zip(
        figure.subplots(1, len(volumes)), volumes.items(), strict=True
    ):
        middle = volume[0, 0, :, :, volume.shape[4] // 2]
        axes.imshow(middle.T.cpu().numpy(), cmap="gray", vmin=0, vmax=1, origin="lower")
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def main() -> None:
    parser = _common.parser("motion3d", __doc__)
    parser.add_argument("--steps", type=_common.positive, default=150)
    args = parser.parse_args()
    volume = load().to(args.device)
    truth = volume.new_tensor(TURN), volume.new_tensor(SHIFT)
    target = move(volume, *truth)
    found = fit(volume, target, args.steps)
    for name, ours, true in zip(("turn in degrees", "shift in voxels"), found, truth, strict=True):
        numbers = ", ".join(f"{number:.2f}" for number in ours)
        print(f"{name}: {numbers}; off by {(ours - true).norm():.3f}")
    fitted = move(volume, *found)
    volumes = {"scan": volume, "moved": target, "fitted": fitted}
    volumes |= {"error before": (volume - target).abs(), "error after": (fitted - target).abs()}
    _common.save(draw(volumes), args.output)


if __name__ == "__main__":
    main()
