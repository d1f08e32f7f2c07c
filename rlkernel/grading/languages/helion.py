"""Helion, which compiles to Triton."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from rlkernel.grading.languages.base import QuickTimer, defined_functions
from rlkernel.grading.languages.triton import Triton


class Helion(Triton):
    name = "helion"
    title = "Helion"
    package = "helion"
    is_extra = True

    def compiles_in(self, kernel: str) -> bool:
        return self.is_imported_by(kernel)

    def compile_ahead(self, architecture: str) -> None:
        super().compile_ahead(architecture)
        _prepare()

    def prepare_runner(self, timer: QuickTimer) -> None:
        from helion.runtime.kernel import BoundKernel

        _prepare()
        for step in ("__init__", "compile_config"):
            setattr(BoundKernel, step, _unwatched(getattr(BoundKernel, step)))

    def is_compile_error(self, error: BaseException) -> bool:
        return "helion.exc" in sys.modules and isinstance(error, sys.modules["helion.exc"].Base)

    def kernel_names(self, source: str) -> list[str]:
        return [f"_helion_{name}" for name in defined_functions(source)]


def _prepare() -> None:
    """Refuses a search. It takes minutes, and an exported winner would repeat it and might end elsewhere."""
    # Where it writes Triton's source. A fork server that has imported Dynamo hands down a folder of its own.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("helion-sources").absolute())
    from helion.exc import AutotuningDisallowedInEnvironment
    from helion.runtime.kernel import BoundKernel

    def autotune(*arguments: Any, **named: Any) -> NoReturn:
        raise AutotuningDisallowedInEnvironment("here (also among `configs`)")

    BoundKernel.autotune = autotune


def _unwatched(step: Callable[..., Any]) -> Callable[..., Any]:
    """Helion compiles by running operators on tensors without data, which the runner must not take for work."""
    from torch.utils._python_dispatch import _disable_current_modes

    @wraps(step)
    def run(*arguments: Any, **named: Any) -> Any:
        with _disable_current_modes():
            return step(*arguments, **named)

    return run
