"""Watches, stops and kills a confined process with all its descendants."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rlkernel.grading.sandbox.jail import Limits

POLL_SECONDS = 0.05
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class ProcessGroup:
    """A process group, which the sandbox lets nobody leave."""

    leader: int
    scratch: Path
    output: int  # descriptor of the file that takes its stdout and stderr

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.leader, number)

    def make_nice(self, niceness: int) -> None:
        """As far as the system allows. Where it shares cores between sessions first, the session must give way too."""
        with suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self.leader, niceness)
            if os.getsid(self.leader) != os.getsid(0):
                Path(f"/proc/{self.leader}/autogroup").write_text(str(niceness))

    def members(self) -> list[int]:
        found = []
        for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
            with suppress(OSError):
                if os.getpgid(int(name)) == self.leader:
                    found.append(int(name))
        return found

    def computed_ms(self) -> float:
        """Processor time so far, with that of children that have ended."""
        seconds = 0.0
        for pid in self.members():
            with suppress(OSError, psutil.Error):
                seconds += time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
                times = psutil.Process(pid).cpu_times()
                seconds += times.children_user + times.children_system
        return seconds * 1e3

    def exceeded(self, limits: Limits) -> str | None:
        """The limit, other than time, that the group has passed."""
        members = self.members()
        if len(members) > limits.processes:
            return f"the limit of {limits.processes} processes"
        threads = memory = 0
        for pid in members:
            with suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                threads += int(fields[17])
                memory += int(fields[21]) * _PAGE_BYTES
        if threads > limits.threads:
            return f"the limit of {limits.threads} threads"
        if memory > limits.memory_bytes:
            return f"the memory limit of {limits.memory_bytes / 2**30:.1f} GiB"
        if os.fstat(self.output).st_size > limits.output_bytes:
            return f"the limit of {limits.output_bytes >> 20} MiB of printed output"
        if self._scratch_overflows(limits):
            return f"the limit of {limits.scratch_bytes >> 20} MiB or {limits.scratch_files} files in its folder"
        return None

    def printed(self, most_bytes: int, *, tail: bool = False) -> str:
        offset = max(0, os.fstat(self.output).st_size - most_bytes) if tail else 0
        return os.pread(self.output, most_bytes, offset).decode(errors="replace")

    def _scratch_overflows(self, limits: Limits) -> bool:
        size = files = 0
        folders = [str(self.scratch)]
        while folders and size <= limits.scratch_bytes and files <= limits.scratch_files:
            try:
                with suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
                    for entry in entries:
                        files += 1
                        size += entry.stat(follow_symlinks=False).st_blocks * 512
                        if entry.is_dir(follow_symlinks=False):
                            folders.append(entry.path)
            except OSError:  # a folder that was made unreadable could hold anything
                return True
        return size > limits.scratch_bytes or files > limits.scratch_files
