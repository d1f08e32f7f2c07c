"""Finds the compilers and PyTorch's files, without importing torch."""

import ast
import hashlib
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rlkernel.errors import MachineError
from rlkernel.grading.sandbox.jail import cuda_home, cxx_name


@dataclass(frozen=True)
class Cuda:
    nvcc: tuple[str, ...]  # with the flags that PyTorch always gives it
    includes: tuple[Path, ...]  # the toolkit's, then those of NVIDIA's wheels, since a toolkit may lack cuBLAS
    libraries: tuple[Path, ...]


@dataclass(frozen=True)
class Toolchain:
    cxx: str
    standard: str
    torch: Path
    python_include: Path
    cuda: Cuda | None
    fingerprint: str  # changes with anything here that could change a build

    def includes(self, with_cuda: bool) -> list[Path]:
        torch = self.torch / "include"
        cuda = self.cuda.includes if self.cuda and with_cuda else ()
        return [torch, torch / "torch/csrc/api/include", *cuda, self.python_include]


@cache
def find_toolchain(gpu: bool) -> Toolchain:
    cxx = shutil.which(name := cxx_name())
    if not cxx:
        raise MachineError(f"there is no C++ compiler called {name}: install g++, or name one in CXX")
    package = importlib.util.find_spec("torch")
    if not package or not package.origin:
        raise MachineError("PyTorch is not installed")
    torch = Path(package.origin).parent
    python_include = python_headers()
    if not (python_include / "Python.h").exists():
        raise MachineError(f"Python.h is not in {python_include}: install Python's headers (python3-dev)")
    stock = (torch / "utils/cpp_extension.py").read_text()
    cuda = _find_cuda(torch, stock) if gpu else None
    programs = [Path(program).stat() for program in (cxx, *(cuda.nvcc[:1] if cuda else ()))]
    identity = [(torch / "version.py").read_text(), sys.version, cuda, [(p.st_size, p.st_mtime) for p in programs]]
    standard = _setting(r"cflags = common_cflags \+ \[.-fPIC., .(-std=c\+\+\d\d)", stock)
    return Toolchain(cxx, standard, torch, python_include, cuda, hashlib.sha256(repr(identity).encode()).hexdigest())


def python_headers() -> Path:
    return Path(sysconfig.get_path("include", scheme="posix_prefix"))


def nvcc_host_flags() -> list[str]:
    return ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []


@cache
def native_cpu() -> str:
    """What `-march=native` means on this machine."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return "\n".join(line for line in lines if line.startswith(("model", "flags", "Features", "CPU part")))


def _setting(pattern: str, stock: str) -> str:
    if not (found := re.search(pattern, stock)):
        raise MachineError("cannot find the compiler flags in this version of torch.utils.cpp_extension")
    return found[1]


def _find_cuda(torch: Path, stock: str) -> Cuda:
    home = cuda_home()
    if not home or not (home / "bin/nvcc").exists():
        raise MachineError("there is no CUDA toolkit with nvcc: install one, or name it in CUDA_HOME")
    if not (torch / "lib/libtorch_cuda.so").exists():
        raise MachineError("this PyTorch has no CUDA support, so it cannot build CUDA extensions")
    flags = ast.literal_eval(_setting(r"\nCOMMON_NVCC_FLAGS = (\[[^]]*\])", stock))
    wheels = torch.parent / "nvidia"
    return Cuda(
        nvcc=(str(home / "bin/nvcc"), *nvcc_host_flags(), *flags),
        includes=(home / "include", *sorted(wheels.glob("*/include")), *_cutlass_headers()),
        libraries=(home / "lib64" if (home / "lib64").exists() else home / "lib", *sorted(wheels.glob("*/lib"))),
    )


def _cutlass_headers() -> list[Path]:
    """Those in the package nvidia-cutlass."""
    package = importlib.util.find_spec("cutlass_library")
    folders = ("source/include", "source/tools/util/include")
    return [Path(package.origin).parent / folder for folder in folders] if package and package.origin else []
