"""One kernel, from its builds to a diagnosis. The device worker calls this while it has the card to itself."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlkernel.concurrency import gather
from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.device.failures import explain
from rlkernel.grading.diagnosis.counters import MOST_LAUNCHES, Counters, read_counters
from rlkernel.grading.diagnosis.limiters import Limiter, find_limiters
from rlkernel.grading.diagnosis.replay import REQUEST_FILE, Replay, ReplayRequest
from rlkernel.grading.diagnosis.sanitizer import CHECKS, Sources, first_fault, is_clean, run_check
from rlkernel.grading.diagnosis.tools import ToolFailed, ToolOutput, ToolRunner, find_tool
from rlkernel.grading.judge.workloads import volume, words_for
from rlkernel.grading.languages import languages_on
from rlkernel.grading.languages.base import Candidate
from rlkernel.grading.messages import Launch, Plan
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.sandbox.jail import Limits, write_files
from rlkernel.grading.scheduling.delivery import extensions_in, files_of, wanted_build
from rlkernel.grading.scheduling.jobs import GradingJob
from rlkernel.grading.scheduling.resources import Allocation
from rlkernel.text import one_line, storable
from rlkernel.types import Diagnosis, Sizes

_PYTHON = [str(Path(__file__).with_name("start.py"))]
_PATIENCE = 2  # times the limit on a kernel's step, for a tool's whole run
_MOST_KERNELS, _LEAST_SHARE = 3, 0.1  # of the kernel's own time
_MOST_LIMITERS = 4
_AT_ONCE_BYTES = 256 << 20  # of inputs, outputs and state, up to which the sanitizer's checks run side by side
_CHECK_BYTES = 8 << 30  # of host memory, that each of them must then have


@dataclass
class Diagnoser:
    config: GraderConfig
    allocation: Allocation
    job: GradingJob
    plan: Plan

    def diagnose(self) -> Diagnosis | BuildSpec:
        """A spec is a build that the job lacks."""
        job, allocation = self.job, self.allocation
        assert job.tool
        limits = Limits(_PATIENCE * self.config.timeout_s, allocation.runner_bytes)
        self._cores = [*allocation.timing_cores, *allocation.support_cores]
        self._request = self._make_request()
        try:
            program = find_tool(job.tool)
            launches = self._rehearse(limits)
            if isinstance(launches, BuildSpec):
                return launches
            files = files_of(job) | {REQUEST_FILE: self._request.model_dump_json().encode()}
            card = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # as the device worker has set it
            tool = ToolRunner(program, card, limits, self.config.sandbox, files, self._cores)
            text, causes = asyncio.run(self._count(tool, launches) if job.tool == "ncu" else self._sanitize(tool))
        except ToolFailed as failure:
            return Diagnosis(text=storable(f"{job.tool} gave no diagnosis: {failure}."))
        return Diagnosis(text=storable(text), tool=job.tool, causes=causes)

    def _make_request(self) -> ReplayRequest:
        """Counters are read at the largest size. Errors are looked for at every size of the checks, smallest first."""
        job, profiled = self.job, self.job.tool == "ncu"
        sizes: list[Sizes]
        if profiled:
            sizes = [max((one.sizes for one in self.plan.workloads), key=volume)]
        else:
            sizes = sorted({tuple(step.sizes.items()): step.sizes for step in self.plan.steps}.values(), key=volume)
        builds = extensions_in(Path(), job)
        problem, kernel = storable(job.problem), storable(job.kernel)
        return ReplayRequest(
            problem=problem, kernel=kernel, plan=self.plan, builds=builds, sizes=sizes, profiled=profiled
        )

    def _rehearse(self, limits: Limits) -> list[tuple[Launch, bool]] | BuildSpec:
        """The launches of a profiled call, slowest first, and whether each is the kernel's own."""
        job, gpu = self.job, self.allocation.card is not None
        child = Child(
            lambda channel: Replay(gpu, channel), explain, limits, self._cores, gpu=gpu, confined=self.config.sandbox
        )
        try:
            write_files(child.scratch, files_of(job))
            launches = child.call(Replay.rehearse, self._request)
            libraries = [build.library or b"" for build in job.builds.values()]
            candidate, languages = Candidate(job.kernel, job.rules, libraries, child.scratch), languages_on(gpu)
            return [(one, any(language.owns_launch(one, candidate) for language in languages)) for one in launches]
        except ChildFailed as failure:
            if failure.kind is ErrorKind.NEEDS_BUILD and (spec := wanted_build(failure)):
                return spec
            if self._request.profiled:
                raise ToolFailed(f"the kernel failed when it was run again: {one_line(str(failure), 300)}") from failure
            return []
        finally:
            child.reap()

    async def _count(self, ncu: ToolRunner, launches: list[tuple[Launch, bool]]) -> tuple[str, list[str]]:
        own = [launch for launch, is_own in launches if is_own]
        own_ms, total_ms = sum(launch.ms for launch in own), sum(launch.ms for launch, _ in launches)
        if not own_ms:
            raise ToolFailed("the kernel launches no code of its own")
        chosen = own[:1]
        for launch in own[1:_MOST_KERNELS]:  # none may use up the launches that the slowest needs
            if launch.ms >= _LEAST_SHARE * own_ms and sum(one.count for one in [*chosen, launch]) <= MOST_LAUNCHES:
                chosen.append(launch)
        counted = await read_counters(ncu, _PYTHON, [launch.symbol for launch in chosen])
        (sizes,), causes = self._request.sizes, list[str]()
        lines = [f"Nsight Compute's counters{f' at {words_for(sizes)}' if sizes else ''}, likeliest limiter first."]
        if own_ms < total_ms / 2:
            causes.append("library_time")
            slowest = next(launch.name for launch, is_own in launches if not is_own)
            lines.append(f"Libraries take {1 - own_ms / total_ms:.0%} of the GPU time, most of all {slowest}.")
        for launch in chosen:
            if counters := counted.get(launch.symbol):
                limiters = find_limiters(counters)[:_MOST_LIMITERS]
                causes += [limiter.cause for limiter in limiters]
                lines += _launch_lines(launch, launch.ms / total_ms, counters, limiters)
            else:
                lines.append(f"{launch.name}, {launch.ms / total_ms:.0%} of the GPU time: its counters were not read.")
        return "\n".join(lines), list(dict.fromkeys(causes))

    async def _sanitize(self, sanitizer: ToolRunner) -> tuple[str, list[str]]:
        # Triton's compiler manages shared memory and barriers, and racecheck would blame its harmless double writes.
        checks = list(CHECKS) if "__global__" in self.job.kernel else ["memcheck"]
        sources = Sources(self.job.kernel, [spec.files for spec in self.job.specs])
        limits, small = sanitizer.limits, self.plan.state_region[1] <= _AT_ONCE_BYTES
        at_once = max(1, min(len(checks), limits.memory_bytes // _CHECK_BYTES)) if small else 1
        sanitizer = replace(sanitizer, limits=replace(limits, memory_bytes=limits.memory_bytes // at_once))
        outputs: dict[str, ToolOutput] = {}
        for first in range(0, len(checks), at_once):
            batch = checks[first : first + at_once]
            finished = await gather(run_check(sanitizer, check, _PYTHON) for check in batch)
            for check, output in zip(batch, finished, strict=True):
                outputs[check] = output
                if fault := first_fault(output.log, sources):
                    return f"The first error that compute-sanitizer's {check} found:\n{fault.words}", [fault.cause]
        clean = [CHECKS[check] for check, output in outputs.items() if is_clean(output)]
        if not clean:
            raise ToolFailed(outputs["memcheck"].complaint())
        lines = [f"On the problem's own inputs, compute-sanitizer found no {' and no '.join(clean)}."]
        lines += [
            f"Its {name} did not finish: {one.complaint()}." for name, one in outputs.items() if not is_clean(one)
        ]
        return "\n".join([*lines, "It cannot see wrong arithmetic or indices, or a race in global memory."]), []


def _launch_lines(launch: Launch, share: float, c: Counters, limiters: Sequence[Limiter]) -> list[str]:
    return [
        f"{launch.name}{f' x{launch.count}' if launch.count > 1 else ''}, {share:.0%} of the GPU time:",
        *(f"{rank}. {limiter.words}" for rank, limiter in enumerate(limiters, 1)),
        f"Of peak: device memory {c.dram_use:.0%}, L2 {c.l2_use:.0%}, L1 {c.l1_use:.0%}, SMs {c.sm_use:.0%}. "
        f"Occupancy {c.occupancy:.0%}. One launch takes {c.ns / 1e6:.3g} ms.",
    ]
