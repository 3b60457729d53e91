"""The choices of setup.py. scripts/dist.sh tests the builds themselves."""

import importlib.util

import pytest

from .helpers import ROOT

CUDA_12_8 = "50 52 60 61 70 75 80 86 87 89 90 100 101 120"
CUDA_13 = "75 80 86 87 88 89 90 100 103 110 120 121"


@pytest.fixture
def architectures(monkeypatch):
    pytest.importorskip("setuptools")
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    setup = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(setup)

    def choose(offered, gpus="", listed=""):
        printed = " ".join(f"compute_{number}" for number in offered.split())
        monkeypatch.setattr(
            setup, "output_of", lambda tool, *_: gpus if tool == "nvidia-smi" else printed
        )
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        return setup.architectures(ROOT)

    return choose


@pytest.mark.parametrize("offered", [CUDA_12_8, CUDA_13])
@pytest.mark.parametrize("gpu", ["7.5", "8.0", "8.7", "8.9", "9.0", "10.3", "11.0", "12.1", "13.0"])
def test_the_default_has_code_for_every_gpu(gpu, offered, architectures):
    def runs(entry):
        version = float(entry.removesuffix("+PTX"))
        return version <= float(gpu) and (entry.endswith("+PTX") or version // 1 == float(gpu) // 1)

    assert any(map(runs, architectures(offered)))


def test_this_machines_gpus_or_a_list_come_first(architectures):
    assert architectures(CUDA_13, "12.0\n8.6\n8.6\n") == ["8.6", "12.0+PTX"]
    assert architectures(CUDA_13, "8.6", "7.5;Hopper") == ["7.5", "9.0+PTX"]
    assert architectures(CUDA_12_8, "11.0") == architectures(CUDA_12_8)
