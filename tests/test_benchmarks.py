"""The benchmarks run and report what they measured. Nothing here asserts a speed."""

import sys

import pytest
import torch

import matchops
from benchmarks import __main__ as command
from benchmarks import correlation, report
from benchmarks.race import Workload

from .helpers import assert_close


def missing():
    raise ImportError("not installed")


def test_a_run_is_saved_and_replaces_its_tables(device, monkeypatch, tmp_path, capsys):
    peers = {
        "PyTorch": lambda: matchops.reference.correlation,
        "absent": missing,
        "compile": missing,
    }
    workload = Workload("tiny", [(1, 2, 4, 4)] * 2, torch.float32, matchops.correlation, peers)
    monkeypatch.setattr(command, "GROUPS", {"correlation": lambda: [workload]})
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--device", device, "--write"])
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    for name, path in ("RESULTS", "results"), ("PAGE", "page.md"), ("CHART", "chart.png"):
        monkeypatch.setattr(report, name, tmp_path / path)
    report.PAGE.write_text(f"before\n<!-- correlation {device} -->\nstale\n<!-- end -->\nafter\n")

    command.main()

    printed = capsys.readouterr().out
    assert "ImportError: not installed" in printed
    assert "compile" not in printed
    ((row,),) = (run["rows"] for run in report.saved())
    assert list(row["peers"]) == ["PyTorch"]
    assert row["peers"]["PyTorch"]["error"] < 1e-5
    page = report.PAGE.read_text()
    assert page.startswith("before\n")
    assert page.endswith("<!-- end -->\nafter\n")
    assert "| workload | matchops | PyTorch | times faster |" in page
    assert "stale" not in page
    assert report.CHART.exists() == (device == "cuda")


@pytest.mark.parametrize(("patch", "step"), [(9, 1), (5, 2)])
def test_the_compiled_peer_computes_the_same(patch, step):
    a, b = torch.randn(2, 1, 3, 6, 7)
    expected = matchops.correlation(a, b, patch, patch_dilation=step, scale=1 / 3)
    assert_close(correlation._unfolded(a, b, patch, step), expected)
