"""Builds matchops._C from kernels/, with torch's build tools but without linking torch.

MATCHOPS_CUDA=1 or 0   require or leave out the CUDA kernels; by default they are built if nvcc is
CUDA_HOME              the toolkit to use; by default that of the nvcc on PATH, or /usr/local/cuda
TORCH_CUDA_ARCH_LIST   the architectures; by default this machine's GPUs, or all if it has none
MAX_JOBS               how many compilers run at once
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

KERNELS = Path("kernels")
ARCHITECTURES = ["7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"]


def output_of(*command: str | Path) -> str:
    """What a command prints, or nothing if it cannot be run or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError):
        return ""


def find_toolkit() -> Path | None:
    """The root of the CUDA toolkit to build with, or None for a CPU-only build."""
    choice = os.environ.get("MATCHOPS_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"matchops: MATCHOPS_CUDA must be 0 or 1, got {choice!r}")
    if choice == "0":
        return None
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    for nvcc in (named and f"{named}/bin/nvcc", shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc"):
        # What is on PATH may be a wrapper script, so ask nvcc itself where it lives.
        steps = output_of(nvcc, "--dryrun", "-x", "cu", "-E", os.devnull) if nvcc else ""
        if here := re.search(r"_HERE_=(.+)", steps):
            return Path(here[1]).resolve().parent
    if choice == "1":
        sys.exit("matchops: MATCHOPS_CUDA=1, but no working nvcc is in CUDA_HOME or on PATH")
    return None


def architectures(toolkit: Path) -> list[str]:
    """Entries as in TORCH_CUDA_ARCH_LIST, such as "8.6" or "9.0+PTX"."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        return listed
    offered = re.findall(r"compute_(\d+)(\d)", output_of(toolkit / "bin/nvcc", "--list-gpu-arch"))
    known = {".".join(version) for version in offered}
    gpus = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
    wanted = gpus if gpus and known.issuperset(gpus) else ARCHITECTURES
    *older, newest = sorted(known.intersection(wanted), key=float)
    return [*older, f"{newest}+PTX"]


def gencode_flags(entries: list[str]) -> list[str]:
    """nvcc's flags for the entries, which may be newer than the installed torch knows.

    A list with names such as "Ampere" gives no flags, and torch then translates it itself.
    """
    flags = []
    for entry in entries:
        if not (parts := re.fullmatch(r"(\d+)\.(\d[a-z]?)(\+PTX)?", entry)):
            return []
        number = parts[1] + parts[2]
        for code in ["sm", "compute"] if parts[3] else ["sm"]:
            flags.append(f"-gencode=arch=compute_{number},code={code}_{number}")
    return flags


def sources(*suffixes: str) -> list[str]:
    return sorted(str(path) for path in KERNELS.rglob("*") if path.suffix in suffixes)


def extension() -> Extension:
    openmp = ["-fopenmp"] if sys.platform == "linux" else []
    common = ["-O3", "-std=c++17"]
    cxx = [*common, *openmp, "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"]
    toolkit = find_toolkit()
    if toolkit is None:
        print("matchops: building for the CPU only; set MATCHOPS_CUDA=1 to require CUDA")
        module = cpp_extension.CppExtension("matchops._C", sources(".cpp"))
        module.extra_compile_args = cxx
        module.libraries, module.library_dirs = [], []
    else:
        entries = architectures(toolkit)
        print(f"matchops: building with {toolkit} for {' '.join(entries)}")
        # Nothing here touches torch's CUDA, so it does not matter which one torch has, if any. But
        # only a torch that has one lets nvcc report the headers that a rebuild depends on.
        cpp_extension.CUDA_HOME = str(toolkit)
        cpp_extension._check_cuda_version = lambda *_: None
        torch.version.cuda = torch.version.cuda or "12.8"
        module = cpp_extension.CUDAExtension("matchops._C", sources(".cpp", ".cu"))
        module.extra_compile_args = {
            "cxx": [*cxx, f'-DMATCHOPS_CUDA_ARCHITECTURES="{" ".join(entries)}"'],
            "nvcc": [*common, "-Xcompiler=-fvisibility=hidden", *gencode_flags(entries)],
        }
        module.define_macros = [("MATCHOPS_WITH_CUDA", None)]
        module.libraries = ["cudart_static", "rt", "dl", "pthread"]
        module.library_dirs = [
            str(library.parent)
            for folder in ("lib64", "lib", "targets/*/lib")
            for library in toolkit.glob(f"{folder}/libcudart_static.a")
        ]
    module.include_dirs = [str(KERNELS.resolve()), pybind11.get_include()]
    module.extra_link_args = [*openmp, *(["-Wl,--exclude-libs,ALL"] if openmp else [])]
    return module


class Build(cpp_extension.BuildExtension):
    """Keeps objects in one place, so that pip's builds and setup.py's reuse each other's."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp = f"build/objects.{sysconfig.get_config_var('SOABI')}"


# ninja comes as a Python package, whose environment need not have been activated.
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")
setup(ext_modules=[extension()], cmdclass={"build_ext": Build})
