"""Sample a real scan, group the points around the samples, and estimate surface normals.

The scan is the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.), with its
343,274 known disparities turned into points.
"""

import time

import _common
import torch
from matplotlib.figure import Figure
from torch import Tensor

import matchops


def normals(neighbours: Tensor) -> Tensor:
    """The direction in which each group of ``[N, k, 3]`` is thinnest, towards the camera."""
    centred = neighbours - neighbours.mean(1, keepdim=True)
    thinnest = torch.linalg.eigh((centred.mT @ centred).cpu()).eigenvectors[..., 0].to(centred)
    return thinnest * -(thinnest * neighbours[:, 0]).sum(1, keepdim=True).sign()


def draw(cloud: Tensor, centres: Tensor, groups: Tensor, directions: Tensor) -> Figure:
    """As the camera sees them."""
    figure = Figure((13.5, 3.4), layout="constrained")
    panels = figure.subplots(1, 3)
    pixels = (cloud[:, :2] / cloud[:, 2:]).cpu()
    owners = torch.arange(len(groups)).view(-1, 1).expand(groups.shape)[groups.cpu() >= 0]
    for axes in panels[:2]:
        axes.scatter(*pixels.T, 0.3, cloud[:, 2].cpu(), cmap="Greys", vmin=0, vmax=9, lw=0)
    panels[0].scatter(*pixels[centres.cpu()].T, 6, "crimson", lw=0)
    panels[1].scatter(*pixels[groups[groups >= 0].cpu()].T, 0.5, owners % 10, cmap="tab10", lw=0)
    panels[2].scatter(*pixels.T, 0.5, (0.5 - directions.cpu() / 2).clamp(0, 1), lw=0)
    titles = f"{len(centres)} farthest points", "a ball around each", "normals"
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, aspect="equal")
        axes.invert_yaxis()
        axes.set_axis_off()
    return figure


def main() -> None:
    parser = _common.parser("normals", __doc__)
    parser.add_argument("--samples", type=_common.positive, default=1024)
    parser.add_argument("--neighbours", type=_common.positive, default=24, help="for a normal")
    parser.add_argument("--radius", type=float, default=0.03, help="of a ball, in metres")
    args = parser.parse_args()
    cloud = _common.scan()[None].to(args.device)

    began = time.perf_counter()
    taken = matchops.farthest_points(cloud, min(args.samples, cloud.shape[1]))
    centres = matchops.gather_points(cloud, taken)
    groups = matchops.ball_query(centres, cloud, args.radius, 512)
    neighbours = matchops.gather_points(cloud, matchops.knn(cloud, cloud, args.neighbours)[1])
    gap = matchops.nearest(cloud, centres, squared=False)[0].max().item()
    print(f"{cloud.shape[1]:,} points searched in {time.perf_counter() - began:.3f} s")
    print(f"every point is within {gap:.3f} m of a sample")

    directions = normals(neighbours[0])
    floor = directions[cloud[0, :, 1] / cloud[0, :, 2] > 0.22]  # the image's lowest rows
    spread = (floor @ floor.mean(0) / floor.mean(0).norm()).clamp_max(1).acos().rad2deg().median()
    print(f"half of the floor's normals are within {spread:.1f} degrees of their mean")
    _common.save(draw(cloud[0], taken[0], groups[0], directions), args.output)


if __name__ == "__main__":
    main()
