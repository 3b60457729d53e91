"""Time matchops beside plain PyTorch and whichever peers are installed."""

import argparse
import platform
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

import matchops

from . import (
    attention,
    clouds,
    correlation,
    deform,
    deform_conv,
    lookup,
    models,
    neighbours,
    report,
    splat,
    stereo,
)
from .race import COMPILED, Row, Workload, race

GROUPS = {
    "correlation": correlation.workloads,
    "deform": deform.workloads,
    "deform_conv": deform_conv.workloads,
    "approx_emd": clouds.approx_emd,
    "splat": splat.workloads,
    "lookup": lookup.workloads,
    "stereo": stereo.workloads,
    "attention": attention.workloads,
    "emd": clouds.emd,
    "chamfer": clouds.chamfer,
    "knn": neighbours.knn,
    "ball_query": neighbours.ball_query,
    "farthest": neighbours.farthest,
    "gather": neighbours.gather,
}


def _is_headline(workload: Workload) -> bool:
    return bool(workload.headline) and workload.dtype == torch.float32


def _workloads(group: str, device: str) -> list[Workload]:
    if group == report.HEADLINE:
        return [w for workloads in GROUPS.values() for w in workloads() if _is_headline(w)]
    return [w for w in GROUPS[group]() if device == "cuda" or w.on_cpu or _is_headline(w)]


def _races(group: str, device: str, only: str, wanted: Callable[[str], bool]) -> list[Row]:
    if group == report.MODELS:
        return models.races(device, only, wanted)
    chosen = (w for w in _workloads(group, device) if only in w.label)
    return [race(workload, device, wanted) for workload in chosen]


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    known = [*GROUPS, report.HEADLINE, report.MODELS]
    parser.add_argument(
        "groups", nargs="*", help=f"of {', '.join(known)}; default: all but the last two"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument("--only", default="", metavar="TEXT", help="workloads with it in the name")
    parser.add_argument("--alone", action="store_true", help="skip the peers")
    parser.add_argument("--compile", action="store_true", help="add torch.compile; takes minutes")
    parser.add_argument("--write", action="store_true", help="save the run and update the docs")
    parser.add_argument(
        "--render", action="store_true", help="only update the docs from saved runs"
    )
    args = parser.parse_args()
    if unknown := set(args.groups) - set(known):
        parser.error(f"no group is named {', '.join(sorted(unknown))}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but torch sees no GPU")
    if args.write and args.alone and report.MODELS in args.groups:
        parser.error("a model's two versions are timed in turns, so --write cannot go with --alone")
    return args


def main() -> None:
    args = _arguments()
    if args.render:
        return report.write()
    warnings.simplefilter("ignore")
    # The first such call imports for seconds, which the CPU's clock would take for a slow step.
    one = torch.ones(1, requires_grad=True)
    torch.autograd.grad(2 * one, one, one)
    hardware = _hardware(args.device)
    software = f"matchops {matchops.__version__}, torch {torch.__version__}"
    print(f"{hardware}; {software}\nforward µs, forward + backward µs, distance from matchops")

    def wanted(peer: str) -> bool:
        return not args.alone and (args.compile or not peer.startswith(COMPILED))

    for group in args.groups or GROUPS:
        rows = _races(group, args.device, args.only, wanted)
        if args.write:
            run = report.Run(
                group=group,
                device=args.device,
                hardware=hardware,
                software=software,
                rows=rows,
            )
            report.save(run, whole=not args.only)
            report.write()


if __name__ == "__main__":
    main()
