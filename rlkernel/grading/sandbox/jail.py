"""What a confined process may see and use."""

import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rlkernel.errors import MachineError
from rlkernel.grading.machine import device_files
from rlkernel.grading.sandbox.confine import obstacle

_PREFIX_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_SYSTEM = (
    *("/sys", "/nix/store", "/usr/local/nvidia", "/dev/zero", "/dev/random", "/dev/urandom"),
    *(f"/etc/{name}" for name in ("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release")),
    *(f"/proc/{name}" for name in ("cpuinfo", "meminfo", "stat", "devices", "modules", "filesystems", "version")),
    *("/proc/driver", "/proc/sys/vm", "/proc/sys/kernel/osrelease"),
)
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX", "CUDA_DEVICE_ORDER")
# The folders that these are installed in are readable, wherever they are.
_PACKAGES = ("torch", "triton", "pydantic", "helion", "tilelang", "cutlass", "cutlass_library")
_adopted: list[str] = []


@dataclass(frozen=True)
class Limits:
    """For a process with all its descendants."""

    seconds: float
    memory_bytes: int
    processes: int = 64
    threads: int = 1024
    output_bytes: int = 32 << 20
    scratch_bytes: int = 2 << 30
    scratch_files: int = 20_000


@dataclass(frozen=True)
class Jail:
    """Reads the system's programs, Python and the compilers. Writes only to `scratch`."""

    scratch: Path
    gpu: bool = False
    enabled: bool = True
    readable: tuple[str, ...] = ()  # beyond the usual
    supervisor: bool = False  # see `confine`
    variables: Mapping[str, str] = field(default_factory=dict)  # beyond the usual

    def walls(self, limits: Limits) -> dict[str, Any] | None:
        """The arguments of `confine`, or None if the user has opted out."""
        if not self.enabled:
            return None
        devices = device_files({**os.environ, **self.variables}.get("CUDA_VISIBLE_DEVICES", "")) if self.gpu else []
        return {
            "readable": [*(_adopted or installed()), *self.readable],
            "writable": [str(self.scratch), "/dev/null", *devices],
            "file_bytes": limits.scratch_bytes,
            "supervisor": self.supervisor,
        }

    def environment(self) -> dict[str, str]:
        """Nothing of the user's but where programs and libraries are, and how cards are numbered."""
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        path = os.pathsep.join([sysconfig.get_path("scripts"), inherited.get("PATH", os.defpath)])
        home = str(self.scratch)
        own = {"PATH": path, "HOME": home, "TMPDIR": home, "USER": "rlkernel", "LC_ALL": "C.UTF-8"}
        return {**inherited, **own, **self.variables}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def remove_scratch(folder: Path) -> None:
    """Unlike `shutil.rmtree`, copes with folders that are nested without end or cannot be read."""
    script = 'rm -rf -- "$0" || { chmod -R u+rwx -- "$0" && rm -rf -- "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, folder], stderr=subprocess.DEVNULL, check=False)


def require_sandbox() -> None:
    if reason := obstacle():
        raise MachineError(
            f"this machine cannot confine untrusted code: {reason}. "
            "On a machine that holds nothing of value, grader.sandbox=false runs it unconfined"
        )


def cxx_name() -> str:
    return os.environ.get("CXX", "c++")


def cuda_home() -> Path | None:
    """The CUDA toolkit, looked for in the order that `torch.utils.cpp_extension` does."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc")
    homes = (
        [Path(named)] if named else [*([Path(nvcc).resolve().parent.parent] if nvcc else []), Path("/usr/local/cuda")]
    )
    return next((home for home in homes if (home / "include" / "cuda_runtime.h").exists()), None)


def adopt_installed(paths: Iterable[str]) -> None:
    """For a process that is not told the user's home, and so cannot work out `installed()` itself."""
    _adopted[:] = paths


@cache
def installed() -> tuple[str, ...]:
    """What a confined process may read. The user's home is never among it, nor any folder above that."""
    prefixes = [Path(prefix) for prefix in ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)]
    for compiler in (cxx_name(), os.environ.get("CC", "gcc")):
        if found := shutil.which(compiler):
            prefixes.append(Path(found).resolve().parent.parent)
    paths = [prefix / part for prefix in prefixes if prefix != Path.home() for part in _PREFIX_PARTS]
    paths += [path for prefix in prefixes for path in prefix.glob("*-linux-gnu")]  # a conda compiler's sysroot
    paths += map(Path, [*site.getsitepackages(), *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)])
    paths += [Path(sysconfig.get_path(part)) for part in ("stdlib", "include")]  # of a Python installed in the home
    for package in _PACKAGES:
        if (spec := importlib.util.find_spec(package)) and spec.origin and spec.submodule_search_locations:
            folder = Path(spec.origin).parent.parent
            paths.append(folder.parent.parent if folder.parent.name == "nvidia_cutlass_dsl" else folder)
    paths += [Path(__file__).parents[2], *filter(None, [cuda_home()])]
    safe = [path for path in paths if path.is_absolute() and not Path.home().is_relative_to(path)]
    return tuple(dict.fromkeys([*_SYSTEM, *(str(path) for path in safe if os.path.exists(path))]))  # noqa: PTH110
