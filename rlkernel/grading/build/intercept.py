"""Turns a kernel's `load_inline` and `load` calls into requests to the builder, and loads what it built."""

import ctypes
import importlib.machinery
import importlib.util
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from rlkernel.grading.build.types import FILE_NAME, MAX_FILES, BuildSpec

Strings = list[str] | None
Sources = str | list[str] | None

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_LOOSE_PATH = re.compile(r"(?<!\S)-I\s+")
_USUAL_MODULE = re.compile(r"PYBIND11_MODULE\s*\(\s*TORCH_EXTENSION_NAME\b")


def intercept(provide: Callable[[BuildSpec], Any]) -> None:
    """From here on, `provide` stands in for compiling. It gives what `load_extension` gives."""

    def load_inline(
        name: str,
        cpp_sources: str | list[str],
        cuda_sources: Sources = None,
        sycl_sources: Sources = None,
        functions: str | list[str] | dict[str, str] | None = None,
        extra_cflags: Strings = None,
        extra_cuda_cflags: Strings = None,
        extra_sycl_cflags: Strings = None,
        extra_ldflags: Strings = None,
        extra_include_paths: Strings = None,
        build_directory: str | None = None,
        verbose: bool = False,
        with_cuda: bool | None = None,
        with_sycl: bool | None = None,
        is_python_module: bool = True,
        with_pytorch_error_handling: bool = True,
        keep_intermediates: bool = True,
        use_pch: bool = False,
        no_implicit_headers: bool = False,
    ) -> Any:
        if sycl_sources or with_sycl:
            raise RuntimeError("SYCL extensions are not supported")
        if build_directory and not Path(build_directory).is_dir():
            raise FileNotFoundError(f"build_directory does not exist: {build_directory}")
        cpp_headers = [] if no_implicit_headers else ["torch/extension.h"]
        cuda_headers = [] if no_implicit_headers else ["torch/types.h", "cuda.h", "cuda_runtime.h"]
        sources = {"main.cpp": _joined(cpp_headers, cpp_sources) + _bindings(functions, with_pytorch_error_handling)}
        if cuda_sources:
            sources["cuda.cu"] = _joined(cuda_headers, cuda_sources)
        flags = (extra_cflags, extra_cuda_cflags, extra_ldflags)
        folders = [Path(build_directory)] if build_directory else []
        return provide(_spec(name, sources, folders, flags, extra_include_paths, with_cuda, is_python_module))

    def load(
        name: str,
        sources: str | list[str],
        extra_cflags: Strings = None,
        extra_cuda_cflags: Strings = None,
        extra_sycl_cflags: Strings = None,
        extra_ldflags: Strings = None,
        extra_include_paths: Strings = None,
        build_directory: str | None = None,
        verbose: bool = False,
        with_cuda: bool | None = None,
        with_sycl: bool | None = None,
        is_python_module: bool = True,
        is_standalone: bool = False,
        keep_intermediates: bool = True,
    ) -> Any:
        if is_standalone or with_sycl:
            raise RuntimeError("standalone programs and SYCL extensions are not supported")
        paths = [Path(source) for source in ([sources] if isinstance(sources, str) else sources)]
        # Numbered, since a temporary file has another name in each run.
        texts = {f"source{index}{path.suffix}": path.read_text() for index, path in enumerate(paths)}
        flags = (extra_cflags, extra_cuda_cflags, extra_ldflags)
        folders = [path.parent for path in paths]
        return provide(_spec(name, texts, folders, flags, extra_include_paths, with_cuda, is_python_module))

    vars(cpp_extension).update(load_inline=load_inline, load=load)


def load_runtime(path: Path) -> None:
    """Fast extensions ask for the runtime by its soname, so it must be loaded before them."""
    ctypes.CDLL(str(path))


def load_extension(spec: BuildSpec, path: Path, fast: bool) -> Any:
    """The module, or as in PyTorch the library's path if it is no Python module. Both kinds of build load alike."""
    if not spec.python_module:
        torch.ops.load_library(str(path))
        return str(path)
    loader = importlib.machinery.ExtensionFileLoader(spec.module_name, str(path))
    found = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    try:
        module = importlib.util.module_from_spec(found)
    except ImportError as error:
        message = re.sub(r"\b_Z\w+", _demangled, str(error).removeprefix(f"{path}: "))
        raise ImportError(message.replace("slim::", "")) from None
    loader.exec_module(module)
    return module


def _demangled(symbol: re.Match[str]) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return str((demangle(symbol[0].encode(), None, None, None) or symbol[0].encode()).decode())


def _joined(headers: list[str], sources: str | list[str]) -> str:
    if not isinstance(sources, str | list):
        raise TypeError(f"sources must be a string or a list of strings, not {type(sources).__name__}")
    includes = [f"#include <{header}>" for header in headers]
    return "\n".join([*includes, *([sources] if isinstance(sources, str) else sources)])


def _bindings(functions: object, wrapped: bool) -> str:
    if functions is None:
        return ""
    if isinstance(functions, str):
        functions = [functions]
    if isinstance(functions, list):
        functions = {function: function for function in functions}
    if not isinstance(functions, dict):
        raise ValueError(f"Expected 'functions' to be a list or dict, but was {type(functions)}")
    target = "torch::wrap_pybind_function({})" if wrapped else "{}"
    lines = [f'm.def("{function}", {target.format(function)}, "{doc}");' for function, doc in functions.items()]
    return "\n".join(["", "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"])


def _spec(
    name: str,
    sources: dict[str, str],
    folders: list[Path],
    flags: tuple[Strings, Strings, Strings],
    include_paths: Strings,
    with_cuda: bool | None,
    python_module: bool,
) -> BuildSpec:
    # PyTorch hands flags to a shell, so one string may hold several, or none.
    cflags, cuda_cflags, ldflags = (shlex.split(_LOOSE_PATH.sub("-I", " ".join(words or []))) for words in flags)
    included = [Path(path.strip()).absolute() for path in include_paths or []]
    own = [flag for flag in (*cflags, *cuda_cflags) if flag.startswith("-I") and flag[2:] and _is_own(Path(flag[2:]))]
    folders = [*folders, *filter(_is_own, included), *(Path(flag[2:]) for flag in own)]
    text = _USUAL_MODULE.sub("", "\n".join(sources.values()))
    named = any(word in text for word in ("TORCH_EXTENSION_NAME", "PYBIND11_MODULE", "PyInit_"))
    if not re.fullmatch(r"\w+", name):
        raise ValueError(f"an extension's name must be an identifier, not {name!r}")
    return BuildSpec(
        sources=sources,
        headers=_own_headers(sources.values(), folders),
        cflags=tuple(flag for flag in cflags if flag not in own),
        cuda_cflags=tuple(flag for flag in cuda_cflags if flag not in own),
        ldflags=tuple(ldflags),
        include_paths=tuple(str(path) for path in included if not _is_own(path)),
        arch_list=os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
        with_cuda=any(file.endswith((".cu", ".cuh")) for file in sources) if with_cuda is None else bool(with_cuda),
        python_module=bool(python_module),
        name=name if named else None,
    )


def _is_own(path: Path) -> bool:
    """In the kernel's scratch folder, which the builder cannot see and which has another name in each run."""
    return any(path.absolute().is_relative_to(root) for root in (Path.cwd(), os.environ.get("TMPDIR", Path.cwd())))


def _own_headers(texts: Iterable[str], folders: list[Path]) -> dict[str, str]:
    headers: dict[str, str] = {}
    pending = [(Path(), text) for text in texts]
    while pending and len(headers) <= MAX_FILES:
        beside, text = pending.pop()
        for included in _INCLUDE.findall(text):
            names = [os.path.normpath(base / included) for base in (beside, Path())]
            places = [(name, folder / name) for name in names if re.match(FILE_NAME, name) for folder in folders]
            name, file = next(((name, file) for name, file in places if file.is_file()), ("", None))
            if file and name not in headers:
                headers[name] = file.read_text()
                pending.append((Path(name).parent, headers[name]))
    return headers
