"""The device worker itself, which lives in a fork server and takes one job at a time."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import geometric_mean
from typing import TypeVar

from rlkernel.errors import MachineError
from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.config import GRADER_VERSION, GraderConfig
from rlkernel.grading.diagnosis.diagnose import Diagnoser
from rlkernel.grading.judge.judge import Judge
from rlkernel.grading.languages import LANGUAGES, languages_on
from rlkernel.grading.machine import first_card
from rlkernel.grading.messages import Hardware
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import ChildFailed
from rlkernel.grading.sandbox.fork_server import Notify
from rlkernel.grading.scheduling.jobs import GradingJob, problem_key
from rlkernel.grading.scheduling.resources import Allocation
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.grading.worker.grading_run import GradingRun
from rlkernel.grading.worker.judges import JudgeCache, ProblemRefused, VettedProblem
from rlkernel.grading.worker.processes import START_SECONDS, ProcessPool
from rlkernel.grading.worker.rejections import NeedsBuild, NeedsQueues
from rlkernel.grading.worker.turns import Crowded
from rlkernel.text import storable
from rlkernel.types import Diagnosis, Rules, Status, Vetting

_COPIES_IN_A_RUN = 5  # of a problem's inputs and outputs, between judge and runner
_COPIES_AT_MOST = 10  # with the truth in float64

Result = TypeVar("Result")


class DeviceService:
    """Has the methods of a `DeviceWorker`."""

    def __init__(self, config: GraderConfig, allocation: Allocation, notify: Notify) -> None:
        self._pool = ProcessPool(config, allocation, notify, evict=lambda: self._judges.drop_all())
        self._judges = JudgeCache(self._pool, 0)
        self._large: set[str] = set()  # the problems that need the device's memory to themselves

    def start(self) -> Hardware:
        if self._pool.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = first_card()
        for language in languages_on(self._pool.gpu):
            language.preload()
        return self._in_turn(None, self._start)

    def close(self) -> None:
        self._pool.close()

    def vet(self, problem: str, rules: Rules) -> Vetting:
        return self._in_turn(problem_key(problem, rules), partial(self._vet, problem, rules))

    def grade(self, job: GradingJob) -> Findings | BuildSpec | Vetting:
        language = LANGUAGES[job.rules.backend]
        if not language.is_installed():
            needs = f"backend={language.name} needs {language.title}: {language.install_command()}"
            return Findings(Status.INFRA_ERROR, needs)
        return self._in_turn(problem_key(job.problem, job.rules), partial(self._grade, job))

    def profile(self, job: GradingJob) -> Diagnosis | BuildSpec | Vetting:
        return self._in_turn(problem_key(job.problem, job.rules), partial(self._profile, job))

    def _in_turn(self, key: str | None, do: Callable[[], Result]) -> Result:
        """Beside the device's other workers, and again alone if they may have changed the outcome."""
        turns = self._pool.turns
        self._began, self._waited_before = turns.clock(), turns.waited_seconds
        if key not in self._large:
            with suppress(Crowded), turns.job(alone=False):
                try:
                    return do()
                except MachineError:  # a process cannot start while a neighbour holds all the memory
                    if not turns.had_company():
                        raise
                    self._pool.replace_spares()
        with turns.job(alone=True):
            self._pool.dismiss_runner(wait=True)
            return do()

    def _start(self) -> Hardware:
        judge = self._pool.next_judge()
        try:
            self._hardware = judge.call(Judge.hardware)
            with self._pool.quiet(judge):
                self._rates = judge.call(Judge.rates, seconds=START_SECONDS)
        except ChildFailed as failure:
            raise MachineError(f"the judge could not start: {failure}") from failure
        finally:
            self._pool.dismiss_judge(judge)
        self._judges = JudgeCache(self._pool, self._hardware.memory_bytes)
        return self._hardware

    def _select(self, problem: str, rules: Rules) -> VettedProblem:
        vetted = self._judges.select(problem, rules)
        sharers = self._pool.allocation.sharers
        fitting = self._hardware.memory_bytes / (vetted.plan.slot_bytes * _COPIES_AT_MOST)  # such jobs at once
        # Being alone costs the neighbours their judges. So if two fit, they share until one has to be redone alone.
        if fitting < (sharers if self._pool.turns.alone else min(sharers, 2)):
            self._large.add(problem_key(problem, rules))
            self._require_room()
        return vetted

    def _require_room(self) -> None:
        if not self._pool.turns.alone:
            raise Crowded

    def _vet(self, problem: str, rules: Rules) -> Vetting:
        try:
            vetted = self._select(problem, rules)
            if vetted.plan.slot_bytes * _COPIES_IN_A_RUN > self._hardware.memory_bytes:
                self._refuse_if_too_large(problem, rules)
        except ProblemRefused as refusal:
            return self._refused(rules, refusal)
        plan = vetted.plan
        if plan.fault:
            fault = storable(str(ProblemRefused(plan.fault)))
            return self._vetting(precision=plan.precision, fault=fault, officially_gradable=True)
        return self._vetting(
            precision=plan.precision,
            baseline_ms=geometric_mean(one.alone_ms for one in vetted.workloads),
            baseline_used=vetted.baseline_used,
            compile_fault=vetted.compile_fault and storable(vetted.compile_fault),
            workloads=[one.sizes for one in plan.workloads if one.sizes],
            size_ranges=plan.size_ranges,
            mode=plan.mode,
            uses_tf32=plan.uses_tf32,
            writes=[*plan.effects.inputs.values(), *plan.effects.state],
            remembers=plan.effects.remembers,
        )

    def _grade(self, job: GradingJob) -> Findings | BuildSpec | Vetting:
        try:
            found, may_not_fit = self._try(job)
            if may_not_fit:
                self._refuse_if_too_large(job.problem, job.rules)
        except NeedsBuild as needed:
            return needed.spec
        except ProblemRefused as refusal:
            return self._refused(job.rules, refusal)
        found.stage_seconds["wait"] = self._pool.turns.waited_seconds - self._waited_before
        return found

    def _profile(self, job: GradingJob) -> Diagnosis | BuildSpec | Vetting:
        try:
            vetted = self._select(job.problem, job.rules)
        except ProblemRefused as refusal:
            return self._refused(job.rules, refusal)
        with self._pool.quiet(vetted.judge):
            return Diagnoser(self._pool.config, self._pool.allocation, job, vetted.plan).diagnose()

    def _try(self, job: GradingJob, *, all_queues: bool = False) -> tuple[Findings, bool]:
        """The findings, and whether the problem may not fit: memory ran out, or the judge failed."""
        turns = self._pool.turns
        vetted = self._select(job.problem, job.rules)
        found = Findings(hardware=self._hardware.name, stage_seconds={"vet": turns.clock() - self._began})
        run = GradingRun(self._pool, vetted, job, found, all_queues=all_queues)
        try:
            run.grade(self._rates)
            # Even with no neighbour: the runner before it may not have let go of its memory, and it had only its share.
            if run.out_of_memory or (run.passed_limit and self._pool.allocation.sharers > 1):
                self._require_room()
            if turns.had_company():
                short = run.saw_shortage or (found.status is not Status.OK and turns.room_is_wanted())
                if run.ran_out_of_time or short or self._pool.runner_was_killed:
                    raise Crowded
            return found, run.out_of_memory
        except NeedsQueues:
            return self._try(job, all_queues=True)
        except ChildFailed as error:
            failure = error
        self._judges.drop_current()
        self._pool.dismiss_runner(wait=True)
        self._require_room()
        if failure.kind is ErrorKind.BAD_PROBLEM:  # such as on a draw that vetting did not meet
            raise ProblemRefused(str(failure))
        if failure.cause == "raised" and failure.kind is ErrorKind.OTHER:
            raise MachineError(f"the judge failed: {failure}")
        feedback = f"The grader's own process failed beside this kernel: {failure}"
        return Findings(Status.RUNTIME_ERROR, feedback, self._hardware.name), True

    def _refuse_if_too_large(self, problem: str, rules: Rules) -> None:
        """Grades the reference as its own candidate, to learn whether anything could pass on this device."""
        if self._judges.select(problem, rules).fits:
            return
        self._require_room()
        self._pool.dismiss_runner(wait=True)
        lenient = rules.model_copy(update={"require_kernel": False, "libraries": True})
        found, may_not_fit = self._try(GradingJob(problem, f"{problem}\nModelNew = Model\n", lenient))
        if may_not_fit:
            self._judges.drop_current()
            name = self._hardware.name
            raise ProblemRefused(f"cannot be graded against itself on {name}. {found.feedback}")
        self._judges.select(problem, rules).fits = True

    def _refused(self, rules: Rules, refusal: ProblemRefused) -> Vetting:
        return self._vetting(precision=rules.precision, fault=storable(str(refusal)))

    def _vetting(self, **facts: object) -> Vetting:
        device = {
            "hardware": self._hardware.name,
            "architecture": self._hardware.architecture,
            "threads": None if self._pool.gpu else self._pool.allocation.threads,
        }
        return Vetting.model_validate(device | facts | {"grader_version": GRADER_VERSION})
