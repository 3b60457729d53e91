"""Score generated point clouds against real ones: MMD, coverage and 1-NNA, with Chamfer and EMD.

Give two .npy files of [count, points, 3] with equal numbers of points. Without them the real clouds
are patches of the Middlebury 2014 motorcycle that scikit-image ships (Scharstein et al.), and the
"model" draws other patches and blurs them. The metrics are those of Achlioptas et al. (2018) and,
for 1-NNA, of Lopez-Paz and Oquab (2017) as Yang et al. (2019) use it.
"""

import time
from collections.abc import Callable
from pathlib import Path

import _common
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import matchops


def patches(count: int, points: int, device: torch.device) -> Tensor:
    """Each is drawn from the 4,096 points around a random one, and fills the unit ball."""
    scan = _common.scan()[None].to(device)
    centres = scan[:, torch.randint(scan.shape[1], (count,))]
    around = matchops.gather_points(scan, matchops.knn(centres, scan, 4096)[1])[0]
    clouds = around[:, torch.randperm(max(4096, points))[:points] % 4096]
    clouds = clouds - clouds.mean(1, keepdim=True)
    return clouds / clouds.norm(dim=2).amax(1)[:, None, None].clamp_min(1e-9)


def all_distances(distance: Callable[..., Tensor], clouds: Tensor) -> Tensor:
    """``pairwise(distance, clouds, clouds)``, a block at a time for the progress bar."""
    blocks = clouds.split(64 if clouds.is_cuda else 8)
    table = {}
    pairs = [(a, b) for a in range(len(blocks)) for b in range(a, len(blocks))]
    for a, b in tqdm(pairs, distance.__name__, unit="block"):
        table[a, b] = matchops.pairwise(distance, blocks[a], blocks[b]).cpu()
        table[b, a] = table[a, b].T
    order = range(len(blocks))
    return torch.cat([torch.cat([table[a, b] for b in order], 1) for a in order])


def metrics(table: Tensor, generated: int) -> tuple[float, float, float]:
    """From the distances among all clouds, of which the generated ones come first.

    MMD is how far a real cloud is from the nearest generated one, on average. Coverage is the share
    of real clouds that are nearest to some generated one. 1-NNA is how often a cloud's nearest
    neighbour is of its own kind: 50% is perfect.
    """
    across = table[:generated, generated:]
    is_generated = torch.arange(len(table)) < generated
    neighbours = table.clone().fill_diagonal_(torch.inf).argmin(1)
    return (
        across.amin(0).mean().item(),
        len(across.argmin(1).unique()) / across.shape[1],
        (is_generated[neighbours] == is_generated).float().mean().item(),
    )


def draw(tables: dict[str, Tensor], generated: int) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    for axes, (name, table) in zip(figure.subplots(1, 2), tables.items(), strict=True):
        real = table.clone().fill_diagonal_(torch.inf)[generated:]
        nearest = [real[:, :generated].amin(1), real[:, generated:].amin(1)]
        finite = [each[each.isfinite()].numpy() for each in nearest]
        axes.hist(finite, 20, label=["to the nearest generated cloud", "to the nearest real cloud"])
        axes.set(xlabel=name, ylabel="real clouds")
    axes.legend()
    return figure


def main() -> None:
    parser = _common.parser("generative_metrics", __doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the generated and the real clouds")
    parser.add_argument("--clouds", type=_common.positive, help="of each kind: 400, on a CPU 20")
    parser.add_argument("--points", type=_common.positive, default=2048)
    parser.add_argument("--blur", type=float, default=0.05, help="the model's noise")
    args = parser.parse_args()
    if len(args.files) not in (0, 2):
        parser.error("give the generated and the real clouds, or neither")
    if args.files:
        generated, real = (torch.tensor(np.load(f), device=args.device).float() for f in args.files)
        if real.ndim != 3 or generated.shape[1:] != real.shape[1:]:
            shapes = f"{tuple(generated.shape)} and {tuple(real.shape)}"
            parser.error(f"both must be [count, points, 3] with the same points, got {shapes}")
    else:
        torch.manual_seed(0)
        count = args.clouds or (400 if args.device.type == "cuda" else 20)
        generated, real = patches(2 * count, args.points, args.device).chunk(2)
        generated = generated + args.blur * torch.randn_like(generated)

    print(f"{len(generated)} generated and {len(real)} real clouds of {real.shape[1]:,} points")
    tables, clouds = {}, torch.cat([generated, real])
    for name, distance, per in (
        ("Chamfer", matchops.chamfer, 1),
        ("EMD", matchops.emd, real.shape[1]),
    ):
        began = time.perf_counter()
        tables[name] = all_distances(distance, clouds) / per
        seconds = time.perf_counter() - began
        mmd, coverage, accuracy = metrics(tables[name], len(generated))
        print(
            f"{name}: MMD {mmd:.5f}, coverage {coverage:.1%}, 1-NNA {accuracy:.1%}, {seconds:.1f} s"
        )
    _common.save(draw(tables, len(generated)), args.output)


if __name__ == "__main__":
    main()
