"""Grades kernels that are already in the journal, where no search asked for them."""

from collections.abc import Iterator, Sequence
from functools import partial

from rlkernel.concurrency import AsyncCache, gather
from rlkernel.journal.writer import JournalWriter
from rlkernel.search.grades import GRADES_AT_ONCE, Grades
from rlkernel.types import Problem, Status


async def grade_stored(journal: JournalWriter, grades: Grades, problem_hashes: Sequence[str]) -> None:
    """Those that have no verdict, or one that gives no reward. Only the kernels in progress are held in memory."""
    refusals: AsyncCache[str] = AsyncCache(2 * GRADES_AT_ONCE)
    has_card = journal.info().card is not None  # which vetting must first find to be this grader's

    def jobs() -> Iterator[tuple[int, Problem, str, bool]]:
        for place, problem_hash in enumerate(problem_hashes):
            problem = journal.problem(problem_hash).problem
            new, again = journal.ungraded(problem_hash), journal.unjudged(problem_hash)
            yield from ((place, problem, attempt_id, True) for attempt_id in new)
            yield from ((place, problem, attempt_id, False) for attempt_id in again)

    async def refusal(place: int, problem: Problem) -> str:
        return grades.refusal(await grades.vet(problem, journal.problem(problem.hash).vetting, (0, place))) or ""

    async def work() -> None:
        for place, problem, attempt_id, is_new in waiting:
            if is_new and not (journal.problem(problem.hash).vetting or has_card):
                await grades.grade_and_vet(problem, attempt_id, (0, place))
            elif not (fault := await refusals.get(problem.hash, partial(refusal, place, problem))):
                await (grades.grade if is_new else grades.grade_again)(problem, attempt_id, (0, place))
            elif is_new:
                grades.reject(attempt_id, Status.BAD_PROBLEM, fault)

    waiting = jobs()
    await gather(work() for _ in range(GRADES_AT_ONCE))
