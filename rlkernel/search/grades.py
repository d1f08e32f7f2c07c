"""Has the grader vet problems and grade kernels, and keeps a run's verdicts comparable."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial

from rlkernel.concurrency import PrioritySemaphore
from rlkernel.errors import MachineError, UsageError
from rlkernel.journal.records import GraderIdentity
from rlkernel.journal.writer import JournalWriter
from rlkernel.search.tasks import Halt, OnDemand, Priority, Stop, together
from rlkernel.text import one_line
from rlkernel.types import Attempt, Diagnosis, Grader, Problem, Rules, Status, Verdict, Vetting

GraderOpener = Callable[[], AbstractAsyncContextManager[Grader]]
CardTurn = Callable[[], AbstractAsyncContextManager[object]]

GRADES_AT_ONCE = 256
MAX_INFRA_ERRORS_IN_A_ROW = 20
TRIES_FOR_A_VERDICT = 3  # where a model waits for it


def has_only_official_result(verdict: Verdict) -> bool:
    """That is all that a kernel can get on a refused problem."""
    return verdict.status is Status.BAD_PROBLEM and verdict.official_correct is not None


class Grades:
    def __init__(
        self,
        journal: JournalWriter,
        opener: GraderOpener | None,
        turn: CardTurn = nullcontext,
        rules: Rules | None = None,
    ) -> None:
        """With no `opener`, whatever needs a grader halts. `turn` is entered around each use of the card.

        `rules` are those that the run is about to move to.
        """
        self._journal = journal
        self._grader = OnDemand(opener) if opener else None
        self._turn = turn
        self._places = PrioritySemaphore(GRADES_AT_ONCE)
        self._rules = rules or journal.info().rules
        self._station = journal.info().station
        self._infra_errors = 0
        self._vetted: set[str] = set()  # by this invocation

    @property
    def available(self) -> bool:
        return self._grader is not None

    async def aclose(self) -> None:
        if self._grader:
            await self._grader.close()

    async def inspect(self, problem: Problem, priority: Priority = (0, 0)) -> Vetting:
        """`vet`, with nothing stored."""
        async with self._use(priority) as grader:
            return await grader.vet(problem.source, self._rules)

    async def vet(self, problem: Problem, stored: Vetting | None, priority: Priority) -> Vetting | None:
        """A stored fault may have had a passing cause, such as a short time limit, so each invocation looks again."""
        if not self.available or (stored and (not stored.fault or problem.hash in self._vetted)):
            return stored
        vetting = await self.inspect(problem, priority)
        self._vetted.add(problem.hash)
        card = self._journal.info().card
        if not self._station and card and card.architecture not in (None, vetting.architecture):
            raise UsageError(
                f"the kernels were written for {card.hardware} ({card.architecture}), but this grader has "
                f"{vetting.hardware}: grade on that card, store replies here with only=replies, or declare this card"
            )
        self._check(GraderIdentity.of(vetting))
        self._journal.set_vetting(problem.hash, vetting)
        await self._journal.saved()
        return vetting

    async def require_gradable(self, problem: Problem, priority: Priority) -> None:
        """Vets a stored problem. Raises `UsageError` if this run grades no kernels for it."""
        if fault := self.refusal(await self.vet(problem, self._journal.problem(problem.hash).vetting, priority)):
            raise UsageError(f"the problem {problem.id} cannot be graded: {one_line(fault, 300)}")

    async def vet_compiled(self, problem: Problem) -> Vetting:
        """With torch.compile as the baseline, and nothing stored."""
        async with self._use((0, 0)) as grader:
            vetting = await grader.vet(problem.source, self._rules.model_copy(update={"baseline": "compile"}))
        self._check(GraderIdentity.of(vetting))
        return vetting

    def refusal(self, vetting: Vetting | None) -> str | None:
        """The problem's fault, if it means that this run grades no kernels for it."""
        return vetting.fault if vetting and vetting.fault and self._journal.info().passes_over(vetting) else None

    def move_to(self, station: GraderIdentity) -> None:
        self._station = station
        self._journal.update_info(station=station)

    async def grade(self, problem: Problem, attempt_id: str, priority: Priority, *, fresh: bool = False) -> None:
        verdict = await self._measure(problem, attempt_id, priority, fresh)
        self._count_infra_errors(verdict)
        self._journal.add_verdict(attempt_id, verdict)
        await self._journal.saved()

    async def grade_and_vet(self, problem: Problem, attempt_id: str, priority: Priority) -> None:
        """In that order, the grader loads the problem once. Vetted ahead of a long queue, it would be let go again."""
        verdict = await self._measure(problem, attempt_id, priority, fresh=False)
        if fault := self.refusal(await self.vet(problem, self._journal.problem(problem.hash).vetting, priority)):
            self.reject(attempt_id, Status.BAD_PROBLEM, fault)
        else:
            self._count_infra_errors(verdict)
            self._journal.add_verdict(attempt_id, verdict)
        await self._journal.saved()

    async def grade_again(self, problem: Problem, attempt_id: str, priority: Priority) -> None:
        """For a kernel that got no reward. If nothing new is learnt, nothing changes, and the run goes on."""
        vetting, stored = self._journal.problem(problem.hash).vetting, self._journal.attempt(attempt_id).verdict
        is_refused = bool(vetting and vetting.fault)
        if is_refused and stored and has_only_official_result(stored):
            return
        verdict = await self._measure(problem, attempt_id, priority, fresh=False)
        if verdict.status.is_kernels_doing or (is_refused and has_only_official_result(verdict)):
            self._journal.add_verdict(attempt_id, verdict)
            await self._journal.saved()

    async def settle(self, problem: Problem, attempt_id: str, priority: Priority) -> bool:
        """Grades a kernel that has no reward yet, a few times if the grader fails. False if it still has none."""
        for _ in range(TRIES_FOR_A_VERDICT):
            if (attempt := self._journal.attempt(attempt_id)).is_judged:
                return True
            await (self.grade_again if attempt.verdict else self.grade)(problem, attempt_id, priority)
        return self._journal.attempt(attempt_id).is_judged

    async def retime(self, problem: Problem, winners: list[Attempt], priority: Priority) -> None:
        """A new measurement replaces the one that made each a winner, which chance may have flattered.

        All are stored or none, because a resumed run that had only some would choose other winners.
        """
        verdicts: dict[str, Verdict] = {}

        async def measure(attempt_id: str) -> None:
            verdicts[attempt_id] = await self._measure(problem, attempt_id, priority, fresh=True)
            self._count_infra_errors(verdicts[attempt_id])

        await together(partial(measure, winner.id) for winner in winners)
        for attempt_id, verdict in verdicts.items():
            if verdict.status.is_kernels_doing:
                self._journal.add_verdict(attempt_id, verdict, retimed=True)
            else:
                self._journal.mark_retimed(attempt_id)
        await self._journal.saved()

    async def confirm(self, problem: Problem, attempt_id: str, priority: Priority) -> None:
        """`retime`, where the first timing must not be paid for. If the grader keeps failing, there is no reward."""
        for _ in range(TRIES_FOR_A_VERDICT):
            verdict = await self._measure(problem, attempt_id, priority, fresh=True)
            if verdict.status.is_kernels_doing:
                break
        self._count_infra_errors(verdict)
        self._journal.add_verdict(attempt_id, verdict, retimed=verdict.status.is_kernels_doing)
        await self._journal.saved()

    async def profile(self, problem: Problem, attempt_id: str, priority: Priority) -> Diagnosis:
        async with self._use(priority) as grader:
            return await grader.profile(problem.source, self._journal.attempt(attempt_id).code or "", self._rules)

    def reject(self, attempt_id: str, status: Status, feedback: str) -> None:
        """A verdict that needs no grader."""
        rules = self._rules.model_dump(include={"backend", "precision", "baseline", "backward"})
        self._journal.add_verdict(attempt_id, Verdict(status=status, feedback=feedback, **rules))

    async def _measure(self, problem: Problem, attempt_id: str, priority: Priority, fresh: bool) -> Verdict:
        async with self._use(priority) as grader:
            code = self._journal.attempt(attempt_id).code or ""  # read only now, so that a long queue stays small
            verdict = await grader.grade(problem.source, code, self._rules, fresh=fresh)
        if verdict.hardware and verdict.grader_version:
            self._check(GraderIdentity(hardware=verdict.hardware, grader_version=verdict.grader_version))
        return verdict

    def _count_infra_errors(self, verdict: Verdict) -> None:
        self._infra_errors = self._infra_errors + 1 if verdict.status is Status.INFRA_ERROR else 0
        if self._infra_errors >= MAX_INFRA_ERRORS_IN_A_ROW:
            cause = one_line(verdict.feedback, 300)
            raise MachineError(f"the grader keeps failing ({cause}); once it is mended, the same command goes on")

    @asynccontextmanager
    async def _use(self, priority: Priority) -> AsyncIterator[Grader]:
        if self._grader is None:
            raise Halt(Stop.GRADER)
        async with self._places.place(priority), self._turn():
            yield await self._grader.get()

    def _check(self, station: GraderIdentity) -> None:
        if self._station is None:
            self.move_to(station)
        elif station != self._station:
            raise UsageError(
                f"this run was graded on {self._station}, not on {station}: `rlkernel regrade` moves it here, "
                "and only=replies stores replies without grading them"
            )
