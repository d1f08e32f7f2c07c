"""Triton, and Gluon, which comes with it."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlkernel.grading.languages.base import Candidate, Language, QuickTimer, defined_functions
from rlkernel.grading.messages import Launch
from rlkernel.types import Backend

_CACHE = "triton-cache"  # relative, as the cache names its own files and moves between folders


class Triton(Language):
    name: Backend = "triton"
    title = "Triton"
    gpu = True
    package = "triton"
    cache_folder = _CACHE

    def compiles_in(self, kernel: str) -> bool:
        return "triton" in kernel

    def preload(self) -> None:
        os.environ["TRITON_CACHE_DIR"] = _CACHE
        with suppress(ImportError):
            from triton.runtime.cache import triton_key

            triton_key()

    def compile_ahead(self, architecture: str) -> None:
        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
        from triton.runtime import Autotuner, JITFunction, driver

        class AbsentCard:
            def get_current_target(self) -> GPUTarget:
                return GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)

            def get_current_device(self) -> int:
                return 0

            def get_current_stream(self, device: int) -> int:
                return 0

        launch = JITFunction.run

        def compile_kernel(function: Any, *arguments: Any, warmup: bool, **named: Any) -> Any:
            kernel = launch(function, *arguments, warmup=True, **named)
            with suppress(Exception):  # Triton's C stubs need the driver's library, which a node for builds may lack
                CudaUtils()
                CudaLauncher(kernel.src, kernel.metadata)
            return kernel

        def compile_every_config(tuner: Any, *arguments: Any, **named: Any) -> None:
            tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
            for config in tuner.prune_configs(named):
                with suppress(Exception):
                    if config.pre_hook:  # which may set a tensor descriptor's block shape
                        config.pre_hook(tuner.nargs | named | config.all_kwargs())
                    tuner.fn.run(*arguments, **named, **config.all_kwargs())

        driver.set_active(AbsentCard())
        JITFunction.run, Autotuner.run = compile_kernel, compile_every_config

    def compiled_files(self) -> list[Path]:
        return [path for path in Path(_CACHE).glob("*/*") if path.suffix in (".json", ".cubin", ".so")]

    def prepare_runner(self, timer: QuickTimer) -> None:
        """Triton's own benchmark keeps the card full for 125 ms for each configuration, at each new size."""
        from triton import testing

        def do_bench(
            fn: Callable[[], object],
            warmup: float = 0,
            rep: float = 0,
            grad_to_none: object = None,
            quantiles: Sequence[float] | None = None,
            return_mode: str = "mean",
        ) -> float | list[float]:
            count, ms = len(quantiles or ()), timer(fn)
            return [ms] * count if count > 1 else [ms] if return_mode == "all" and not count else ms

        testing.do_bench = do_bench

    def is_compile_error(self, error: BaseException) -> bool:
        if "triton" not in sys.modules:
            return False
        from triton.compiler.errors import CompilationError
        from triton.runtime.errors import OutOfResources, PTXASError

        return isinstance(error, CompilationError | OutOfResources | PTXASError)

    def owns_launch(self, launch: Launch, candidate: Candidate) -> bool:
        """torch.compile's kernels are in the cache too, but not in the source."""
        compiled = {file.stem for file in candidate.folder.glob(f"{_CACHE}/*/*.cubin")}
        return launch.symbol in compiled and launch.symbol in self.kernel_names(candidate.source)

    def kernel_names(self, source: str) -> list[str]:
        return defined_functions(source)
