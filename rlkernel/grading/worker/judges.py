"""Gives each problem a judge process of its own, so that nothing which one problem does can reach another."""

from collections import OrderedDict
from dataclasses import dataclass, field

from rlkernel.errors import MachineError
from rlkernel.grading.device.devices import MAX_CALLS
from rlkernel.grading.judge.judge import Judge
from rlkernel.grading.messages import EVERYTHING, Plan, Workload
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.scheduling.jobs import problem_key
from rlkernel.grading.worker.processes import ProcessPool
from rlkernel.grading.worker.turns import Crowded
from rlkernel.types import Baseline, Rules

_MAX_JUDGES = 16
_MOST_AVOIDED = 16
_COMPILE = "torch.compile"


@dataclass
class TimedWorkload:
    workload: Workload
    alone_ms: float  # the baseline's time with no runner alive
    overhead_ms: dict[int, float] = field(default_factory=dict)  # see `Benchmark.rehearse`


@dataclass
class VettedProblem:
    judge: Child[Judge]
    plan: Plan
    workloads: list[TimedWorkload]
    compile_fault: str | None  # why the baseline is eager PyTorch, though the rules ask for more
    fits: bool = False  # the reference has been graded as its own candidate, and had enough memory

    @property
    def baseline_used(self) -> Baseline | None:
        used: set[Baseline] = {"compile" if one.workload.compiled else "eager" for one in self.workloads}
        return "best" if len(used) > 1 else next(iter(used), None)


class ProblemRefused(Exception):
    """Its message says why the problem is a `bad_problem`."""

    def __init__(self, predicate: str) -> None:
        super().__init__(f"The reference {predicate.removesuffix('.')}.")


class JudgeCache:
    """Keeps the judges of recent problems. All but the current one are stopped."""

    def __init__(self, pool: ProcessPool, memory_bytes: int) -> None:
        self._pool, self._memory_bytes = pool, memory_bytes
        self._budget_bytes = int(pool.config.truth_share * memory_bytes)
        self._sharers = pool.allocation.sharers
        self._problems: OrderedDict[str, VettedProblem] = OrderedDict()  # the current one is last
        self._current: VettedProblem | None = None

    def select(self, problem: str, rules: Rules) -> VettedProblem:
        """Vets the problem if no judge holds it. Raises `ProblemRefused` or `MachineError`."""
        key = problem_key(problem, rules)
        vetted = self._problems.get(key)
        if vetted is None or vetted is not self._current:
            self._set_aside()
            self._problems[key] = self._current = vetted = vetted or self._admit(problem, rules)
            self._problems.move_to_end(key)
            self._make_room(vetted.plan)
            vetted.judge.resume()
        return vetted

    def drop_current(self) -> None:
        if self._current:
            self._current = None
            self._pool.dismiss_judge(self._problems.popitem()[1].judge)

    def drop_all(self) -> None:
        self._current = None
        while self._problems:
            self._drop_oldest()

    def _set_aside(self) -> None:
        try:
            if self._current:
                self._current.judge.call(Judge.release_memory)
                self._current.judge.pause()
        except ChildFailed:
            self.drop_current()
        self._current = None

    def _make_room(self, plan: Plan) -> None:
        room_bytes = self._memory_bytes - 8 * plan.slot_bytes
        while len(self._problems) > 1 and (
            len(self._problems) * self._sharers > _MAX_JUDGES
            or self._held_bytes() * self._sharers > min(self._budget_bytes, room_bytes)
        ):
            self._drop_oldest()
            if self._held_bytes() > room_bytes - self._budget_bytes:
                self._pool.reap_dismissed()

    def _held_bytes(self) -> int:
        return sum(vetted.plan.held_bytes for vetted in self._problems.values())

    def _drop_oldest(self) -> None:
        self._pool.dismiss_judge(self._problems.popitem(last=False)[1].judge)

    def _admit(self, problem: str, rules: Rules) -> VettedProblem:
        """What we add to a problem's own calls can crash its judge, as negative values do in a device-side assert.
        A new judge then goes without it.
        """
        avoid: dict[str, str] = {}  # each with its failure
        cleared = False
        while True:
            judge, plan = self._pool.next_judge(), None
            try:
                plan = judge.call(Judge.vet, problem, rules, self._budget_bytes // 2, list(avoid))
                if self._pool.turns.had_company() and judge.call(Judge.is_short_of_memory):
                    raise Crowded  # vetting goes without what does not fit
                return self._with_baselines(judge, plan, rules.baseline, avoid.get(_COMPILE))
            except ChildFailed as error:
                failure = error
            except Crowded:
                self._pool.dismiss_judge(judge)
                raise
            self._pool.dismiss_judge(judge)
            if failure.kind is not ErrorKind.DEVICE_FAULT and self._pool.turns.had_company():
                raise Crowded
            if failure.kind is ErrorKind.BAD_PROBLEM:
                raise ProblemRefused(str(failure))
            if failure.kind is ErrorKind.OUT_OF_MEMORY and not cleared:
                if not self._pool.turns.alone:
                    raise Crowded
                cleared = True
                self.drop_all()
            elif failure.cause == "raised" and failure.kind is ErrorKind.OTHER:
                raise MachineError(f"the judge failed while vetting a problem: {failure}")
            elif plan and rules.baseline != "eager" and _COMPILE not in avoid:
                avoid[_COMPILE] = f"Under torch.compile, the reference {_in_words(failure)}"
            elif failure.kind is ErrorKind.OUT_OF_MEMORY:
                raise ProblemRefused("does not fit in the memory of this device")
            elif failure.cause in ("timeout", "limit") or EVERYTHING in avoid:
                self._pool.spare_judge()  # raises if the device itself has failed
                raise ProblemRefused(_in_words(failure))
            else:
                named = isinstance(failure.detail, str) and failure.detail not in avoid and len(avoid) < _MOST_AVOIDED
                avoid[failure.detail if named else EVERYTHING] = str(failure)
            self._pool.dismiss_runner(wait=True)

    def _with_baselines(self, judge: Child[Judge], plan: Plan, rule: Baseline, fault: str | None) -> VettedProblem:
        """Where `fault` says that torch.compile has failed, or it now does, every workload is timed against eager."""
        choices = {"eager": [False], "compile": [True], "best": [False, True]}["eager" if fault else rule]
        timed = []
        for workload in plan.workloads:
            try:
                ready = [judge.call(Judge.calibrate, workload.model_copy(update={"compiled": one})) for one in choices]
            except ChildFailed as failure:
                if failure.kind is not ErrorKind.COMPILE or fault:
                    raise
                return self._with_baselines(judge, plan, rule, str(failure))
            with self._pool.quiet(judge):
                if self._pool.turns.had_company():  # calls then seem long, which would shorten the batches
                    ready = [one if one.slots == MAX_CALLS else judge.call(Judge.calibrate, one) for one in ready]
                options = [TimedWorkload(one, judge.call(Judge.time_alone, one)) for one in ready]
            timed.append(min(options, key=lambda option: option.alone_ms))
        return VettedProblem(judge, plan, timed, fault)


def _in_words(failure: ChildFailed) -> str:
    return f"{'fails: ' if failure.cause == 'raised' else ''}{failure}"
