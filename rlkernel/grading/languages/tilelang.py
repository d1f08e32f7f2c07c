"""TileLang, which compiles to CUDA C++ and hands that to nvcc."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

from rlkernel.grading.languages.base import Candidate, Language, QuickTimer, defined_functions, raised_within
from rlkernel.grading.messages import Launch
from rlkernel.grading.sandbox.jail import cuda_home

_CACHE = "tilelang-cache"
_KERNEL = re.compile(r"(\w+)_kernel(?:_\d+)?")  # one for each `T.Kernel` in a function


class TileLang(Language):
    name = "tilelang"
    title = "TileLang"
    gpu = True
    package = "tilelang"
    is_extra = True
    cache_folder = _CACHE

    def preload(self) -> None:
        """Importing it would open the device."""
        os.environ["TILELANG_CACHE_DIR"] = _CACHE
        if self.is_installed() and (home := cuda_home()):  # which it misses where nvcc is a link or a script
            os.environ["CUDA_HOME"] = str(home)

    def compile_ahead(self, architecture: str) -> None:
        import torch
        from tilelang import JITKernel

        def give_outputs(kernel: Any, *inputs: Any) -> Any:
            outputs = kernel.adapter.result_idx
            given = (param for index, param in enumerate(kernel.params) if index not in outputs)
            sizes = {
                str(name): size
                for param, value in zip(given, inputs, strict=True)
                for name, size in zip(param.shape, getattr(value, "shape", ()), strict=False)
            }
            made = [
                torch.empty([sizes.get(str(size)) or int(size) for size in param.shape], dtype=param.torch_dtype())
                for param in (kernel.params[index] for index in outputs)
            ]
            return made[0] if len(made) == 1 else made

        JITKernel.__call__ = give_outputs
        _refuse_tuning()

    def compiled_files(self) -> list[Path]:
        return [path for path in Path(_CACHE).glob("**/kernels/*/*") if path.is_file()]

    def prepare_runner(self, timer: QuickTimer) -> None:
        _refuse_tuning()

    def is_compile_error(self, error: BaseException) -> bool:
        """It has no class for them."""
        return raised_within(error, "tilelang.language.", "tilelang.cache.", "tilelang.engine.", f"{__name__}.refuse")

    def owns_launch(self, launch: Launch, candidate: Candidate) -> bool:
        """Not by its cache, which kernels often switch off."""
        kernel = _KERNEL.fullmatch(launch.symbol)
        return bool(
            kernel and self.is_imported_by(candidate.source) and kernel[1] in defined_functions(candidate.source)
        )


def _refuse_tuning() -> None:
    """Each configuration takes seconds of nvcc, and an exported winner would repeat that and might end elsewhere."""
    from tilelang.autotuner import AutoTuner

    def refuse(*arguments: Any, **named: Any) -> NoReturn:
        raise RuntimeError("Autotuning is disabled here. Give the kernel one configuration.")

    AutoTuner.run = refuse
