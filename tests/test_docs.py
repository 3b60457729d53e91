"""The code in the manual and the docstrings runs, and the links and tables are current."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys

import pytest
import torch

import matchops
from benchmarks import report

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


def test_docstrings():
    """By module name: by path, ops/ would be imported a second time and register its ops again."""
    results = [
        doctest.testmod(importlib.import_module(name), globs={"torch": torch, "matchops": matchops})
        for _, name, _ in pkgutil.walk_packages(matchops.__path__, "matchops.")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("code", BLOCKS)
def test_code_block(code):
    assert "assert " in code
    if "torchvision" in code:
        pytest.importorskip("torchvision")
    if "dynamo=True" in code and torch.__version__ < (2, 7):
        pytest.skip("this exporter needs torch 2.7")
    if "install()" in code:  # which would outlast the test
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_tables_are_the_saved_runs():
    for path, text in report.pages(report.saved()).items():
        assert path.read_text() == text
