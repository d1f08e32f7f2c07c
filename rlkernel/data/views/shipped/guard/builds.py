"""Builds a winner's extensions for this machine, under names that no other winner in the program has."""

import hashlib
import importlib.util
import inspect
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from .architectures import retarget
from .graded import NotGraded

_CPP_LIBRARY = r"TORCH_LIBRARY(?:_IMPL|_FRAGMENT)?\s*\(\s*"
_DEFINED_NAMESPACE = re.compile(rf"""(?:{_CPP_LIBRARY}|(?:custom_op|triton_op|define|Library)\(\s*["'])(\w+)""")
_MODULE_NAME = re.compile(r"(PYBIND11_MODULE\s*\(\s*)(?!TORCH_EXTENSION_NAME)\w+")


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return model[1] if model else platform.machine()


def with_free_namespaces(source: str, suffix: str) -> str:
    """Renames the operator namespaces that are taken. Defining one twice ends the process, or replaces the first."""
    for taken in set(_DEFINED_NAMESPACE.findall(source)) & _namespaces():
        uses = rf"""({_CPP_LIBRARY}|\bops\.|Library\(\s*["']){taken}\b|(["']){taken}(?=::)"""
        source = re.sub(uses, rf"\1\2{taken}_{suffix}", source)
    return source


@contextmanager
def own_builds() -> Iterator[None]:
    """Within it, each extension is named for its content, and no operator of another library can be replaced."""
    from torch.utils import cpp_extension

    custom_op, taken = torch.library.custom_op, set(torch._C._dispatch_get_all_op_names())

    def new_op(name: str, *arguments: Any, **keywords: Any) -> Any:
        if name in taken:
            raise NotGraded(f"it defines the operator {name}, which this program already has")
        return custom_op(name, *arguments, **keywords)

    builders = {name: _renaming(getattr(cpp_extension, name)) for name in ("load", "load_inline")}
    with patch.multiple(cpp_extension, **builders), patch("torch.library.custom_op", new_op):  # type: ignore[call-overload]
        yield


def _renaming(build: Callable[..., Any]) -> Callable[..., Any]:
    from torch.utils.cpp_extension import JIT_EXTENSION_VERSIONER

    built: dict[str, Any] = {}

    def renamed(*arguments: Any, **keywords: Any) -> Any:
        given = dict(inspect.signature(build).bind(*arguments, **keywords).arguments)
        texts = [Path(file).read_text() for file in _listed(given.get("sources"))]
        keeps_name = any(map(_MODULE_NAME.search, texts))
        for key in ("cpp_sources", "cuda_sources"):
            if given.get(key):
                given[key] = [_MODULE_NAME.sub(r"\1TORCH_EXTENSION_NAME", text) for text in _listed(given[key])]
                texts += given[key]
        keeps_name |= any("PyInit_" in text for text in texts)
        if card := _architecture():  # as the grader built it, whichever cards it names
            flags = " ".join(given.get("extra_cuda_cflags") or []).split()
            given["extra_cuda_cflags"] = retarget(flags, os.environ.get("TORCH_CUDA_ARCH_LIST", ""), card)[0]
        options = {key: value for key, value in given.items() if key not in ("sources", "build_directory")}
        digest = hashlib.sha256(repr((texts, options, torch.__version__, _processor_name())).encode()).hexdigest()
        if digest not in built:
            if clash := set(re.findall(r"TORCH_LIBRARY\s*\(\s*(\w+)", "\n".join(texts))) & _namespaces():
                raise NotGraded(f"it defines the operators {clash.pop()}::, which this program already has")
            if not keeps_name:
                given["name"] = f"{given['name']}_{digest[:16]}"
            elif given["name"] in JIT_EXTENSION_VERSIONER.entries:
                raise NotGraded(f"another extension named {given['name']} is loaded")
            if folder := given.pop("build_directory", None):  # it may hold headers
                given["extra_include_paths"] = [*(given.get("extra_include_paths") or []), str(folder)]
            with _tools():
                built[digest] = build(**given)
        return built[digest]

    return renamed


@contextmanager
def _tools() -> Iterator[None]:
    """Also looks where the grader does: at what pip installed, and past an nvcc that is only a link or a script."""
    from torch.utils import cpp_extension

    wheels = Path(torch.__file__).parent.parent / "nvidia"
    places = {"PATH": [Path(sys.executable).parent], "CPLUS_INCLUDE_PATH": sorted(wheels.glob("*/include"))}
    places["LIBRARY_PATH"] = sorted(wheels.glob("*/lib"))
    if (cutlass := importlib.util.find_spec("cutlass_library")) and cutlass.origin:
        source = Path(cutlass.origin).with_name("source")
        places["CPLUS_INCLUDE_PATH"] += [source / "include", source / "tools/util/include"]
    paths = {name: os.pathsep.join(map(str, filter(None, [os.getenv(name), *more]))) for name, more in places.items()}
    nvcc = shutil.which("nvcc")
    homes = filter(None, [cpp_extension.CUDA_HOME, nvcc and Path(nvcc).resolve().parent.parent, "/usr/local/cuda"])
    home = next((str(one) for one in homes if Path(one, "include/cuda_runtime.h").exists()), cpp_extension.CUDA_HOME)
    with patch.dict(os.environ, {k: v for k, v in paths.items() if v}), patch.object(cpp_extension, "CUDA_HOME", home):
        yield


def _architecture() -> str | None:
    return "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_initialized() else None


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _namespaces() -> set[str]:
    return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
