"""Compiles kernels/ into matchops._C. docs/installing.md describes the environment variables."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

KERNELS = Path("kernels")

# For a machine without a GPU, as far as its nvcc knows them. sm_89 runs the code for sm_86.
ARCHITECTURES = ["7.5", "8.0", "8.6", "9.0", "10.0", "11.0", "12.0"]
# PTX runs on its own architecture and later ones. CUDA 12 cannot compile for sm_110, so the PTX
# that serves unlisted GPUs must be older than that.
NEWEST_PTX = 10.0
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
}

LINUX = sys.platform == "linux"
COMMON_FLAGS = ["-O3", "-std=c++17"]
CXX_FLAGS = [
    *COMMON_FLAGS,
    *(["-fopenmp"] if LINUX else []),
    *("-g0", "-fvisibility=hidden", "-DNDEBUG", "-Wno-psabi"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fwrapv"),
]
NVCC_FLAGS = [*COMMON_FLAGS, "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]
LINK_FLAGS = ["-fopenmp", "-Wl,--exclude-libs,ALL"] if LINUX else []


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
        return " ".join(NAMED_ARCHITECTURES.get(entry, entry) for entry in listed).split()
    offered = re.findall(r"compute_(\d+)(\d)", output_of(toolkit / "bin/nvcc", "--list-gpu-arch"))
    known = {".".join(version) for version in offered}
    gpus = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
    if gpus and known.issuperset(gpus):
        wanted = sorted(set(gpus), key=float)
        with_ptx = wanted[-1]
    else:
        wanted = [entry for entry in ARCHITECTURES if entry in known]
        with_ptx = [entry for entry in wanted if float(entry) <= NEWEST_PTX][-1]
    return [f"{entry}+PTX" if entry == with_ptx else entry for entry in wanted]


def gencode_flags(entries: list[str]) -> list[str]:
    """Given these, torch adds none of its own, which know only the GPUs of its own time."""
    flags = []
    for entry in entries:
        if not (parts := re.fullmatch(r"(\d+)\.(\d[a-z]?)(\+PTX)?", entry)):
            sys.exit(
                'matchops: TORCH_CUDA_ARCH_LIST must have entries like "8.6", "9.0+PTX" or '
                f'"Ampere", got {entry!r}'
            )
        number = parts[1] + parts[2]
        for code in ["sm", "compute"] if parts[3] else ["sm"]:
            flags.append(f"-gencode=arch=compute_{number},code={code}_{number}")
    return flags


def override_torch(toolkit: Path | None) -> None:
    """Every change to torch's build helpers.

    They are written for extensions that link torch, and so must use the CUDA that torch was built
    with. This one takes only pybind11's headers from torch, so any toolkit serves.
    """
    # Beside a ROCm torch they would translate the sources to HIP.
    cpp_extension.IS_HIP_EXTENSION = False
    if toolkit is None:
        return
    # Beside a CPU-only torch they do not look for a toolkit.
    cpp_extension.CUDA_HOME = str(toolkit)
    # They refuse a toolkit whose major version is not torch's.
    cpp_extension._check_cuda_version = lambda *_, **__: None
    # They track the headers of .cu files only if torch names a CUDA version, whichever it is.
    torch.version.cuda = torch.version.cuda or "12.0"


def files(*suffixes: str) -> list[str]:
    return sorted(str(path) for path in KERNELS.rglob("*") if path.suffix in suffixes)


def extension(toolkit: Path | None) -> Extension:
    override_torch(toolkit)
    options = {
        "include_dirs": [str(KERNELS.resolve())],
        "depends": files(".h", ".cuh"),
        "extra_link_args": LINK_FLAGS,
    }
    if toolkit is None:
        print("matchops: building for the CPU only; set MATCHOPS_CUDA=1 to require CUDA")
        module = CppExtension("matchops._C", files(".cpp"), extra_compile_args=CXX_FLAGS, **options)
        module.libraries, module.library_dirs = [], []  # in place of torch's
        return module
    entries = architectures(toolkit)
    print(f"matchops: building with {toolkit} for {' '.join(entries)}")
    listed = f'-DMATCHOPS_CUDA_ARCHITECTURES="{" ".join(entries)}"'
    module = CUDAExtension(
        "matchops._C",
        files(".cpp", ".cu"),
        define_macros=[("MATCHOPS_WITH_CUDA", None)],
        extra_compile_args={
            "cxx": CXX_FLAGS,
            "nvcc": [*NVCC_FLAGS, *gencode_flags(entries), listed],
        },
        **options,
    )
    # In place of torch's libraries and the shared CUDA runtime.
    module.libraries = ["cudart_static", "rt", "dl", "pthread"]
    module.library_dirs = [
        str(path.parent)
        for folder in ("lib64", "lib", "targets/*/lib")
        for path in toolkit.glob(f"{folder}/libcudart_static.a")
    ]
    return module


class Build(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # An editable install would compile in a temporary folder, and the next build start over.
        self.build_temp = f"build/{sysconfig.get_config_var('SOABI')}"


if __name__ == "__main__":
    # ninja comes as a Python package, whose environment need not have been activated.
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")
    setup(ext_modules=[extension(find_toolkit())], cmdclass={"build_ext": Build})
