"""What the grader asks of a language. The defaults suit one that is built through `load_inline`."""

import re
import traceback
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
    is_extra: bool = False  # whether that comes with `rlkernel[NAME]`, and not with torch
    cache_folder: str | None = None  # where it compiles to, within the working folder

    def is_installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None

    def install_command(self) -> str:
        return f"pip install 'rlkernel[{self.name}]'" if self.is_extra else f"pip install {self.package}"

    def is_imported_by(self, kernel: str) -> bool:
        statement = rf"^(?:[^#\n]*[;:])?[ \t]*(?:from[ \t]+|import[ \t](?:[\w. ]+,)*[ \t]*){self.package}\b"
        return self.package is not None and bool(re.search(statement, kernel, re.MULTILINE))

    def compiles_in(self, kernel: str) -> bool:
        """Whether this kernel will have the language compile something when it is called."""
        return self.is_imported_by(kernel)

    def preload(self) -> None:
        """Does once, before forking, what each process would otherwise do before its first kernel."""

    def compile_ahead(self, architecture: str) -> None:
        """From here on, calls compile into `cache_folder` for a device that is not there, and launch nothing."""

    def compiled_files(self) -> list[Path]:
        """Those in `cache_folder` that save a runner from compiling again."""
        return []

    def prepare_runner(self, timer: QuickTimer) -> None:
        """Before the kernel is imported. From here on, any autotuner must use `timer`, or be refused."""

    def is_compile_error(self, error: BaseException) -> bool:
        return False

    def owns_launch(self, launch: Launch, candidate: Candidate) -> bool:
        """Whether the candidate wrote this GPU kernel in this language."""
        return False


def defined_functions(source: str) -> list[str]:
    return re.findall(r"\bdef\s+(\w+)", source)


def raised_within(error: BaseException, *places: str) -> bool:
    """Whether it passed through a function whose "module.name" starts with one of `places`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(places) for frame in frames)
