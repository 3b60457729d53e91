"""Align a real stereo pair by fitting deform2d's offsets and weights with gradient descent.

Each pixel of the left image samples the right one at nine points. They start far apart on a blurred
image, which lets the gradient see far, and are drawn together as they find the match. The pair is
the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.).
"""

import _common
import torch
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

import matchops

SHRINK = 3
TAPS = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 2)  # (x, y), with x the slow index


def load(image: Tensor) -> Tensor:
    """``[H, W, 3]`` bytes as a smaller ``[1, h, w, 3]`` in [0, 1]."""
    return F.avg_pool2d(image.movedim(2, 0) / 255, SHRINK).movedim(0, 2)[None].contiguous()


class Points(torch.nn.Module):
    """A shift for each pixel, as a sum of coarse and fine maps, and a logit for each point."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.size = height, width
        self.shifts = torch.nn.ParameterList(
            torch.zeros(1, 2, height // cell + 2, width // cell + 2) for cell in (64, 16, 4)
        )
        self.logits = torch.nn.Parameter(torch.zeros(1, height, width, 1, 9))

    def shift(self) -> Tensor:
        maps = [F.interpolate(shift, self.size, mode="bilinear") for shift in self.shifts]
        return torch.stack(maps).sum(0).movedim(1, 3)

    def offsets(self, shift: Tensor, spacing: float) -> Tensor:
        return shift[:, :, :, None, None] + (spacing - 1) * TAPS.to(shift)


def blur(image: Tensor, sigma: float) -> Tensor:
    radius = int(2 * sigma) + 1
    taps = (-((torch.arange(-radius, radius + 1).to(image) / sigma) ** 2) / 2).softmax(0)
    planes = F.pad(image.movedim(3, 0), [radius] * 4, mode="replicate")
    return F.conv2d(F.conv2d(planes, taps.view(1, 1, 1, -1)), taps.view(1, 1, -1, 1)).movedim(0, 3)


def sample(image: Tensor, offset: Tensor, logits: Tensor) -> Tensor:
    return matchops.deform2d(image, offset, logits, softmax=True)


def fit(left: Tensor, right: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The offsets and logits with which ``right`` looks like ``left``."""
    points = Points(*left.shape[1:3]).to(left.device)
    rates = zip((*points.shifts, points.logits), (0.3, 0.1, 0.05, 0.02), strict=True)
    optimiser = torch.optim.Adam([{"params": [tensor], "lr": rate} for tensor, rate in rates])
    for step in (progress := trange(steps, desc="fitting")):
        spacing = 0.4 + 8 * (1 - (step + 1) / steps) ** 2
        with torch.no_grad():  # the left image, as blurred as the points make the right one
            still = points.offsets(0 * points.shift(), spacing)
            target = sample(blur(left, spacing / 2), still, 0 * points.logits)
        shift = points.shift()
        offset = points.offsets(shift, spacing)
        error = (sample(blur(right, spacing / 2), offset, points.logits) - target).abs().mean()
        roughness = shift.diff(dim=1).abs().mean() + shift.diff(dim=2).abs().mean()
        optimiser.zero_grad()
        (error + 0.03 * roughness + 0.01 * shift[..., 1].abs().mean()).backward()
        optimiser.step()
        progress.set_postfix(error=f"{error.item():.4f}", refresh=False)
    return offset.detach(), points.logits.detach()


def psnr(image: Tensor, truth: Tensor) -> float:
    return -10 * F.mse_loss(image, truth).log10().item()


def draw(left: Tensor, right: Tensor, aligned: Tensor, offset: Tensor) -> Figure:
    rows, columns = (torch.arange(12, size, 24) for size in left.shape[1:3])
    pixels = torch.cartesian_prod(rows, columns)
    points = pixels.flip(1)[:, None] + TAPS + offset[0, pixels[:, 0], pixels[:, 1], 0]
    figure = Figure((12.6, 3.2), layout="constrained")
    panels = figure.subplots(1, 3)
    titles = "left image, and some pixels", "right image, and their points", "right image, sampled"
    for axes, image, title in zip(panels, (left, right, aligned), titles, strict=True):
        axes.imshow(image[0].clamp(0, 1).numpy())
        axes.set_title(title)
        axes.set_axis_off()
        axes.autoscale(False)
    panels[0].scatter(pixels[:, 1], pixels[:, 0], 12, "cyan")
    ends = torch.stack([pixels.flip(1), points.mean(1)])
    panels[1].plot(ends[..., 0], ends[..., 1], color="cyan", linewidth=1)
    panels[1].scatter(points[..., 0], points[..., 1], 4, "yellow", zorder=3)
    return figure


def main() -> None:
    parser = _common.parser("align", __doc__)
    parser.add_argument("--steps", type=_common.positive, default=200)
    args = parser.parse_args()
    left, right, truth = map(torch.tensor, stereo_motorcycle())
    left, right = load(left), load(right)
    offset, logits = (t.cpu() for t in fit(left.to(args.device), right.to(args.device), args.steps))
    aligned = sample(right, offset, logits)
    print(f"PSNR {psnr(right, left):.1f} dB before, {psnr(aligned, left):.1f} dB after")
    truth = truth[1::SHRINK, 1::SHRINK][: left.shape[1], : left.shape[2]] / SHRINK
    errors = (offset[0, :, :, 0, 4, 0] + truth)[truth.isfinite()].abs()
    print(f"{(errors <= 1).float().mean():.1%} of middle points are within 1 px of the true match")
    _common.save(draw(left, right, aligned, offset), args.output)


if __name__ == "__main__":
    main()
