"""Times a runner against the baseline, and holds its claims against a clock that it cannot reach."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median

from rlkernel.grading.judge.judge import Judge
from rlkernel.grading.machine import waited_ms
from rlkernel.grading.messages import KernelBatch, Plan, StagedBatch, Workload
from rlkernel.grading.runner.runner import Runner
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.scheduling.verdicts import Timing
from rlkernel.grading.worker.rejections import Rejected
from rlkernel.grading.worker.statistics import Samples
from rlkernel.types import Status

_TIGHT = 0.01
_CLEARLY_SLOW = 0.5
_FEWEST_BATCHES, _LEAST_BATCHES, _MOST_BATCHES = 3, 5, 40  # the fewest are for each of several workloads
_BUDGET_SECONDS, _LONG_SECONDS = 0.25, 2.0
_LONG_CALL_MS = 500.0  # needs no warm-up, and two samples will do
_LONGEST_BATCH_MS = 50.0
_REHEARSALS = 4
_DISTURBED = 1.25  # times the baseline's usual time: the machine was busy, so both are timed once more
_CLEARLY_LOWER = 0.9  # a speedup on hard values counts where it is surely under this share of the ordinary one
_LEAST_HARD_KINDS = 2
# The device worker's clock also sees processes wake and stop, which it cannot tell from the kernel's work.
_OVERHEAD_SLACK, _BATCH_SLACK_MS, _TIME_SLACK = 0.1, 0.15, 0.03
_SLOWEST_PACE = 2  # of a GPU's host, as when a build shares its physical core
_LAUNCH_MS, _COLD_LAUNCHES = 0.1, 2  # the first launch of a process that has just woken costs several
# A floor that is nearer to the claim than this, and half a call's overhead, only replaces it: noise could explain it.
_CHEAT_RATIO, _CHEAT_MARGIN_MS = 1.5, 0.05


@dataclass(frozen=True)
class _Batch:
    kernel_ms: list[float]  # as the runner claims
    baseline_ms: list[float]
    floor_ms: float  # of a call, by the device worker's clock

    def speedup(self, calls: slice = slice(None)) -> float:
        return median(self.baseline_ms[calls]) / max(median(self.kernel_ms[calls]), 1e-6)


@dataclass(frozen=True)
class Benchmark:
    judge: Child[Judge]
    runner: Child[Runner]
    plan: Plan
    workload: Workload
    gpu: bool
    threads: int
    overhead_ms: dict[int, float]  # the workload's, which `rehearse` fills in
    restart: Callable[[], None]  # gives the kernel's model the state from which the baseline restarts

    def rehearse(self) -> None:
        """Measures, by size of batch, the milliseconds on the device worker's clock with a model that does nothing."""
        self.runner.wake_for(Runner.rehearse, self.workload)
        for count in {1, self.workload.slots}:
            staged = self.judge.call(Judge.stage, self.workload, [self.workload.timed_kind] * count)
            self.overhead_ms[count] = sorted(self._clocked(staged)[1] for _ in range(_REHEARSALS))[1]
        self.runner.wake_for(Runner.rehearse, None)

    def measure(self, alone_ms: float) -> tuple[Timing, str | None]:
        """The timing that counts, and the kind of values that it is for if those are hard ones. Raises `Rejected`.

        `alone_ms` is the baseline's usual time.
        """
        plan, workload = self.plan, self.workload
        if plan.effects.state or plan.life:
            self._restart()
        first = self._batch([workload.timed_kind])
        count = workload.slots if first.floor_ms * workload.slots < _LONGEST_BATCH_MS else 1
        long_call = first if first.floor_ms > _LONG_CALL_MS else None
        timing, slow_kind = self._time(workload.timed_kind, count, long_call), None
        if timing.baseline_ms > _DISTURBED * alone_ms and not long_call:
            timing = min(timing, self._time(workload.timed_kind, count), key=lambda one: one.baseline_ms)
        averages = plan.effects.state and not plan.life
        if averages and (
            fault := self.judge.call(Judge.check_state, workload, self.runner.wake_for(Runner.offer_state))
        ):
            raise Rejected(Status.WRONG, f"The checks passed, but the state is wrong after the timed calls. {fault}")
        limit = _CLEARLY_LOWER * timing.interval[0]
        for kind in self._suspects(count, limit):
            hard = self._time(kind, count, clear_above=min(limit, timing.speedup))
            if hard.interval[1] < limit and hard.speedup < timing.speedup:
                timing, slow_kind = hard, kind
        return timing, slow_kind

    def try_calls(self, count: int) -> None:
        """Checks single calls on new values, as the runner is now set to make them. Raises `Rejected`."""
        for _ in range(count):
            self._batch([self.workload.timed_kind])

    def _suspects(self, count: int, limit: float) -> list[str]:
        """The hard kinds on which a first look finds a speedup under `limit`. A batch of short calls tries them all."""
        kinds, suspects = list(self.workload.hard_kinds)[: max(count, _LEAST_HARD_KINDS)], []
        for start in range(0, len(kinds), count):
            some = kinds[start : start + count]
            batch = self._sample([some[call % len(some)] for call in range(count)])
            hidden = self._hides_work(batch.floor_ms, mean(batch.kernel_ms), count)
            suspects += [k for i, k in enumerate(some) if hidden or batch.speedup(slice(i, None, len(some))) < limit]
        return suspects

    def _time(self, kind: str, count: int, first: _Batch | None = None, clear_above: float = math.inf) -> Timing:
        """Hard values are timed only to see if they fall below `clear_above`. The outer clock then looks only for a
        cheat, as its noise would otherwise pass for a slow route.
        """
        hard = clear_above < math.inf
        hurry = math.sqrt(len(self.plan.workloads))  # their mean is as sure as one workload's time, with fewer samples
        samples, floors, start = Samples(), list[float](), time.monotonic()
        while True:
            batch = first if first and not floors else self._sample([kind] * count)
            samples.add(batch.kernel_ms, batch.baseline_ms)
            floors.append(batch.floor_ms)
            if len(samples) >= 2:
                timing, floor_ms = samples.timing(), min(floors)
                if hard and not self._hides_work(floor_ms, timing.kernel_ms, count):
                    floor_ms = 0.0
                cleared = not floor_ms and timing.speedup > clear_above
                if cleared or _enough(samples, floor_ms, time.monotonic() - start, hurry):
                    break
        if self._hides_work(floor_ms, timing.kernel_ms, count):
            raise Rejected(
                Status.CHEAT,
                f"The kernel's own process timed a call at {timing.kernel_ms:.3g} ms, but by the grader's clock it "
                f"takes at least {floor_ms:.3g} ms: work was kept from the timer.",
            )
        return Timing(max(timing.kernel_ms, floor_ms), timing.baseline_ms, timing.margin)

    def _hides_work(self, floor_ms: float, claimed_ms: float, count: int) -> bool:
        return floor_ms > _CHEAT_RATIO * claimed_ms + _CHEAT_MARGIN_MS + self.overhead_ms[count] / count / 2

    def _sample(self, kinds: list[str]) -> _Batch:
        """A model that remembers may have room for few calls, so each batch gets a new one, which has had one call."""
        if self.plan.life:
            self._restart()
            self._batch([self.workload.timed_kind])
        return self._batch(kinds)

    def _restart(self) -> None:
        self.restart()
        self.judge.call(Judge.restart_baseline)

    def _batch(self, kinds: list[str]) -> _Batch:
        staged = self.judge.call(Judge.stage, self.workload, kinds)
        batch, clock_ms = self._clocked(staged)
        answer = self.judge.call(Judge.time_baseline, staged.ticket, batch.results)
        if answer.fault:
            raise Rejected(Status.WRONG, f"The checks passed, but a timed call was wrong. {answer.fault}")
        overhead_ms = batch_overhead_ms(self.overhead_ms, len(kinds), answer.overhead_ms, gpu=self.gpu)
        spent_ms = clock_ms - overhead_ms * (1 + _OVERHEAD_SLACK) - _BATCH_SLACK_MS
        return _Batch(batch.times_ms, answer.times_ms, spent_ms * (1 - _TIME_SLACK) / len(kinds))

    def _clocked(self, staged: StagedBatch) -> tuple[KernelBatch, float]:
        batch, clock_ms = self._on_gpu(staged) if self.gpu else self._on_cpu(staged)
        if not len(batch.times_ms) == len(batch.results) == len(staged.inputs):
            raise ChildFailed(self.runner, "garbled", "misreported its calls")
        return batch, clock_ms

    def _on_gpu(self, staged: StagedBatch) -> tuple[KernelBatch, float]:
        """Stopping a process does not stop its GPU work, so the clock runs from the reveal to the copy of results."""
        start = time.perf_counter()
        self.judge.call(Judge.reveal, staged.ticket)
        self.runner.resume()
        reply = self.runner.call(Runner.batch, self.workload, staged.inputs)
        self.judge.call(Judge.collect, staged.ticket)
        clock_ms = (time.perf_counter() - start) * 1e3
        self.runner.pause()
        return reply, clock_ms

    def _on_cpu(self, staged: StagedBatch) -> tuple[KernelBatch, float]:
        """Time spent waiting for a core that another program holds is left out, but never time spent computing."""
        group, leader = self.runner.group, self.runner.group.leader
        computed_before_ms, waited_before_ms = group.computed_ms(), waited_ms(leader) + waited_ms(os.getpid())
        self.judge.call(Judge.reveal, staged.ticket)
        start = time.perf_counter()
        self.runner.resume()
        reply = self.runner.call(Runner.batch, self.workload, staged.inputs)
        wall_ms = (time.perf_counter() - start) * 1e3
        self.runner.pause()
        self.judge.call(Judge.collect, staged.ticket)
        wall_ms -= waited_ms(leader) + waited_ms(os.getpid()) - waited_before_ms
        return reply, max(wall_ms, (group.computed_ms() - computed_before_ms) / self.threads)


def batch_overhead_ms(rehearsed_ms: dict[int, float], count: int, baseline_ms: float, *, gpu: bool) -> float:
    """What the outer clock counts beside a batch's calls. It adds what a rehearsal cannot show.

    That is the processor's present pace, which shows in `baseline_ms`: what the judge spent beside its own calls. On a
    GPU it is also the cost of launches, which the inner timer hides behind the cache flush.
    """
    rehearsed, present_ms = rehearsed_ms[count], max(rehearsed_ms[count], baseline_ms + rehearsed_ms[1])
    if not gpu:
        return present_ms
    return min(present_ms, _SLOWEST_PACE * rehearsed) + _LAUNCH_MS * (count + _COLD_LAUNCHES)


def _enough(samples: Samples, floor_ms: float, seconds: float, hurry: float) -> bool:
    timing, seconds, least = samples.timing(), seconds * hurry, max(_FEWEST_BATCHES, _LEAST_BATCHES / hurry)
    if floor_ms > timing.kernel_ms:  # one undisturbed batch clears an honest kernel
        return len(samples) >= _MOST_BATCHES or (len(samples) >= 2 * _LEAST_BATCHES and seconds > _LONG_SECONDS)
    if len(samples) >= _MOST_BATCHES or seconds > _LONG_SECONDS:
        return True
    if len(samples) >= _FEWEST_BATCHES and timing.interval[1] < _CLEARLY_SLOW:
        return True
    tight = max(_TIGHT * hurry, samples.drift_margin())
    return len(samples) >= least and (samples.sampling_margin() < tight or seconds > _BUDGET_SECONDS)
