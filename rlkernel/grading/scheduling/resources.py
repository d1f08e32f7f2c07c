"""Divides the job's cores and memory between device workers and builders."""

import logging
import os
import re
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rlkernel.errors import MachineError, UsageError
from rlkernel.grading import machine
from rlkernel.grading.config import GraderConfig

_BUILD_BYTES = 3 << 30  # the peak of nvcc on the stock headers
_MOST_WORKERS = 4  # on one device, unless the user asks for more
_WORKER_CORES, _WORKER_BYTES = 4, 16 << 30  # that each needs, builds included, on the machine and on the device
_ROOMY_CORES = 4  # for each card: from here on, the clock outside a runner gets a core that no build uses
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Allocation:
    """One device worker's part of the machine."""

    card: str | None  # a value of CUDA_VISIBLE_DEVICES; None for the CPU
    timing_cores: list[int]  # for the judge and the runner that are being timed
    clock_cores: list[int]  # for the device worker meanwhile
    working_cores: list[int]  # for the current judge and runner at other times
    support_cores: list[int]  # for the device worker at other times, and its spare judges and runners
    threads: int
    sharers: int  # the device workers on its device, itself included
    turns_file: Path  # see `Turns`
    spares: int
    judge_bytes: int
    runner_bytes: int


def divide(config: GraderConfig, gpu: bool) -> tuple[list[Allocation], list[int]]:
    """The share of each device worker, and the cores that builds may use."""
    cards: list[str | None] = [*_cards(config)] if gpu else [None]
    cores, threads = machine.cores(), 1 if gpu else config.threads
    if threads > len(cores):
        raise UsageError(f"grader.threads={threads} is more than the {len(cores)} cores that this job has")
    if gpu and len(cores) <= len(cards):
        _log.warning(
            "with %d cores for %d cards, builds share the cores that time, and disturb them", len(cores), len(cards)
        )
    share, memory_bytes = len(cores) // len(cards), machine.memory_bytes() // len(cards)
    roomy = gpu and share >= _ROOMY_CORES
    # A card's timing core is followed by its sibling, which goes to the clock, so that no build slows it.
    groups = machine.physical_cores(cores) if roomy else [[core] for core in cores]
    # Graders that share a machine should not all time on its first core.
    turn = os.getpid() % len(groups)
    cores = [core for group in groups[turn:] + groups[:turn] for core in group]
    cores = cores if gpu else cores[::-1]  # nor should two back ends of one grader
    runner_bytes = int(config.memory_gb * 2**30) if config.memory_gb else memory_bytes // 2
    described = [machine.describe_gpu(card) if card else (None, memory_bytes) for card in cards]
    fitting = min((device_bytes or 0) // _WORKER_BYTES for _, device_bytes in described)
    workers = config.workers or max(1, min(_MOST_WORKERS, share // (_WORKER_CORES * threads), fitting))
    # A card's workers time in turn, and so on one core. A CPU kernel sizes its threads by the cores that it starts on.
    each = 1 + roomy if gpu else workers * threads
    rest = cores[each * len(cards) :] or cores
    allocations = []
    for index, (card, (name, _)) in enumerate(zip(cards, described, strict=True)):
        own = [cores[(index * each + offset) % len(cores)] for offset in range(each)]
        turns_file = _turns_file(name) if name else _own_turns_file()
        for first in range(0, workers * threads, threads):
            timing = own[:1] if gpu else own[first : first + threads]
            support = list(dict.fromkeys(own + rest)) if gpu else rest
            allocations.append(
                Allocation(
                    card=card,
                    timing_cores=timing,
                    clock_cores=own[1:] if roomy else rest,
                    working_cores=support if gpu else timing,
                    support_cores=support,
                    threads=threads,
                    sharers=workers,
                    turns_file=turns_file,
                    spares=3 if roomy and workers == 1 else 1,
                    judge_bytes=memory_bytes * 3 // 4,
                    runner_bytes=runner_bytes,
                )
            )
    return allocations, rest if gpu else cores  # on cpp, builds pause for timing instead


def builders(config: GraderConfig, cores: list[int]) -> int:
    return config.builders or max(1, min(len(cores), machine.memory_bytes() // _BUILD_BYTES))


def _turns_file(device: str) -> Path:
    """The same for all graders of one user that can signal each other, so that they take turns too."""
    namespace = Path("/proc/self/ns/pid").stat().st_ino
    return Path(tempfile.gettempdir(), re.sub(r"[^\w.-]", "_", f".rlkernel-{os.geteuid()}-{namespace}-{device}"))


@cache
def _own_turns_file() -> Path:
    """For the CPU, where other graders have other cores."""
    return Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('turns')}")


def _cards(config: GraderConfig) -> list[str]:
    visible = machine.visible_gpus()
    if not visible:
        raise MachineError("no NVIDIA GPU is visible, and only backend=cpp needs none: grader.url= can name a server")
    if unknown := [index for index in config.gpus or [] if index >= len(visible)]:
        raise UsageError(f"grader.gpus names card {unknown[0]}, but only {len(visible)} can be seen")
    return [visible[index] for index in dict.fromkeys(config.gpus)] if config.gpus else visible
