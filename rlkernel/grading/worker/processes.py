"""The confined processes of one device: judges, runners, and spares of both that are ready for use."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from rlkernel.errors import MachineError
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.device.failures import explain
from rlkernel.grading.judge.judge import Judge
from rlkernel.grading.runner.runner import Runner
from rlkernel.grading.sandbox.channel import Channel
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.sandbox.fork_server import Notify
from rlkernel.grading.sandbox.jail import Limits
from rlkernel.grading.scheduling.resources import Allocation
from rlkernel.grading.worker.turns import Crowded, Turns

Served = TypeVar("Served")
START_SECONDS = 300  # a process's start is the machine's doing, so no limit of a kernel or problem holds for it
_DRAIN_SECONDS = 1.0
# Most of the time that the driver takes to open a card goes to the process's queues: by default 8 for kernels
# and 8 for copies. A runner needs one for its caller's stream, and one more to be tried on another.
_JUDGE_QUEUES = {"CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}
_RUNNER_QUEUES = _JUDGE_QUEUES | {"CUDA_DEVICE_MAX_CONNECTIONS": "2"}


@dataclass
class ProcessPool:
    config: GraderConfig
    allocation: Allocation
    notify: Notify  # True when the cores must fall quiet, and False afterwards
    evict: Callable[[], None]  # dismisses the judges, for a neighbour that needs their memory

    def __post_init__(self) -> None:
        self.gpu = self.allocation.card is not None
        self._spare_judges: deque[Child[Judge]] = deque()
        self._spare_runners: deque[Child[Runner]] = deque()
        self._runner: Child[Runner] | None = None
        self.runner_was_killed = False  # the one that was dismissed last: see `Child.was_killed`
        self._leaving: list[Child[Any]] = []
        self._unreaped: set[Child[Any]] = set()
        os.sched_setaffinity(0, self.allocation.support_cores)
        self.turns = Turns(self.allocation.turns_file, self._held, self._evict)

    def start_spares(self) -> None:
        # Shared memory counts as a file, and the judge makes it.
        memory_bytes = self.allocation.judge_bytes
        judge_limits = Limits(self.config.problem_timeout_s, memory_bytes, scratch_bytes=memory_bytes)
        while len(self._spare_judges) < self.allocation.spares:
            self._spare_judges.append(self._fork(lambda _: Judge(self.gpu), judge_limits, _JUDGE_QUEUES))
        while len(self._spare_runners) < self.allocation.spares:
            self._spare_runners.append(self._fork_runner(_RUNNER_QUEUES))

    def replace_spares(self) -> None:
        """For when they may have failed to start."""
        for spares in (self._spare_judges, self._spare_runners):
            while spares:
                self._reap(spares.pop())

    def spare_judge(self) -> Child[Judge]:
        """The next one, which has started and has seen no problem. Raises `MachineError`."""
        self.start_spares()
        try:
            self._spare_judges[0].call(Judge.hardware, seconds=START_SECONDS)
        except ChildFailed as failure:
            self._reap(self._spare_judges.popleft())
            raise MachineError(f"the judge could not start: {str(failure).splitlines()[-1]}") from failure
        return self._spare_judges[0]

    def next_judge(self) -> Child[Judge]:
        """It is the caller's until `dismiss_judge`."""
        judge = self.spare_judge()
        self._spare_judges.popleft()
        self.start_spares()
        judge.pin(self.allocation.working_cores)
        return judge

    def dismiss_judge(self, judge: Child[Judge]) -> None:
        self._send_off(judge)

    def next_runner(self, *, all_queues: bool = False) -> Child[Runner]:
        """It is the caller's until `dismiss_runner`. Only with `all_queues` do streams overlap as a user's do."""
        self.start_spares()
        self._runner = self._fork_runner({}) if all_queues else self._spare_runners.popleft()
        self.start_spares()
        self._runner.pin(self.allocation.working_cores)
        self._runner.resume()  # within `quiet`, spares are stopped
        if not (self.turns.alone or self.config.memory_gb):
            memory_bytes = self.allocation.runner_bytes // self.allocation.sharers
            self._runner.limits = replace(self._runner.limits, memory_bytes=memory_bytes)
        return self._runner

    def dismiss_runner(self, *, wait: bool) -> None:
        """A GPU takes a while to let go of a process, which need not hold up the next kernel's checks."""
        self.reap_dismissed()
        if runner := self._runner:
            self._runner, self.runner_was_killed = None, runner.was_killed
            self._send_off(runner)
        if wait:
            self.reap_dismissed()

    def reap_dismissed(self) -> None:
        """Afterwards their memory is free."""
        while self._leaving:
            self._reap(self._leaving.pop())

    @contextmanager
    def quiet(self, judge: Child[Judge]) -> Iterator[None]:
        """Nothing but the current judge and runner uses the device meanwhile. Raises `Crowded`.

        `judge` sees to it that the card has finished what the neighbours gave it.
        """
        self.reap_dismissed()
        with self.turns.others_stopped(), ExitStack() as stack:
            if not self.gpu:
                self.notify(True)
                stack.callback(self.notify, False)
            spares: list[Child[Any]] = [*self._spare_judges, *self._spare_runners]
            for spare in spares:
                stack.enter_context(spare.held())
            self._move(judge, self.allocation.timing_cores, self.allocation.clock_cores)
            stack.callback(self._move, judge, self.allocation.working_cores, self.allocation.support_cores)
            if self.turns.had_company() and not judge.call(Judge.falls_idle, _DRAIN_SECONDS):
                raise Crowded
            yield

    def close(self) -> None:
        with self.turns.uninterrupted():
            for child in self._unreaped:
                child.kill()
            for child in list(self._unreaped):
                self._reap(child)

    def _move(self, judge: Child[Judge], cores: list[int], own_cores: list[int]) -> None:
        os.sched_setaffinity(0, own_cores)
        judge.pin(cores)
        if self._runner:
            self._runner.pin(cores)

    @contextmanager
    def _held(self) -> Iterator[None]:
        with ExitStack() as stack:
            for child in self._unreaped:
                stack.enter_context(child.held())
            yield

    def _evict(self) -> None:
        self.evict()
        self.reap_dismissed()

    def _reap(self, child: Child[Any]) -> None:
        with self.turns.uninterrupted():
            self._unreaped.remove(child)
            child.reap()

    def _send_off(self, child: Child[Any]) -> None:
        child.pin(self.allocation.support_cores)
        child.kill()
        self._leaving.append(child)

    def _fork_runner(self, queues: dict[str, str]) -> Child[Runner]:
        limits = Limits(self.config.timeout_s, self.allocation.runner_bytes)
        return self._fork(lambda channel: Runner(self.gpu, channel), limits, queues)

    def _fork(self, make: Callable[[Channel], Served], limits: Limits, queues: dict[str, str]) -> Child[Served]:
        def prepared(channel: Channel) -> Served:
            os.environ.update(queues)
            torch.set_num_threads(self.allocation.threads)
            return make(channel)

        cores = self.allocation.support_cores
        with self.turns.uninterrupted():
            child = Child(prepared, explain, limits, cores, gpu=self.gpu, confined=self.config.sandbox)
            self._unreaped.add(child)
        return child
