"""Render the right view of a stereo pair from the left one and its disparity, by splatting.

Where two surfaces land on one pixel the nearer should win, so the disparity is also the softmax
weight. The pair is the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.).
"""

import _common
import torch
from matplotlib.figure import Figure

import matchops


def main() -> None:
    args = _common.parser("new_view", __doc__).parse_args()
    left, right, disparity = _common.motorcycle(args.device)

    # An unknown disparity is infinite, which drops its pixel.
    disparity = disparity[None, None]
    flow = torch.cat([-disparity, torch.zeros_like(disparity)], 1)
    covered = matchops.splat(torch.ones_like(disparity), flow) > 0.5
    views = {
        "mean": matchops.splat(left, flow, mode="mean"),
        "softmax": matchops.splat(left, flow, disparity, mode="softmax"),
    }

    print(f"{covered.float().mean():.1%} of the pixels are more than half covered. On those:")
    figure = Figure((12.6, 3.2), layout="constrained")
    panels = figure.subplots(1, 3)
    for axes, (name, view) in zip(panels, (views | {"right image": right}).items(), strict=True):
        if name in views:
            psnr = -10 * (view - right).square().masked_select(covered).mean().log10()
            name = f"{name}: {psnr:.1f} dB"
            print(name)
        axes.imshow(view[0].movedim(0, 2).clamp(0, 1).cpu().numpy())
        axes.set_title(name)
        axes.set_axis_off()
    _common.save(figure, args.output)


if __name__ == "__main__":
    main()
