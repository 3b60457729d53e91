"""Match a real stereo pair from coarse to fine, as today's stereo networks do, with no network.

A group-wise cost volume at a quarter of the size gives the first estimate. At half and at full
size, lookups along each row then move every pixel to the best of the places around its estimate.
The pair is the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.).
"""

import _common
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

import matchops

DISPARITIES, RADIUS, STEPS = 72, 3, 2


def expected(scores: Tensor, candidates: Tensor) -> Tensor:
    """The mean of the candidates along dimension 1, weighted by their smoothed scores."""
    votes = (50 * avg_pool2d(scores, 5, 1, 2)).softmax(1)
    return (votes * candidates.to(votes)[:, None, None]).sum(1, keepdim=True)


def first_estimate(left: Tensor, right: Tensor, count: int) -> Tensor:
    """A group for each colour, of which the worst counts double."""
    volume = matchops.disparity_volume(left, right, count, groups=3)
    return _common.median(expected(volume.sum(1) + volume.amin(1), torch.arange(count)))


def refined(left: Tensor, right: Tensor, coarse: Tensor) -> Tensor:
    disparity = 2 * interpolate(coarse, left.shape[2:], mode="bilinear")
    pyramid = matchops.StereoPyramid(left, right, levels=1, radius=RADIUS)
    columns, taps = torch.arange(left.shape[3]).to(left), torch.arange(-RADIUS, RADIUS + 1)
    for _ in range(STEPS):
        disparity = _common.median(disparity - expected(pyramid(columns - disparity), taps))
    return disparity


def main() -> None:
    args = _common.parser("disparity", __doc__).parse_args()
    *images, truth = _common.motorcycle(args.device)
    figure = Figure((12.6, 3.2), layout="constrained")
    for axes, shrink in zip(figure.subplots(1, 3), (4, 2, 1), strict=True):
        left, right = (_common.patch_features(image, shrink) for image in images)
        if shrink == 4:
            disparity = first_estimate(left, right, DISPARITIES // shrink)
        else:
            disparity = refined(left, right, disparity)
        full = shrink * interpolate(disparity, truth.shape, mode="bilinear")[0, 0]
        share = ((full - truth)[truth.isfinite()].abs() < 1).float().mean()
        print(title := f"at 1/{shrink} of the size: {share:.1%} within 1 px")
        axes.imshow(full.cpu().numpy(), vmin=0, vmax=65)
        axes.set_title(title)
        axes.set_axis_off()
    _common.save(figure, args.output)


if __name__ == "__main__":
    main()
