"""Turns saved runs into the pages beside them, the manual's tables and the README's chart."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict

from .race import COMPILED, OURS, Figures, Row

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/images/speed.png"

MODELS = "models"  # the group of whole training steps
HEADLINE = "headline"  # the other groups' headline rows in float32, timed in a run of their own
_WRONG = 3e-3  # a peer whose result is further than this from matchops', by norm, is marked


class Run(TypedDict):
    group: str
    device: str  # "cuda" or "cpu"
    hardware: str
    software: str
    rows: list[Row]


def _merged(earlier: list[Row], rows: list[Row], whole: bool) -> list[Row]:
    """A peer that was not timed keeps its earlier figures, and so does a row unless ``whole``."""
    merged = {row["label"]: row for row in earlier}
    for row in rows:
        known = merged[row["label"]]["peers"] if row["label"] in merged else {}
        kept = {name: known[name] for name in row["untimed"] if name in known}
        merged[row["label"]] = row = row.copy()
        row["peers"] = kept | row["peers"]
        row["untimed"] = [name for name in row["untimed"] if name not in kept]
    return [merged[row["label"]] for row in rows] if whole else list(merged.values())


def save(run: Run, whole: bool) -> None:
    """Add a run to the saved one if that had the same hardware and software, or else replace it."""
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{run['group']}.{run['device']}.json"
    earlier = json.loads(path.read_text()) if path.exists() else None
    if earlier and _source(earlier) == _source(run):
        run = run.copy()
        run["rows"] = _merged(earlier["rows"], run["rows"], whole)
    rounded = json.loads(json.dumps(run), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps(rounded).replace('{"label"', '\n{"label"')  # a line for each workload
    path.write_text(text + "\n")


def saved() -> list[Run]:
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _is_wrong(figures: Figures) -> bool:
    return not figures["error"] <= _WRONG


def _times(figures: Figures | None, unit: float, peer: bool = False) -> str:
    if figures is None:
        return ""
    both = _number(figures["both"] / unit) if "both" in figures else "none"
    return (
        f"{_number(figures['forward'] / unit)} / {both}{' (wrong)' * (peer and _is_wrong(figures))}"
    )


def _has_strongest_peer(row: Row) -> bool:
    """Any peer that was not timed could be that, and on many rows it is the compiled one."""
    return not row["untimed"] and any(name.startswith(COMPILED) for name in row["peers"])


def _fastest_peer(row: Row, key: Literal["forward", "both"]) -> str:
    return min(row["peers"], key=lambda name: row["peers"][name].get(key, math.inf))


def _lead(row: Row, key: Literal["forward", "both"]) -> float:
    return row["peers"][_fastest_peer(row, key)][key] / row["ours"][OURS][key]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _source(run: Run) -> str:
    return f"{run['hardware']}; {run['software']}."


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

    leads = ["times faster"] if any(map(_has_strongest_peer, rows)) else []

    def against_peers(row: Row) -> list[str]:
        times = [_times(row["peers"].get(name), unit, peer=True) for name in peers]
        cells = [row["label"], _times(row["ours"][OURS], unit), *times]
        if not _has_strongest_peer(row):
            return cells + [""] * len(leads)
        return [*cells, f"{_lead(row, 'forward'):.1f} / {_lead(row, 'both'):.1f}"]

    def by_itself(row: Row) -> list[str]:
        cells = [row["label"], *(_times(row["ours"].get(name), unit) for name in variants)]
        if on_gpu:
            ours = row["ours"][OURS]
            host = f"{ours['host']:.0f} / {ours['recording']:.0f}" if "host" in ours else ""
            cells += [host, f"{ours['peak']:.0f} ({ours['results']:.0f})" if "peak" in ours else ""]
        return cells

    extras = ["host µs", "peak MiB (results)"] if on_gpu else []
    return "\n\n".join(
        [
            f"{_source(run)}\nForward / forward + backward, in {unit_name}.",
            _table(["workload", OURS, *peers, *leads], map(against_peers, rows)),
            "matchops in other conditions:",
            _table(["workload", *variants, *extras], map(by_itself, rows)),
        ]
    )


def _is_headline(run: Run) -> bool:
    return (run["group"], run["device"]) == (HEADLINE, "cuda")


def _headline_section(run: Run) -> str:
    def cells(row: Row) -> list[str]:
        ours, lead = row["ours"][OURS], ["", "", ""]
        if _has_strongest_peer(row):
            time = row["peers"][_fastest_peer(row, "both")]["both"]
            lead = [_peer_in_words(row), _number(time), f"{_lead(row, 'both'):.1f}"]
        wall = _number(ours["wall"]) if "wall" in ours else ""
        return [row["headline"], _number(ours["both"]), wall, *lead]

    header = ["workload", "GPU µs", "eager step µs", "fastest peer", "its GPU µs", "times faster"]
    return f"{_source(run)}\n\n{_table(header, map(cells, run['rows']))}"


def _with_block(page: str, name: str, text: str) -> str:
    start, end = f"<!-- {name} -->", "<!-- end -->"
    block = f"{start}\n{text}\n{end}"
    found = re.search(f"{start}.*?{end}", page, re.DOTALL)
    return page.replace(found[0], block) if found else f"{page}\n{block}\n"


def pages(runs: list[Run]) -> dict[Path, str]:
    """Each page's text, with a run's tables between ``<!-- group device -->`` and ``<!-- end -->``.
    The manual has the headline rows and the models, and every other group a page of its own."""
    texts = {PAGE: PAGE.read_text()}
    for run in filter(_is_headline, runs):
        texts[PAGE] = _with_block(texts[PAGE], HEADLINE, _headline_section(run))
    for run in runs:
        path = PAGE if run["group"] == MODELS else RESULTS / f"{run['group']}.md"
        text = texts.get(path) or (path.read_text() if path.exists() else "")
        texts[path] = _with_block(text, f"{run['group']} {run['device']}", _section(run))
    return texts


def _peer_in_words(row: Row) -> str:
    name = _fastest_peer(row, "both")
    words = "torch.compile" if name.startswith(COMPILED) else name
    return words + ", whose result is wrong" * _is_wrong(row["peers"][name])


def _draw_chart(run: Run) -> None:
    from matplotlib.figure import Figure

    rows = list(filter(_has_strongest_peer, run["rows"]))
    if not rows:
        return
    leads = [_lead(row, "both") for row in rows]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(rows)), dpi=110, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["headline"] for row in rows], leads)
    notes = (f"{lead:.1f}x  {_peer_in_words(row)}" for lead, row in zip(leads, rows, strict=True))
    axes.bar_label(bars, list(notes), padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.45, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times faster than the fastest alternative, which is named")
    hardware = run["hardware"]
    figure.suptitle(f"GPU time of one operator, forward and backward in float32 ({hardware})")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART)


def write() -> None:
    runs = saved()
    for path, text in pages(runs).items():
        path.write_text(text)
    for run in filter(_is_headline, runs):
        _draw_chart(run)
