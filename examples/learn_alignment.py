"""Train a small network to align two real frames with a deformable convolution, as EDVR does.

A few convolutions look at the two frames' correlation and predict offsets and a mask, with which
``DeformConv2d`` reads the features of the right frame. The only loss is that the result should look
like the left frame, so the true motion is never given. The frames are the Middlebury 2014
motorcycle that scikit-image ships (Scharstein et al.).
"""

import _common
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, mse_loss
from tqdm import trange

import matchops

SHRINK, REACH, CHANNELS, TAPS = 6, 10, 8, 9


class Alignment(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, CHANNELS, 3, padding=1)
        self.points = nn.Sequential(
            nn.Conv2d(2 * REACH + 1, 24, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(24, 24, 3, padding=2, dilation=2),
            nn.GELU(),
            last := nn.Conv2d(24, 2 + 3 * TAPS, 1),
        )
        for parameter in last.parameters():  # so that it starts as a plain convolution
            nn.init.zeros_(parameter)
        self.conv = matchops.nn.DeformConv2d(CHANNELS, 3, 3, padding=1)

    def forward(self, costs: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
        """The aligned frame, and how far each pixel's taps moved in x, weighted by their masks."""
        shared, own, logits = self.points(costs).split([2, 2 * TAPS, TAPS], 1)
        offset, mask = REACH * shared.repeat(1, TAPS, 1, 1) + own, logits.sigmoid()
        aligned = self.conv(self.features(frame - 0.5), offset, mask) + 0.5
        return aligned, (offset[:, 1::2] * mask).sum(1) / mask.sum(1)


def psnr(image: Tensor, truth: Tensor) -> float:
    return -10 * mse_loss(image, truth).log10().item()


def draw(left: Tensor, right: Tensor, aligned: Tensor, moved: Tensor) -> Figure:
    figure = Figure((12.6, 3.1), layout="constrained")
    titles = "both frames, averaged", "the right one aligned, averaged", "learned offset in x"
    pictures = [((left + other) / 2)[0].movedim(0, 2).clamp(0, 1) for other in (right, aligned)]
    for axes, picture, title in zip(
        figure.subplots(1, 3), (*pictures, moved[0]), titles, strict=True
    ):
        shown = axes.imshow(picture.detach().cpu().numpy(), vmin=-REACH, vmax=0)
        axes.set_title(title)
        axes.set_axis_off()
    figure.colorbar(shown, label="pixels")
    return figure


def main() -> None:
    parser = _common.parser("learn_alignment", __doc__)
    parser.add_argument("--steps", type=_common.positive, default=300)
    args = parser.parse_args()
    torch.manual_seed(0)
    *frames, disparity = _common.motorcycle(args.device)
    left, right = (avg_pool2d(frame, SHRINK) for frame in frames)
    first, second = (_common.patch_features(frame, SHRINK) for frame in frames)
    costs = (8 * matchops.correlation(first, second, (1, 2 * REACH + 1))).softmax(1)

    model = Alignment().to(args.device)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=args.steps)
    for _ in (progress := trange(args.steps, desc="training")):
        aligned, moved = model(costs, right)
        loss = (aligned - left).abs().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

    print(f"PSNR {psnr(right, left):.1f} dB before, {psnr(aligned, left):.1f} dB after")
    middles = slice(SHRINK // 2, None, SHRINK)
    truth = disparity[middles, middles][: left.shape[2], : left.shape[3]] / SHRINK
    errors = (moved[0] + truth)[truth.isfinite()].abs()
    print(
        f"{(errors <= 1).float().mean():.1%} of pixels' offsets are within 1 px of the true motion"
    )
    _common.save(draw(left, right, aligned, moved), args.output)


if __name__ == "__main__":
    main()
