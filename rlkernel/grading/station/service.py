"""The station itself, which lives in a host process and takes one job at a time."""

import subprocess
import sys
import time
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlkernel.errors import MachineError
from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.config import GRADER_VERSION, GraderConfig
from rlkernel.grading.device.programs import preload_triton
from rlkernel.grading.hosts import Notify
from rlkernel.grading.jobs import Hardware, Job, problem_key
from rlkernel.grading.messages import Plan
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.shares import Share
from rlkernel.grading.station.crew import Crew
from rlkernel.grading.station.outcomes import NeedsBuild
from rlkernel.grading.station.trial import Trial, Vetted
from rlkernel.text import storable
from rlkernel.types import Rules, Status, Verdict, Vetting

_KINDS = ["original", "signed", "wide"]
_REMEMBERED = 4096
_COPIES_IN_A_TRIAL = 5  # of a problem's inputs and outputs, between judge and runner


class StationService:
    def __init__(self, config: GraderConfig, share: Share, notify: Notify) -> None:
        self._crew = Crew(config, share, notify)
        self._problems: OrderedDict[str, Vetted | str] = OrderedDict()  # a string says why it is a bad problem

    def start(self) -> Hardware:
        if self._crew.gpu and not Path("/dev/nvidia-uvm").exists():
            # The first use of CUDA after a boot makes this device file, which a confined process cannot.
            subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"], check=False)
        judge = self._crew.judge
        if self._crew.gpu:
            preload_triton()
        self._crew.call_spares()
        name, architecture, self._memory_bytes = _hardware_of(judge)
        self._hardware = Hardware(name, architecture)
        return self._hardware

    def close(self) -> None:
        self._crew.close()

    def vet(self, problem: str, rules: Rules) -> Vetting:
        vetted = self._vetted(problem, rules)
        if isinstance(vetted, Vetted) and vetted.plan.slot_bytes * _COPIES_IN_A_TRIAL > self._memory_bytes:
            vetted = self._too_large(problem, rules) or vetted
        facts: dict[str, Any] = (
            {"fault": vetted, "precision": rules.precision}
            if isinstance(vetted, str)
            else {"baseline_ms": vetted.alone_ms, "precision": vetted.plan.precision}
        )
        return Vetting(
            hardware=self._hardware.name,
            architecture=self._hardware.architecture,
            threads=None if self._crew.gpu else self._crew.share.threads,
            grader_version=GRADER_VERSION,
            **facts,
        )

    def grade(self, job: Job) -> Verdict | BuildSpec:
        if job.rules.backend == "triton" and find_spec("triton") is None:
            return Verdict(status=Status.INFRA_ERROR, feedback="backend=triton needs Triton: pip install triton")
        try:
            verdict, may_not_fit = self._try_twice(job)
        except NeedsBuild as needed:
            self._close_arenas()
            return needed.spec
        if may_not_fit and (fault := self._too_large(job.problem, job.rules)):
            verdict = Verdict(status=Status.BAD_PROBLEM, feedback=fault)
        return verdict.model_copy(update={"hardware": self._hardware.name})

    def _try_twice(self, job: Job) -> tuple[Verdict, bool]:
        """The verdict, and whether the problem may not fit: in the last try, memory ran out or the judge failed."""
        for last_try in (False, True):
            start = time.monotonic()
            vetted = self._vetted(job.problem, job.rules)
            if isinstance(vetted, str):
                return Verdict(status=Status.BAD_PROBLEM, feedback=vetted), False
            trial = Trial(self._crew, vetted, job)
            trial.seconds["vet"] = time.monotonic() - start
            try:
                verdict = trial.run()
            except ChildFailed as error:
                failure = error
                self._crew.dismiss_runner(wait=True)
                self._crew.dismiss_judge()
                continue
            if trial.out_of_memory and not last_try:  # the runner before it may not yet have let go of its memory
                self._crew.dismiss_runner(wait=True)
                continue
            facts = {"precision": vetted.plan.precision, "stage_seconds": trial.seconds}
            return verdict.model_copy(update=facts), trial.out_of_memory
        feedback = f"The grader's own process failed beside this kernel: {failure}"
        return Verdict(status=Status.RUNTIME_ERROR, feedback=feedback), True

    def _too_large(self, problem: str, rules: Rules) -> str | None:
        """Grades the reference as its own candidate, to learn whether anything could pass on this device."""
        key = problem_key(problem, rules)
        vetted = self._problems[key]
        if isinstance(vetted, str):
            return vetted
        if vetted.fits:
            return None
        self._crew.dismiss_runner(wait=True)
        lenient = rules.model_copy(update={"require_kernel": False, "libraries": True})
        verdict, may_not_fit = self._try_twice(Job(problem, f"{problem}\nModelNew = Model\n", lenient))
        if not may_not_fit:
            vetted.fits = True
            return None
        fault = f"The reference cannot be graded against itself on {self._hardware.name}. {verdict.feedback}"
        self._problems[key] = fault
        return fault

    def _close_arenas(self) -> None:
        try:
            self._crew.judge.call("close")
        except ChildFailed:
            self._crew.dismiss_judge()

    def _vetted(self, problem: str, rules: Rules) -> Vetted | str:
        """Leaves the problem selected in the judge."""
        key = problem_key(problem, rules)
        known = self._problems.get(key)
        try:
            held = isinstance(known, str) or (known and self._crew.judge.call("select", key))
        except ChildFailed:
            self._crew.dismiss_judge()
            held = False
        self._problems[key] = vetted = known if known and held else self._admit(key, problem, rules)
        self._problems.move_to_end(key)
        if len(self._problems) > _REMEMBERED:
            self._problems.popitem(last=False)
        return vetted

    def _admit(self, key: str, problem: str, rules: Rules) -> Vetted | str:
        # Other kinds of input can be what crashes a reference, such as negative values in a device-side assert.
        for kinds in (_KINDS, _KINDS[:1]):
            judge = self._crew.judge
            _hardware_of(judge)  # so that a judge that cannot start is not blamed on the problem
            try:
                reply = judge.call("vet", key, problem, rules.model_dump(), kinds)
                if reply.get("out_of_memory"):
                    self._crew.dismiss_runner(wait=True)
                    reply = judge.call("vet", key, problem, rules.model_dump(), kinds)
                if "fault" in reply:
                    return storable(str(reply["fault"]))
                with self._crew.quiet():
                    return Vetted(Plan(**reply["plan"]), judge.call("time_alone"))
            except ChildFailed as failure:
                self._crew.dismiss_runner(wait=True)
                self._crew.dismiss_judge()
                fault = f"The reference {'fails: ' if failure.cause == 'raised' else ''}{failure}"
                if failure.cause in ("timeout", "limit"):
                    break
        self.start()  # raises if the device itself has failed
        return fault


def _hardware_of(judge: Child) -> Any:
    try:
        return judge.call("hardware")
    except ChildFailed as failure:
        raise MachineError(f"the judge could not start: {str(failure).splitlines()[-1]}") from failure
