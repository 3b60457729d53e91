import re
import runpy
import sys

import numpy as np
import pytest
from PIL import Image

from matchops import _native

from .helpers import ROOT


@pytest.fixture
def stereo(monkeypatch, capsys, tmp_path):
    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["stereo.py", *args])
        runpy.run_path(str(ROOT / "examples/stereo.py"), run_name="__main__")
        assert Image.open(tmp_path / "out/stereo.png").width > 500
        return capsys.readouterr().out

    return run


def test_stereo_on_the_motorcycle(stereo, device):
    with _native.strategies() as ran:
        printed = stereo("--device", device)
    assert float(re.search(r"matchops .* ms +([\d.]+)% of pixels", printed)[1]) >= 82
    if device == "cuda" and _native.cuda_arch(0) >= 80:
        assert ran >= {"correlation.banded_forward.planar", "correlation.box_sliding"}


def test_stereo_on_named_images(stereo, tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**16, (30, 50), np.uint16)
    Image.fromarray(noise).save(tmp_path / "left.png")
    Image.fromarray((np.roll(noise, -3, 1) >> 8).astype(np.uint8)).save(tmp_path / "right.png")
    assert "50x30 pixels, 9 disparities" in stereo("left.png", "right.png", "--max-disparity", "7")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a.png"], "give a left and a right image"),
        (["a.png", "b.png"], "the same size, got 8x6 and 9x6"),
        (["a.png", "missing.png"], "cannot read missing.png"),
        (["--max-disparity", "0"], "must be positive"),
    ],
)
def test_stereo_mistakes(args, message, stereo, tmp_path, capsys):
    Image.new("RGB", (8, 6)).save(tmp_path / "a.png")
    Image.new("RGB", (9, 6)).save(tmp_path / "b.png")
    with pytest.raises(SystemExit):
        stereo(*args)
    assert message in capsys.readouterr().err
