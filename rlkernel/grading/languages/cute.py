"""CuTe DSL, the Python language of CUTLASS."""

import ctypes
import inspect
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlkernel.grading.languages.base import Candidate, Language, QuickTimer, defined_functions, raised_within
from rlkernel.grading.messages import Launch
from rlkernel.grading.sandbox.jail import cuda_home

_CACHE = "cute-cache"
_DEVICE_TYPE_OFFSET, _DL_CUDA = 8, 2  # in DLPack's DLTensor


class Cute(Language):
    name = "cute"
    title = "CuTe DSL"
    gpu = True
    package = "cutlass"
    is_extra = True
    cache_folder = _CACHE

    def preload(self) -> None:
        """Importing it would open the device. Its cache's keys hold these folders, so they must never differ."""
        os.environ.update(CUTE_DSL_CACHE_DIR=_CACHE, CUTE_DSL_DUMP_DIR=".")
        if self.is_installed() and (home := cuda_home()):
            os.environ["CUDA_TOOLKIT_PATH"] = str(home)

    def compile_ahead(self, architecture: str) -> None:
        os.environ["CUTE_DSL_ARCH"] = architecture + "a" * (int(architecture.removeprefix("sm_")) >= 90)
        import torch
        from cutlass.base_dsl.compiler import Compiler
        from cutlass.base_dsl.jit_executor import JitCompiledFunction

        export = torch.Tensor.__dlpack__

        def as_if_on_card(tensor: torch.Tensor, **options: Any) -> Any:
            capsule = export(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"))
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_int32.from_address(address + _DEVICE_TYPE_OFFSET).value = _DL_CUDA
            return capsule

        torch.Tensor.__dlpack__ = as_if_on_card  # type: ignore[assignment]
        Compiler.jit = JitCompiledFunction.__call__ = JitCompiledFunction.run_compiled_program = lambda *_, **__: None
        _cache_every_compile()

    def compiled_files(self) -> list[Path]:
        return list(Path(_CACHE).glob("*.mlir"))

    def prepare_runner(self, timer: QuickTimer) -> None:
        _cache_every_compile()

    def is_compile_error(self, error: BaseException) -> bool:
        """Tracing a kernel raises Python's own errors too."""
        stages = ("run_preprocessor", "generate_original_ir", "compile_and_cache")
        return raised_within(error, *(f"cutlass.base_dsl.dsl.{stage}" for stage in stages))

    def owns_launch(self, launch: Launch, candidate: Candidate) -> bool:
        return launch.symbol.startswith(
            tuple(f"kernel_cutlass_{name}_" for name in defined_functions(candidate.source))
        )


@cache
def _cache_every_compile() -> None:
    """`cute.compile` would pass over the cache, and so over what was compiled ahead."""
    from cutlass.base_dsl.dsl import BaseDSL

    compile_module, hash_module = BaseDSL.compile_and_cache, BaseDSL.get_module_hash

    def hash_text(dsl: Any, module: Any, name: str) -> Any:
        """Unlike its bytecode, a module's text does not name the folder that the kernel is in."""
        text = SimpleNamespace(write_bytecode=lambda file: file.write(str(module).encode()))
        return hash_module(dsl, SimpleNamespace(operation=text), name)

    def cached(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(compile_module).bind(*arguments, **named)
        call.arguments["no_cache"] = False
        return compile_module(*call.args, **call.kwargs)

    BaseDSL.compile_and_cache, BaseDSL.get_module_hash = cached, hash_text
