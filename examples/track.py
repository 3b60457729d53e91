"""Find the flow between two images from coarse to fine, by looking around the current estimate.

There is no network: the features are normalised patches, and each step moves the estimate to the
best of the places that it looked at. The pair is the Middlebury 2014 motorcycle that scikit-image
ships (Scharstein et al.), whose true flow is horizontal; the search does not know that.
"""

import _common
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

import matchops

RADIUS, SHRINK = 4, (16, 8, 4, 2, 1)
FOLLOWED = 395, 300  # the (x, y) whose windows are drawn


def grid(height: int, width: int, device: torch.device) -> Tensor:
    """The ``(x, y)`` of each pixel."""
    axes = (torch.arange(size, device=device).float() for size in (width, height))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"))[None]


def refined(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    coords = grid(first.shape[2], first.shape[3], flow.device) + flow
    scores = matchops.correlation_lookup(first, second, coords, RADIUS)
    steps = grid(2 * RADIUS + 1, 2 * RADIUS + 1, flow.device).flatten(2)[0] - RADIUS
    votes = (50 * avg_pool2d(scores, 5, 1, 2)).softmax(1)
    return _common.median(flow + torch.einsum("bthw,it->bihw", votes, steps))


def main() -> None:
    args = _common.parser("track", __doc__).parse_args()
    left, right, truth = _common.motorcycle(args.device)
    figure = Figure((12.6, 3.2), layout="constrained")
    panels = figure.subplots(1, 3)
    x, y = FOLLOWED

    flow = left.new_zeros(1, 2, 1, 1)
    for shrink in SHRINK:
        first, second = (_common.patch_features(image, shrink) for image in (left, right))
        flow = 2 * interpolate(flow, first.shape[2:], mode="bilinear")
        dx, dy = (shrink * (flow[0, :, y // shrink, x // shrink] - RADIUS)).tolist()
        side = 2 * RADIUS * shrink
        panels[1].add_patch(Rectangle((x + dx, y + dy), side, side, fill=False, color="cyan"))
        flow = refined(first, second, flow)

    error = (flow[0, 0] + truth).hypot(flow[0, 1])[truth.isfinite()]
    result = f"{(error < 3).float().mean():.1%} within 3 px"
    print(result)
    panels[0].plot(x, y, "+", color="cyan", markersize=12, markeredgewidth=2)
    for axes, image in zip(panels, (left, right), strict=False):
        axes.imshow(image[0].movedim(0, 2).cpu().numpy())
    panels[2].imshow(flow[0].norm(dim=0).cpu().numpy(), vmin=0, vmax=65)
    titles = "a pixel", "the windows in which it looks", f"length of the flow: {result}"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title)
        axes.set_axis_off()
    _common.save(figure, args.output)


if __name__ == "__main__":
    main()
