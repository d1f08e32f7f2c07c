"""What the grader asks of a language. The defaults suit one that is built through `load_inline`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from rlkernel.grading.messages import Launch
from rlkernel.types import Backend, Rules

QuickTimer = Callable[[Callable[[], object]], float]  # gives a call's milliseconds


@dataclass(frozen=True)
class Candidate:
    """The evidence of what a kernel has compiled."""

    source: str
    rules: Rules
    libraries: list[bytes]  # one for each extension that it asked for; empty where the build failed
    folder: Path  # its runner's


class Language:
    name: Backend
    title: str  # completes "Back end: " in a prompt
    gpu: bool
    package: str | None = None  # that its kernels import, beside torch
    cache_folder: str | None = None  # where it compiles to, within the working folder

    def is_installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None

    def compiles_in(self, kernel: str) -> bool:
        """Whether this kernel will have the language compile something when it is called."""
        return False

    def preload(self) -> None:
        """Does once, before forking, what each process would otherwise do before its first kernel."""

    def compile_ahead(self, architecture: str) -> None:
        """From here on, calls compile into `cache_folder` for a device that is not there, and launch nothing."""

    def compiled_files(self) -> list[Path]:
        """Those in `cache_folder` that save a runner from compiling again."""
        return []

    def bound_tuning(self, timer: QuickTimer) -> None:
        """In a runner, before its kernel is imported. From here on, an autotuner compares its choices by `timer`."""

    def is_compile_error(self, error: BaseException) -> bool:
        return False

    def owns_launch(self, launch: Launch, candidate: Candidate) -> bool:
        """Whether the candidate wrote this GPU kernel in this language."""
        return False
