"""One candidate, from a spare runner to a verdict. Read `GradingRun.grade` for the order of the steps."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from rlkernel.errors import MachineError
from rlkernel.grading.judge.judge import Judge
from rlkernel.grading.judge.workloads import volume, words_for
from rlkernel.grading.machine import waited_ms
from rlkernel.grading.messages import Description, DeviceRates, Extension, Trace, Workload
from rlkernel.grading.runner.runner import Runner
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import ChildFailed
from rlkernel.grading.sandbox.jail import write_files
from rlkernel.grading.scheduling.delivery import extensions_in, files_of
from rlkernel.grading.scheduling.jobs import GradingJob
from rlkernel.grading.scheduling.verdicts import Findings, Timing
from rlkernel.grading.worker import feedback
from rlkernel.grading.worker.benchmark import Benchmark
from rlkernel.grading.worker.checks import Checks
from rlkernel.grading.worker.feedback import Measured, Roofline
from rlkernel.grading.worker.judges import ProblemRefused, TimedWorkload, VettedProblem
from rlkernel.grading.worker.processes import START_SECONDS, ProcessPool
from rlkernel.grading.worker.profile import Profile, profile_cpu, profile_gpu
from rlkernel.grading.worker.rejections import NeedsBuild, NeedsQueues, Rejected, rejection
from rlkernel.grading.worker.streams import StreamChecks, StreamTrial
from rlkernel.grading.worker.turns import Crowded
from rlkernel.text import one_line
from rlkernel.types import Sizes, Status

_SLOWED = 1.05  # a baseline that is this much slower beside a candidate is timed again without it
_LARGE_BYTES = 1 << 30
_BUSY_SHARE = 0.25
_BASELINES = {"eager": "PyTorch", "compile": "torch.compile", "best": "the faster baseline"}


class GradingRun:
    def __init__(
        self, pool: ProcessPool, vetted: VettedProblem, job: GradingJob, found: Findings, *, all_queues: bool
    ) -> None:
        self._pool, self._vetted, self._job, self._found, self._all_queues = pool, vetted, job, found, all_queues
        self._judge, self._plan = vetted.judge, vetted.plan
        # What might have gone otherwise with the device to itself. The shortage is of memory on the device.
        self.out_of_memory = self.ran_out_of_time = self.passed_limit = self.saw_shortage = False
        self._sizes: Sizes = {}  # of the workload in hand

    def grade(self, rates: DeviceRates) -> None:
        """Fills in the findings.

        Raises `NeedsBuild`, `NeedsQueues`, `Crowded`, `ChildFailed` for the judge, or `MachineError`.
        """
        found, builds = self._found, self._job.builds.values()
        try:
            with self._stage("prepare"):
                self._prepare()
            words = self._check_and_time(rates)
            self.saw_shortage |= self._judge.call(Judge.ran_out_of_memory)
        except Rejected as rejected:
            found.status, words = rejected.status, rejected.feedback
            self.saw_shortage = self._judge.call(Judge.is_short_of_memory)
        except (NeedsBuild, NeedsQueues, Crowded):
            self._judge.call(Judge.close)
            raise
        finally:
            with self._stage("clean_up"):
                self._pool.dismiss_runner(wait=not self._pool.gpu or self._plan.slot_bytes > _LARGE_BYTES)
        self._judge.call(Judge.close)
        found.feedback = "\n".join([words, *dict.fromkeys(note for build in builds for note in build.notes)])
        built = [build.fast for build in builds if build.library]
        if self._plan.fault:
            found.status, found.feedback = Status.BAD_PROBLEM, str(ProblemRefused(self._plan.fault))
            if found.official_correct is None:  # a later turn of KernelBench's protocol is told why
                found.feedback += f"\nThe kernel failed too:\n{words}"
            found.official_correct, found.official_correct_loose = (
                bool(found.official_correct),
                bool(found.official_correct_loose),
            )
        found.baseline_used = self._vetted.baseline_used
        found.fast_build = all(built) if built else None
        found.precision, found.mode = self._plan.precision, self._plan.mode

    def _check_and_time(self, rates: DeviceRates) -> str:
        """The feedback for a kernel that is `ok`. Raises `Rejected` for any other."""
        rules, checks = self._job.rules, self._checks
        with self._stage("load", "being imported and constructed"):
            self._runner.wake_for(Runner.load, self._job.problem, self._job.kernel, self._deliver())
        with self._stage("check", "running forward and backward" if self._plan.gradients else "running forward"):
            checks.check_officially(every_draw=rules.official_timing)
            if rules.official_timing and self._found.official_correct_loose:
                # Now, so that a kernel which only KernelBench accepts has its time too.
                with self._pool.quiet(self._judge):
                    checks.time_officially(compiled=self._vetted.baseline_used not in ("eager", None))
            if self._plan.fault:
                return ""
            traces = checks.check()
            self._refuse_library_work([trace for _, trace in traces])
            self._restart()
        with self._pool.quiet(self._judge):
            with self._stage("time", "being timed"):
                measured = [self._measure(one, rates) for one in self._vetted.workloads]
                self._sizes = {}
                checks.audit()
            # Where only some sizes are left to a library, the profile is of the largest that is not.
            sizes, trace = max(reversed(traces), key=lambda pair: (not pair[1].library_made, volume(pair[0])))
            index = [one.sizes for one in measured].index(sizes)
            with self._stage("profile", "being profiled"):
                self._measure_memory()
                profile = self._profile(self._vetted.workloads[index].workload, trace, measured[index].timing)
        if self._pool.gpu:
            with self._stage("streams", "running amid other work on its stream"):
                self._try_streams(measured, rates)
        with self._stage("time"):
            measured = list(map(self._with_fair_baseline, measured, self._vetted.workloads))
        self._found.timings = [(one.sizes, one.timing) for one in measured]
        shares = [share for one in measured if (share := one.roofline.share(one.timing.kernel_ms))]
        self._found.roofline_share = geometric_mean(shares) if shares else None
        words = feedback.describe(measured, measured[index], profile, _BASELINES[self._vetted.baseline_used or "eager"])
        if fault := self._vetted.compile_fault:
            words += f"\nThe baseline is eager PyTorch. {one_line(fault, 300)}"
        return words

    def _measure(self, timed: TimedWorkload, rates: DeviceRates) -> Measured:
        workload = timed.workload
        self._sizes = workload.sizes
        timing, slow_kind = self._benchmark(timed).measure(timed.alone_ms)
        roofline = Roofline.of(self._plan, workload.work, rates, self._pool.gpu)
        return Measured(workload.sizes, timing, roofline, slow_kind and workload.hard_kinds[slow_kind])

    def _try_streams(self, measured: list[Measured], rates: DeviceRates) -> None:
        trials = [
            StreamTrial(self._benchmark(timed), one.timing.kernel_ms, timed.workload.slot_bytes / rates.bytes_per_ms)
            for timed, one in zip(self._vetted.workloads, measured, strict=True)
            if not self._plan.effects.remembers
        ]
        checks = StreamChecks(self._runner, trials, partial(self._pool.quiet, self._judge), self._all_queues)
        checks.run(self._found)
        self.saw_shortage = checks.ran_out_of_memory

    def _measure_memory(self) -> None:
        workload = max((one.workload for one in self._vetted.workloads), key=lambda one: one.peak_bytes)
        self._found.peak_memory_bytes = self._runner.wake_for(Runner.peak_bytes, self._inputs_to_profile(workload))
        self._found.reference_peak_memory_bytes = workload.peak_bytes

    @contextmanager
    def _stage(self, name: str, step: str | None = None) -> Iterator[None]:
        """`step` says what the candidate is doing, in the stages where a runner's failure is the candidate's."""
        start = self._pool.turns.clock()
        try:
            yield
        except ChildFailed as failure:
            if failure.child is self._judge:
                raise
            if step is None or failure.child is not self._runner:
                raise MachineError(f"a runner failed before it had a kernel: {failure}") from failure
            self.out_of_memory = failure.kind is ErrorKind.OUT_OF_MEMORY
            # Waiting for a card counts as computing, so a kernel that slept was kept from neither that nor a core.
            group = self._runner.group
            busy = group.computed_ms() + waited_ms(group.leader) > _BUSY_SHARE * 1e3 * self._runner.limits.seconds
            self.ran_out_of_time, self.passed_limit = failure.cause == "timeout" and busy, failure.cause == "limit"
            sizes = self._sizes or self._checks.sizes
            raise rejection(failure, self._job, f"{step} at {words_for(sizes)}" if sizes else step) from failure
        finally:
            seconds = self._found.stage_seconds
            seconds[name] = seconds.get(name, 0.0) + self._pool.turns.clock() - start

    def _prepare(self) -> None:
        self._runner = self._pool.next_runner(all_queues=self._all_queues)
        memory = self._judge.call(Judge.open, [one.workload for one in self._vetted.workloads])
        try:
            self._runner.call(Runner.attach, self._plan, memory, seconds=START_SECONDS)
        finally:
            os.close(memory.descriptor)
        self._checks = Checks(self._judge, self._runner, self._plan, self._found, self._pool.turns.clock)
        if unrehearsed := [one for one in self._vetted.workloads if not one.overhead_ms]:
            with self._pool.quiet(self._judge):
                for timed in unrehearsed:
                    self._benchmark(timed).rehearse()

    def _benchmark(self, timed: TimedWorkload) -> Benchmark:
        device = self._pool.gpu, self._pool.allocation.threads
        return Benchmark(
            self._judge, self._runner, self._plan, timed.workload, *device, timed.overhead_ms, self._restart
        )

    def _restart(self) -> None:
        self._checks.load("other", restart=bool(self._plan.life))

    def _deliver(self) -> dict[str, Extension]:
        """Each runner gets its own copy of what was built, so that none can alter another's."""
        write_files(self._runner.scratch, files_of(self._job))
        return extensions_in(self._runner.scratch, self._job)

    def _refuse_library_work(self, traces: list[Trace]) -> None:
        rules, operators = self._job.rules, list(dict.fromkeys(op for trace in traces for op in trace.compute_ops))
        if rules.require_kernel and all(trace.library_made for trace in traces):
            self._found.custom_share = 0.0
            raise self._no_kernel("PyTorch computed the whole result", operators)
        if not rules.libraries and operators:
            raise self._no_kernel("Libraries may not compute here, and the kernel calls PyTorch's operators", operators)

    def _profile(self, workload: Workload, trace: Trace, timing: Timing) -> Profile:
        next_inputs = partial(self._inputs_to_profile, workload)
        if self._pool.gpu:
            profile = self._profile_gpu(next_inputs())
        else:
            profile = profile_cpu(self._runner, next_inputs, self._job, trace, timing.kernel_ms)
        self._found.custom_share = profile.custom_share
        if self._job.rules.require_kernel and not profile.has_own_code:
            raise self._no_kernel("No code that the kernel compiled does the work", profile.library_calls)
        if not self._job.rules.libraries and profile.library_calls:
            raise self._no_kernel(
                "Libraries may not compute here, and the kernel runs their code", profile.library_calls
            )
        return profile

    def _inputs_to_profile(self, workload: Workload) -> Description:
        if self._plan.life:
            self._restart()
        staged = self._judge.call(Judge.stage, workload, [workload.timed_kind])
        self._judge.call(Judge.reveal, staged.ticket)
        if self._plan.life:  # its first call may prepare something
            self._runner.wake_for(Runner.batch, workload, staged.inputs)
        return staged.inputs[0]

    def _profile_gpu(self, inputs: Description) -> Profile:
        """Where CUPTI seems to have failed, a runner that has had no kernel shows whose fault that is."""
        try:
            return profile_gpu(self._runner, inputs, self._job)
        except ChildFailed as failure:
            if failure.kind is ErrorKind.PROFILER:
                self._pool.dismiss_runner(wait=True)
                try:
                    self._pool.next_runner().call(Runner.try_profiler, seconds=START_SECONDS)
                except ChildFailed as again:
                    raise MachineError(f"CUPTI, which lists a kernel's launches, does not work: {again}") from again
            raise

    def _no_kernel(self, reason: str, calls: list[str]) -> Rejected:
        words = f"The output is correct. {reason}{f' ({feedback.listed(calls)})' if calls else ''}."
        errors = [build.errors for build in self._job.builds.values() if build.library is None]
        return Rejected(Status.NO_KERNEL, f"{words} Its extension did not build:\n{errors[0]}" if errors else words)

    def _with_fair_baseline(self, measured: Measured, timed: TimedWorkload) -> Measured:
        if measured.slow_kind or measured.timing.baseline_ms <= _SLOWED * timed.alone_ms:
            return measured
        self._pool.dismiss_runner(wait=True)
        with self._pool.quiet(self._judge):
            timed.alone_ms = self._judge.call(Judge.time_alone, timed.workload)
        if measured.timing.baseline_ms <= _SLOWED * timed.alone_ms:
            return measured
        return replace(measured, timing=measured.timing.against(timed.alone_ms))
