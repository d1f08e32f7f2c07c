"""A scratch folder in which compilers run, confined."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rlkernel.errors import MachineError
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.commands import Commands, Finished
from rlkernel.grading.sandbox.jail import Jail, Limits

_MEMORY_BYTES = 12 << 30  # nvcc takes about 3 GiB with the stock headers
_FULL_DISK_BYTES = 64 << 20


@dataclass
class Workspace:
    commands: Commands
    jail: Jail
    limits: Limits

    @property
    def folder(self) -> Path:
        return self.jail.scratch

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text, encoding="utf-8")

    async def run(self, argv: Sequence[str]) -> Finished:
        finished = await self.commands.run(argv, self.jail, self.limits)
        if finished.returncode and not finished.timed_out and not finished.exceeded:
            if shutil.disk_usage(self.folder).free < _FULL_DISK_BYTES:
                raise MachineError(f"the disk that holds {self.folder.parent} is full")
            if finished.returncode < 0:
                raise MachineError(f"{Path(argv[0]).name} was ended by signal {-finished.returncode}")
        return finished

    def spend(self, seconds: float) -> None:
        self.limits = replace(self.limits, seconds=self.limits.seconds - seconds)


def build_limits(seconds: float) -> Limits:
    return Limits(seconds, _MEMORY_BYTES)


@contextmanager
def open_workspace(config: GraderConfig, commands: Commands, seconds: float) -> Iterator[Workspace]:
    try:
        with tempfile.TemporaryDirectory(prefix="rlkernel-build-") as folder:
            yield Workspace(commands, Jail(Path(folder), enabled=config.sandbox), build_limits(seconds))
    except OSError as error:
        raise MachineError(f"cannot build here: {error}") from error
