"""Deform a sphere of points onto a real scan by gradient descent on one of the three losses.

The scan is the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.), with its
343,274 known disparities turned into points.
"""

import _common
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import trange

import matchops

LOSSES = {
    "approx_emd": matchops.nn.ApproxEMD,
    "emd": matchops.nn.EMD,
    "chamfer": matchops.nn.Chamfer,
}
EMD_POINTS = 32_768  # the most that it takes


def scan() -> Tensor:
    """``[N, 3]``, centred and scaled to the unit size that approx_emd is meant for."""
    points = _common.scan()
    low, high = points.aminmax(dim=0)
    return (points - (low + high) / 2) / (high - low).max()


def fit(start: Tensor, target: Tensor, name: str, steps: int) -> Tensor:
    points = start.clone().requires_grad_()
    # With squared distances a point slows down as it arrives.
    loss = LOSSES[name](squared=True)
    # A matching pulls each point once. Chamfer may pull one a thousand times, which Adam evens out.
    optimiser = (
        torch.optim.Adam([points], 0.03) if name == "chamfer" else torch.optim.SGD([points], 0.3)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in (progress := trange(steps, desc="fitting")):
        cost = loss(points, target)
        optimiser.zero_grad()
        cost.backward()
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=f"{cost.item():.3g}", refresh=False)
    return points.detach()


def draw(clouds: dict[str, Tensor]) -> Figure:
    """As the camera sees them, coloured by depth."""
    figure = Figure((12.6, 3.2), layout="constrained")
    for axes, (title, cloud) in zip(figure.subplots(1, 3), clouds.items(), strict=True):
        x, y, z = cloud[0, cloud[0, :, 2].argsort(descending=True)].cpu().T
        size = 6e4 / len(x)
        axes.scatter(x / (z + 1), -y / (z + 1), size, z, cmap="turbo_r", vmin=-0.4, vmax=0.4, lw=0)
        axes.set(title=title, aspect="equal", xlim=(-0.5, 0.5), ylim=(-0.4, 0.27))
        axes.set_axis_off()
    return figure


def main() -> None:
    parser = _common.parser("fit_cloud", __doc__)
    parser.add_argument("--loss", choices=LOSSES, default="approx_emd")
    parser.add_argument("--points", type=_common.positive, default=8192)
    parser.add_argument("--steps", type=_common.positive, default=100)
    args = parser.parse_args()
    torch.manual_seed(0)
    whole = scan()
    if args.points > len(whole):
        parser.error(f"--points must be at most the scan's {len(whole)}, got {args.points}")
    if args.loss == "emd" and args.points > EMD_POINTS:
        parser.error(f"--points must be at most {EMD_POINTS} for emd, got {args.points}")
    target = whole[torch.randperm(len(whole))[: args.points]][None].to(args.device)
    sphere = 0.25 * normalize(torch.randn_like(target), dim=2)
    fitted = fit(sphere, target, args.loss, args.steps)
    measure = matchops.emd if args.points <= 8192 else matchops.approx_emd
    before, after = (measure(cloud, target).item() / args.points for cloud in (sphere, fitted))
    print(
        f"{args.points} points; {measure.__name__} of each: {before:.4f} before, {after:.4f} after"
    )
    _common.save(draw({"before": sphere, "after": fitted, "scan": target}), args.output)


if __name__ == "__main__":
    main()
