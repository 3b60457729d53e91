"""Builds matchops._C from kernels/ with ninja. Neither the module nor its build needs torch.

MATCHOPS_CUDA=1 or 0   require or leave out the CUDA kernels; by default they are built if nvcc is
CUDA_HOME              the toolkit to use; by default that of the nvcc on PATH, or /usr/local/cuda
TORCH_CUDA_ARCH_LIST   the architectures; by default this machine's GPUs, or all if it has none
MAX_JOBS               how many compilers run at once
CXX, CFLAGS, CXXFLAGS, LDFLAGS, and CC for nvcc's host compiler, mean what they always do
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import pybind11
from ninja.ninja_syntax import Writer, escape
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("kernels")
# pip's builds and setup.py's share this folder, and all Pythons share the objects of the kernels.
OBJECTS = Path("build/objects")
FOR_THIS_PYTHON = OBJECTS / sysconfig.get_config_var("SOABI")
BINDINGS = {"binding.cpp", "module.cpp"}  # the sources that include Python

ARCHITECTURES = ["7.5", "8.0", "8.6", "9.0", "10.0", "12.0"]  # 8.9 runs the code for 8.6
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
}

OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
COMMON_FLAGS = ["-O3", "-std=c++17", f"-I{KERNELS}"]
CXX_FLAGS = [
    *COMMON_FLAGS,
    *OPENMP,
    *("-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fwrapv", "-DNDEBUG"),
    *("-Wall", "-Wno-psabi"),
]
NVCC_FLAGS = [
    *COMMON_FLAGS,
    *("-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all", "--expt-relaxed-constexpr"),
    # Half types are converted and multiplied only where the source says so.
    *("-D__CUDA_NO_HALF_OPERATORS__", "-D__CUDA_NO_HALF2_OPERATORS__"),
    *("-D__CUDA_NO_HALF_CONVERSIONS__", "-D__CUDA_NO_BFLOAT16_CONVERSIONS__"),
]
LINK_FLAGS = (
    [*OPENMP, "-Wl,--exclude-libs,ALL"]
    if sys.platform == "linux"
    else ["-undefined", "dynamic_lookup"]
)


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
    wanted = gpus if gpus and known.issuperset(gpus) else ARCHITECTURES
    *older, newest = sorted(known.intersection(wanted), key=float)
    return [*older, f"{newest}+PTX"]


def gencode_flags(entries: list[str]) -> list[str]:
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


def variable(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def quoted(words: Sequence[str | Path]) -> str:
    return escape(shlex.join(map(str, words)))


def write_rules(ninja: Writer, toolkit: Path | None) -> None:
    """A rule for each kind of source, named by its suffix or "binding", and "link"."""
    compiler = variable("CXX", "c++")
    cxx = [*compiler, *CXX_FLAGS, *variable("CFLAGS"), *variable("CXXFLAGS")]
    python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    libraries = [*LINK_FLAGS, *variable("LDFLAGS")]

    def compiles(rule: str, command: Sequence[str | Path]) -> None:
        line = f"{quoted(command)} -MMD -MF $out.d -c $in -o $out"
        ninja.rule(rule, line, description="$in", depfile="$out.d", deps="gcc")

    if toolkit is None:
        print("matchops: building for the CPU only; set MATCHOPS_CUDA=1 to require CUDA")
    else:
        entries = architectures(toolkit)
        print(f"matchops: building with {toolkit} for {' '.join(entries)}")
        cuda = "-DMATCHOPS_WITH_CUDA"
        cxx.append(cuda)
        python.append(f'-DMATCHOPS_CUDA_ARCHITECTURES="{" ".join(entries)}"')
        host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
        compiles("cu", [toolkit / "bin/nvcc", *host, *NVCC_FLAGS, cuda, *gencode_flags(entries)])
        for folder in "lib64", "lib", "targets/*/lib":
            libraries += [
                f"-L{path.parent}" for path in toolkit.glob(f"{folder}/libcudart_static.a")
            ]
        libraries += ["-lcudart_static", "-lrt", "-ldl", "-lpthread"]
    compiles("cpp", cxx)
    compiles("binding", [*cxx, *python])
    line = f"{quoted(compiler)} -shared $in {quoted(libraries)} -o $out"
    ninja.rule("link", line, description="$out")


class Build(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        toolkit, objects = find_toolkit(), []
        script, module = FOR_THIS_PYTHON / "build.ninja", FOR_THIS_PYTHON / "_C.so"
        FOR_THIS_PYTHON.mkdir(parents=True, exist_ok=True)
        with script.open("w") as file:
            ninja = Writer(file)
            ninja.variable("builddir", str(OBJECTS))
            write_rules(ninja, toolkit)
            for source in map(Path, extension.sources):
                rule = "binding" if source.name in BINDINGS else source.suffix[1:]
                if toolkit or rule != "cu":
                    folder = FOR_THIS_PYTHON if rule == "binding" else OBJECTS
                    objects.append(f"{folder / source}.o")
                    ninja.build(objects[-1:], rule, [str(source)])
            ninja.build([str(module)], "link", objects)
        jobs = [f"-j{count}" for count in variable("MAX_JOBS")]
        if subprocess.call(["ninja", "-f", script, *jobs]):
            sys.exit("matchops: the build failed; the compiler's messages are above")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module, target)


# ninja comes as a Python package, whose environment need not have been activated.
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")
SOURCES = sorted(str(path) for path in KERNELS.rglob("*") if path.suffix in (".cpp", ".cu"))
setup(ext_modules=[Extension("matchops._C", SOURCES)], cmdclass={"build_ext": Build})
