"""What the scheduler asks of build workers and device workers. It is all plain data, so they may be on other machines.

Both raise `MachineError` where they fail, and the scheduler then tries another.
"""

from dataclasses import dataclass, field
from typing import Protocol

from rlkernel.grading.build.types import Build, BuildSpec, ProbeResult
from rlkernel.grading.messages import Hardware
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.types import Diagnosis, Profiler, Rules, Vetting, content_hash


@dataclass(frozen=True)
class GradingJob:
    problem: str
    kernel: str
    rules: Rules
    builds: dict[str, Build] = field(default_factory=dict)  # by the digest of their spec
    runtime: bytes | None = None  # the library that fast builds need
    files: dict[str, bytes] = field(default_factory=dict)
    tool: Profiler | None = None  # the kernel is to be run under it, not graded
    specs: tuple[BuildSpec, ...] = ()  # of the builds, for a tool's source lines


def problem_key(problem: str, rules: Rules) -> str:
    """The same for all jobs that share a truth and a baseline."""
    return f"{content_hash(problem)}-{rules.precision}-{rules.baseline}-{rules.backward}"


class BuildWorker(Protocol):
    """Finds and runs builds, many at once, with no device."""

    async def probe(self, problem: str, kernel: str, rules: Rules, architecture: str | None) -> ProbeResult: ...

    async def build(self, spec: BuildSpec, architecture: str | None) -> Build: ...

    async def runtime(self, gpu: bool) -> bytes: ...


class DeviceWorker(Protocol):
    """One device, with its judge and runners. It gets one call at a time."""

    async def start(self) -> Hardware:
        """Starts it, afresh if it has run before."""

    async def vet(self, problem: str, rules: Rules) -> Vetting: ...

    async def grade(self, job: GradingJob) -> Findings | BuildSpec | Vetting:
        """A spec is a build that the job lacks. A vetting says why the problem cannot be graded."""

    async def profile(self, job: GradingJob) -> Diagnosis | BuildSpec | Vetting:
        """Runs the kernel under the job's tool."""
