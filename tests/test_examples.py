import re
import runpy
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image

from matchops._runtime import native

from .helpers import ROOT


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *args])
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        assert Image.open(tmp_path / f"out/{name}.png").width > 500
        return capsys.readouterr().out

    return run


@pytest.fixture
def stereo(example):
    return partial(example, "stereo")


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern.replace("#", r"([\d.]+)"), text)]


def test_align(example, device):
    printed = example("align", "--device", device)
    before, after = numbers("# dB", printed)
    assert after > before + 8
    assert numbers("#% of", printed)[0] > 55


def test_learn_alignment(example, device):
    printed = example("learn_alignment", "--device", device, "--steps", "80")
    before, after = numbers("# dB", printed)
    assert after > before + 7
    assert numbers("#% of", printed)[0] > 60


def test_attend(example, device):
    before, after = numbers("# (?:before|after)", example("attend", "--device", device))
    assert after < before / 5


def test_disparity(example, device):
    quarter, half, full = numbers("#% within", example("disparity", "--device", device))
    assert quarter < half < full
    assert full > 78


def test_track(example, device):
    assert numbers("#% within", example("track", "--device", device))[0] > 78


@pytest.mark.parametrize(("loss", "gain"), [("approx_emd", 15), ("emd", 15), ("chamfer", 1.25)])
def test_fit_cloud(loss, gain, example, device):
    printed = example("fit_cloud", "--device", device, "--points", "1024", "--loss", loss)
    before, after = numbers("# (?:before|after)", printed)
    assert after < before / gain


def test_generative_metrics(example, device):
    sizes = "--device", device, "--clouds", "30", "--points", "128"
    sharp, blurred = (example("generative_metrics", *sizes, "--blur", b) for b in ("0", "0.3"))
    assert all(25 < accuracy < 70 for accuracy in numbers("1-NNA #%", sharp))
    assert [accuracy > 85 for accuracy in numbers("1-NNA #%", blurred)] == [True, True]


def test_generative_metrics_of_files(example, tmp_path):
    """Clouds of one point: 0 and 1 are generated, and 0.25, 5 and 7 are real."""
    for name, places in ("a", [0, 1]), ("b", [0.25, 5, 7]):
        np.save(tmp_path / name, np.array(places)[:, None, None] * [1, 0, 0])
    printed = example("generative_metrics", "a.npy", "b.npy")
    assert "EMD: MMD 3.41667, coverage 33.3%, 1-NNA 40.0%" in printed


def test_normals(example, device):
    printed = example("normals", "--device", device)
    assert numbers("within # m", printed)[0] < 0.12
    assert numbers("within # degrees", printed)[0] < 6


def test_new_view(example, device):
    assert numbers("# dB", example("new_view", "--device", device)) == [25.9, 28.3]


def test_motion3d(example, device):
    pytest.importorskip("nibabel")
    assert max(numbers("off by #", example("motion3d", "--device", device))) < 0.05


def test_stereo_on_the_motorcycle(stereo, device):
    with native.strategies() as ran:
        printed = stereo("--device", device)
    assert float(re.search(r"matchops .* ms +([\d.]+)% of pixels", printed)[1]) >= 82
    if device == "cuda" and native.cuda_arch(0) >= 80:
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
        (["--device", "gpu"], "must be cpu or cuda"),
    ],
)
def test_stereo_mistakes(args, message, stereo, tmp_path, capsys):
    Image.new("RGB", (8, 6)).save(tmp_path / "a.png")
    Image.new("RGB", (9, 6)).save(tmp_path / "b.png")
    with pytest.raises(SystemExit):
        stereo(*args)
    assert message in capsys.readouterr().err
