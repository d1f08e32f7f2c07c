"""The two kinds of device."""

import ctypes
import fcntl
import mmap
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, process_time, sleep
from unittest.mock import patch

import torch

from rlkernel.grading.device import driver
from rlkernel.grading.machine import memory_bytes, waited_ms

MAX_CALLS = 16  # in one timed batch
_INTERVALS = MAX_CALLS + 4  # the last are for an autotuner, which may run within a batch
_SETTLE_SECONDS = 0.15
_PROMPT_SECONDS, _IDLE_SECONDS = 5e-4, 6e-3  # a busy card gives each process turns of about 2 ms
Mapping = tuple[int, Callable[[], None]]  # an address, and how to unmap it


class HostInterval:
    """Wall time, less the time spent waiting for a core that another program held, but never less than was computed."""

    def start(self) -> None:
        self._waited_ms, self._computed, self._start = waited_ms(os.getpid()), process_time(), perf_counter()

    def stop(self) -> None:
        wall_ms = (perf_counter() - self._start) * 1e3
        computed_ms = (process_time() - self._computed) * 1e3 / torch.get_num_threads()
        self._elapsed_ms = min(wall_ms, max(wall_ms - (waited_ms(os.getpid()) - self._waited_ms), computed_ms))

    def elapsed_ms(self) -> float:
        return self._elapsed_ms


class Cpu:
    place = torch.device("cpu")
    architecture = None
    batch_ms, batch_bytes = 4.0, 16 << 20
    cache_bytes = 32 << 20  # of its last level, at a guess
    process_bytes = 128 << 20  # about what a process takes before it holds anything

    def __init__(self) -> None:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        self.name = model[1] if model else platform.machine()
        self.intervals = [HostInterval() for _ in range(_INTERVALS)]
        self._ballast = torch.zeros(4 << 20, dtype=torch.uint8)  # twice the largest L2 of a server core

    def memory_bytes(self) -> int:
        return memory_bytes()

    def create_memory(self, size: int) -> int:
        descriptor = os.memfd_create("shared buffer", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return descriptor

    def map_memory(self, descriptor: int, size: int) -> Mapping:
        mapped = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return ctypes.addressof(ctypes.c_char.from_buffer(mapped)), mapped.close

    def begin_batch(self) -> None:
        pass

    def flush_cache(self) -> None:
        self._ballast.add_(1)  # a plain fill may bypass the cache

    def drain(self) -> None:
        pass

    def trim(self, *, fully: bool = False) -> None:
        if fully:
            ctypes.CDLL(None).malloc_trim(0)

    def leave_free(self, size: int) -> None:
        pass

    def falls_idle(self, seconds: float) -> bool:
        return True

    def ran_out_of_memory(self) -> bool:
        return False

    def is_short_of_memory(self) -> bool:
        return False


class Gpu:
    place = torch.device("cuda", 0)
    batch_ms, batch_bytes = 20.0, 1 << 30
    process_bytes = 1 << 30

    def __init__(self) -> None:
        # PyTorch would start NVML several times to count the cards, and each start holds up the whole driver.
        with patch.object(torch.cuda, "_device_count_nvml", lambda: -1):
            properties = torch.cuda.get_device_properties(0)
        self.name: str = properties.name
        self.architecture = f"sm_{properties.major}{properties.minor}"
        self.cache_bytes: int = properties.L2_cache_size
        self._ballast = torch.zeros(max(256 << 20, 2 * self.cache_bytes) // 4, dtype=torch.int32, device="cuda")
        self.intervals = [driver.Interval() for _ in range(_INTERVALS)]
        self._failures = 0

    def memory_bytes(self) -> int:
        return int(torch.cuda.get_device_properties(0).total_memory)

    def create_memory(self, size: int) -> int:
        self.trim()
        return driver.create_memory(size)

    def map_memory(self, descriptor: int, size: int) -> Mapping:
        address = driver.map_memory(descriptor, size)
        return address, lambda: driver.unmap_memory(address, size)

    def begin_batch(self) -> None:
        """Keeps the card busy while a host that has just woken queues the first call."""
        for _ in range(4):
            self.flush_cache()

    def flush_cache(self) -> None:
        driver.raise_launch_error()
        driver.unpin_l2()
        self._ballast.zero_()

    def drain(self) -> None:
        driver.raise_launch_error()
        driver.synchronize()

    def trim(self, *, fully: bool = False) -> None:
        """Hands cached memory back where it is enough to matter to the other process on the card."""
        if fully or torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > self.memory_bytes() // 10:
            torch.cuda.empty_cache()

    def leave_free(self, size: int) -> None:
        """A last resort before timing: calls that closely follow the release of gigabytes run slow."""
        if size > self.batch_bytes and torch.cuda.mem_get_info()[0] < size:
            torch.cuda.empty_cache()
            sleep(_SETTLE_SECONDS)

    def falls_idle(self, seconds: float) -> bool:
        """Whether the work of other processes ends in time. Until it does, ours has to wait for turns on the card."""
        now = idle_since = perf_counter()
        deadline, speck = now + seconds, self._ballast[:1]
        while now - idle_since < _IDLE_SECONDS:
            if idle_since > deadline:
                return False
            speck.zero_()
            self.drain()
            before, now = now, perf_counter()
            if now - before > _PROMPT_SECONDS:
                idle_since = now
        return True

    def ran_out_of_memory(self) -> bool:
        """Whether an allocation has failed here since the last look."""
        failures, self._failures = self._failures, torch.cuda.memory_stats()["num_ooms"]
        return self._failures > failures

    def is_short_of_memory(self) -> bool:
        return self.ran_out_of_memory() or torch.cuda.mem_get_info()[0] < self.memory_bytes() // 10


Device = Cpu | Gpu


def open_device(gpu: bool) -> Device:
    return Gpu() if gpu else Cpu()
