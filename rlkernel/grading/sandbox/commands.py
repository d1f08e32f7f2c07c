"""Runs commands, such as compilers, in the sandbox."""

import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from rlkernel.grading.sandbox import confine
from rlkernel.grading.sandbox.group import POLL_SECONDS, ProcessGroup
from rlkernel.grading.sandbox.jail import Jail, Limits

_KEPT_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Finished:
    returncode: int
    output: str  # the start of stdout and stderr
    timed_out: bool = False
    exceeded: str | None = None  # another limit that ended it, in words
    seconds: float = 0.0  # that counted against its limit


def confined_argv(argv: Sequence[str], jail: Jail, limits: Limits) -> list[str]:
    """A command that locks itself in, and then becomes `argv`."""
    return [sys.executable, "-I", "-S", confine.__file__, json.dumps(jail.walls(limits)), *argv]


class Commands:
    """Owns the commands that are running, so that timing can pause them all."""

    def __init__(self, cores: Sequence[int] | None = None, niceness: int = 0) -> None:
        self.cores, self._niceness = cores, niceness
        self._groups: set[ProcessGroup] = set()
        self._paused = False

    def pause(self, paused: bool) -> None:
        """Time spent paused does not count against a command."""
        self._paused = paused
        for group in self._groups:
            group.send(signal.SIGSTOP if paused else signal.SIGCONT)

    @contextmanager
    def pausing(self, group: ProcessGroup) -> Iterator[None]:
        """Meanwhile, `pause` holds for this group too. So does the niceness, for good."""
        self._groups.add(group)
        if self._niceness:
            group.make_nice(self._niceness)
        if self._paused:
            group.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self._groups.remove(group)
            if self._paused:  # it may outlive a caller that was cancelled, and nobody else would wake it
                group.send(signal.SIGCONT)

    async def run(self, argv: Sequence[str], jail: Jail, limits: Limits) -> Finished:
        """Runs in `jail.scratch`. Nothing of it is left running on return, or on cancellation."""
        with tempfile.TemporaryFile() as output:
            process = await asyncio.create_subprocess_exec(
                *confined_argv(argv, jail, limits),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=jail.scratch,
                env=jail.environment(),
                start_new_session=True,
            )
            group = ProcessGroup(process.pid, jail.scratch, output.fileno())
            try:
                if self.cores:
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(process.pid, self.cores)
                with self.pausing(group):
                    timed_out, exceeded, seconds = await self._watch(process, group, limits)
            finally:
                group.send(signal.SIGKILL)
                returncode = await process.wait()
                with suppress(ChildProcessError):  # a caller that adopts orphans waits for those too
                    while True:
                        os.waitpid(-process.pid, 0)
            return Finished(returncode, group.printed(_KEPT_OUTPUT_BYTES), timed_out, exceeded, seconds)

    async def _watch(
        self, process: asyncio.subprocess.Process, group: ProcessGroup, limits: Limits
    ) -> tuple[bool, str | None, float]:
        spent = 0.0
        ended = asyncio.ensure_future(process.wait())
        while spent <= limits.seconds:
            start = time.monotonic()
            if (await asyncio.wait([ended], timeout=2 * POLL_SECONDS))[0]:
                return False, None, spent
            if not self._paused:
                spent += time.monotonic() - start
                if exceeded := group.exceeded(limits):
                    return False, exceeded, spent
        return True, None, spent
