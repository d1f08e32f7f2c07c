"""The judge's side of a grading run. The device worker calls the public methods.

Between `open` and `close` it serves one runner. Whatever it offers comes with a ticket, by which the answer is checked.
"""

import itertools
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlkernel.grading.device import official, programs
from rlkernel.grading.device.devices import open_device
from rlkernel.grading.device.failures import BadProblem
from rlkernel.grading.device.shared_buffer import SharedBuffer, packed_bytes
from rlkernel.grading.judge import vetting
from rlkernel.grading.judge.baseline import BaselineTimer
from rlkernel.grading.judge.checker import Check, Checker
from rlkernel.grading.judge.rates import measure_rates
from rlkernel.grading.messages import (
    BaselineBatch,
    BatchTicket,
    Called,
    CheckResult,
    CheckTicket,
    Description,
    DeviceRates,
    Hardware,
    Offer,
    OfficialOffer,
    OfficialResult,
    OfficialTicket,
    OfficialTiming,
    Plan,
    StagedBatch,
    WeightSet,
    Workload,
)
from rlkernel.grading.sandbox.calls import SharedMemory
from rlkernel.types import Rules

_ALONE_CALLS, _ALONE_S = 24, 0.05  # beyond three batches, a baseline is timed until either is reached


class Judge:
    """Is made before its problem is known, and serves only that one."""

    def __init__(self, gpu: bool) -> None:
        self._device = open_device(gpu)
        self._shared: SharedBuffer | None = None
        self._tickets = itertools.count()
        self._pending: dict[int, Any] = {}  # what each open ticket is for
        programs.disable_functional_dropout()
        if gpu:
            source = Path(__file__).with_name("warm_up.py").read_text(encoding="utf-8")
            vetting.vet(source, Rules(), self._device, 0)

    def hardware(self) -> Hardware:
        device = self._device
        return Hardware(name=device.name, architecture=device.architecture, memory_bytes=device.memory_bytes())

    def rates(self) -> DeviceRates:
        return measure_rates(self._device)

    def falls_idle(self, seconds: float) -> bool:
        return self._device.falls_idle(seconds)

    def is_short_of_memory(self) -> bool:
        return self._device.is_short_of_memory()

    def ran_out_of_memory(self) -> bool:
        """Since the last look. It may then have made do with a truth in FP32."""
        return self._device.ran_out_of_memory()

    def vet(self, problem: str, rules: Rules, keep_bytes: int, avoid: list[str]) -> Plan:
        """Raises `BadProblem`. Each of the plan's workloads must then be calibrated."""
        reference = vetting.vet(problem, rules, self._device, keep_bytes, avoid)
        self._problem, self._script, self._plan = reference.problem, reference.script, reference.plan
        self._baseline = BaselineTimer(self._problem, self._script)
        return self._plan

    def calibrate(self, workload: Workload) -> Workload:
        """Raises `NotCompilable` if its baseline is torch.compile, and that fails on this problem."""
        return self._baseline.calibrated(workload, self._plan.life)

    def time_alone(self, workload: Workload) -> float:
        """The baseline's time, as it is taken beside a candidate."""
        baseline, times, start = self._baseline, list[float](), time.monotonic()
        while len(times) < 3 * workload.slots or (len(times) < _ALONE_CALLS and time.monotonic() - start < _ALONE_S):
            if self._plan.life:
                baseline.restart()
                baseline.time(baseline.stage(workload, [workload.timed_kind]))
            times += baseline.time(baseline.stage(workload, [workload.timed_kind] * workload.slots))[0]
        baseline.close()
        return statistics.median(times)

    def open(self, workloads: list[Workload]) -> SharedMemory:
        weights_bytes = packed_bytes(self._problem.checkpoint_of("other", whole=True))
        size = max(self._plan.state_region[1], weights_bytes, *(workload.buffer_bytes for workload in workloads))
        self._shared = shared = SharedBuffer(self._device, size)
        shared.bytes(0, shared.size).zero_()  # the driver may hand back memory that held a truth
        self._device.drain()
        self._checker = Checker(self._problem, self._script, self._plan, shared)
        return SharedMemory(shared.size, shared.descriptor)

    def close(self) -> None:
        self._pending.clear()
        self._script.rewind()
        self._baseline.close()
        if shared := self._shared:
            self._shared = None
            shared.close()

    def release_memory(self) -> None:
        """Before another problem's turn."""
        self.close()
        self._device.trim(fully=True)

    def offer_weights(self, which: WeightSet, whole: bool) -> Description:
        """Unless `whole`, what the model remembers is left as it is."""
        assert self._shared
        return self._checker.offer(self._problem.checkpoint_of(which, whole=whole), self._shared.size)

    def offer_official(self) -> OfficialOffer:
        expected, inputs = self._checker.official_check()
        return OfficialOffer(ticket=OfficialTicket(self._issue((expected, inputs))), inputs=inputs)

    def check_official(self, ticket: OfficialTicket, called: Called) -> OfficialResult:
        return self._checker.judge_officially(called, *self._pending.pop(ticket))

    def time_official(self, compiled: bool) -> OfficialTiming:
        """Times the baseline as KernelBench does, and offers the same inputs."""
        inputs, times = self._problem.draw_within(self._plan.input_bytes, self._problem.as_written()), []
        offered = self._checker.offer(inputs, self._plan.input_bytes)
        calls = official.BASELINE_UNCOUNTED + official.TRIALS
        self._baseline.restart()
        with suppress(BadProblem), self._problem.running():  # a cache may not last for that many calls
            function = self._baseline.function(compiled)
            times = official.official_times(function, inputs, self._device, calls, official.LIMIT_SECONDS)
        del inputs
        self._device.leave_free(self._plan.slot_bytes)
        return OfficialTiming(inputs=offered, baseline_ms=official.official_mean(times, official.BASELINE_UNCOUNTED))

    def offer_next(self) -> Offer:
        """The inputs of the next of the plan's steps."""
        self._pending.clear()  # so that the last one's memory is free for the next
        return self._offer(self._checker.next_check())

    def peak_of(self, ticket: CheckTicket) -> float | None:
        """The largest input of that offer, if `offer_scaled_down` can lower it."""
        return self._checker.peak_of(self._pending[ticket])

    def offer_scaled_down(self, ticket: CheckTicket, peak: float) -> Offer | None:
        """The first offer's ticket stays open."""
        self._pending = {ticket: self._pending[ticket]}
        check = self._checker.scaled_down(self._pending[ticket], peak)
        return self._offer(check) if check else None

    def check(self, ticket: CheckTicket, called: Called) -> CheckResult:
        return self._checker.judge(self._pending[ticket], called)

    def restart_baseline(self) -> None:
        self._baseline.restart()

    def stage(self, workload: Workload, kinds: list[str]) -> StagedBatch:
        """One timed call for each of `kinds`."""
        self._pending.clear()
        batch = self._baseline.stage(workload, kinds)
        return StagedBatch(ticket=BatchTicket(self._issue(batch)), inputs=[call.described for call in batch.calls])

    def reveal(self, ticket: BatchTicket) -> None:
        assert self._shared
        self._baseline.reveal(self._pending[ticket], self._shared)

    def collect(self, ticket: BatchTicket) -> None:
        assert self._shared
        self._baseline.collect(self._pending[ticket], self._shared)

    def time_baseline(self, ticket: BatchTicket, results: list[Description]) -> BaselineBatch:
        return self._baseline.answer(self._pending.pop(ticket), results)

    def check_state(self, workload: Workload, state: Description) -> str | None:
        """What is wrong with a kernel's running averages, after the same timed calls as the baseline's."""
        values = self._checker.state_from(state)
        return values if isinstance(values, str) else self._baseline.state_fault(workload, values)

    def _offer(self, check: Check) -> Offer:
        return Offer(ticket=CheckTicket(self._issue(check)), inputs=check.inputs)

    def _issue(self, subject: Any) -> int:
        self._pending[ticket := next(self._tickets)] = subject
        return ticket
