"""Turns saved runs into the tables of docs/performance.md and the README's chart."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from .race import OURS, Figures, Row

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/images/speed.png"

MODELS = "models"  # the group of whole training steps


class Run(TypedDict):
    group: str
    device: str  # "cuda" or "cpu"
    hardware: str
    software: str
    command: str
    rows: list[Row]


def save(run: Run) -> None:
    RESULTS.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(run), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps(rounded).replace('{"label"', '\n{"label"')  # a line for each workload
    (RESULTS / f"{run['group']}.{run['device']}.json").write_text(text + "\n")


def saved() -> list[Run]:
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _times(figures: Figures | None, unit: float) -> str:
    if figures is None:
        return ""
    both = _number(figures["both"] / unit) if "both" in figures else "none"
    return f"{_number(figures['forward'] / unit)} / {both}"


def _best_peer(row: Row) -> Figures | None:
    if not (peers := row["peers"].values()):
        return None
    both = min(p.get("both", math.inf) for p in peers)
    return Figures(forward=min(p["forward"] for p in peers), both=both)


def _lead(row: Row) -> str:
    ours, best = row["ours"][OURS], _best_peer(row)
    if best is None:
        return ""
    both = f"{best['both'] / ours['both']:.1f}" if math.isfinite(best["both"]) else "none"
    return f"{best['forward'] / ours['forward']:.1f} / {both}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _source(run: Run) -> str:
    return f"{run['hardware']}; {run['software']}; `{run['command']}`."


def _models_section(run: Run) -> str:
    columns = {"both": "step, ms"}
    if run["device"] == "cuda":
        columns |= {"busy": "GPU busy, ms", "peak": "peak MiB"}

    def cell(row: Row, key: str) -> str:
        unit = 1 if key == "peak" else 1000
        both: list[Any] = [*row["peers"].values(), row["ours"][OURS]]
        return " → ".join(_number(figures[key] / unit) for figures in both)

    rows = ([row["label"], *(cell(row, key) for key in columns)] for row in run["rows"])
    table = _table(["model", *columns.values()], rows)
    return f"{_source(run)}\nAs it comes → with matchops.\n\n{table}"


def _section(run: Run) -> str:
    if run["group"] == MODELS:
        return _models_section(run)
    on_gpu, rows = run["device"] == "cuda", run["rows"]
    unit, unit_name = (1, "µs") if on_gpu else (1000, "ms")
    peers = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    variants = list(dict.fromkeys(name for row in rows for name in row["ours"]))[1:]

    def against_peers(row: Row) -> list[str]:
        times = [_times(row["peers"].get(name), unit) for name in peers]
        return [row["label"], _times(row["ours"][OURS], unit), *times, _lead(row)]

    def by_itself(row: Row) -> list[str]:
        cells = [row["label"], *(_times(row["ours"].get(name), unit) for name in variants)]
        if on_gpu:
            ours = row["ours"][OURS]
            host = f"{ours['host']:.0f} / {ours['recording']:.0f}" if "host" in ours else ""
            cells += [host, f"{ours['peak']:.0f} ({ours['results']:.0f})"]
        return cells

    extras = ["host µs", "peak MiB (results)"] if on_gpu else []
    return "\n\n".join(
        [
            f"{_source(run)}\nForward / forward + backward, in {unit_name}.",
            _table(["workload", OURS, *peers, "times faster"], map(against_peers, rows)),
            "matchops in other conditions:",
            _table(["workload", *variants, *extras], map(by_itself, rows)),
        ]
    )


def page_with(runs: list[Run], page: str) -> str:
    """``page`` with each run's tables between ``<!-- group device -->`` and ``<!-- end -->``."""
    for run in runs:
        start, end = f"<!-- {run['group']} {run['device']} -->", "<!-- end -->"
        block = f"{start}\n{_section(run)}\n{end}"
        found = re.search(f"{start}.*?{end}", page, re.DOTALL)
        page = page.replace(found[0], block) if found else f"{page}\n{block}\n"
    return page


def _draw_chart(runs: list[Run]) -> None:
    from matplotlib.figure import Figure

    bars = [
        (
            f"{run['group']} {row['label'].removesuffix(' f32').removesuffix(' ' + run['group'])}",
            row["ours"][OURS]["both"],
            best["both"],
        )
        for run in runs
        for row in run["rows"]
        if row["headline"] and not row["label"].endswith("f16")
        if (best := _best_peer(row)) and math.isfinite(best["both"])
    ]
    if not bars:
        return
    figure = Figure(figsize=(8, 1 + 0.28 * len(bars)), dpi=120, layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh([label for label, *_ in bars], [peer / ours for _, ours, peer in bars])
    axes.bar_label(drawn, [f"{ours:.0f} vs {peer:.0f} µs" for _, ours, peer in bars], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.3, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("float32 forward + backward: times faster than the best peer")
    axes.set_title(", ".join(sorted({run["hardware"] for run in runs})))
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART)


def write() -> None:
    runs = saved()
    PAGE.write_text(page_with(runs, PAGE.read_text()))
    _draw_chart([run for run in runs if run["device"] == "cuda"])
