"""A run whose episodes someone else samples: a trainer, or an agent over MCP."""

import re
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

from pydantic import Field

from rlkernel.collection.config import fixed_rules
from rlkernel.collection.stored import require_resumable
from rlkernel.collection.upkeep import upkeep
from rlkernel.errors import UsageError
from rlkernel.files import UserPath
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.connect import open_grader
from rlkernel.journal.records import EXTERNAL, EpisodeRecord, RunInfo
from rlkernel.journal.writer import JournalWriter, write_journal
from rlkernel.problems import ProblemsConfig, load_problems
from rlkernel.rewards import RewardConfig
from rlkernel.search.config import SearchConfig
from rlkernel.search.episodes.episode import SEARCH, Episode, give_up
from rlkernel.search.episodes.transcript import ChatMessage, plain_messages
from rlkernel.search.grades import Grades
from rlkernel.search.prompts import Prompter
from rlkernel.search.resume import begin_run
from rlkernel.text import one_line
from rlkernel.types import BACKENDS, Backend, Grader, Message, Problem, Record, Reply, Rules, content_hash

TURNS = SearchConfig().turns


class EpisodesConfig(Record):
    run_dir: UserPath = Field(Path("datasets/episodes"), description="holds the run; new episodes are added to it")
    backend: Backend = Field(Rules().backend, description=BACKENDS)
    problems: ProblemsConfig = ProblemsConfig()
    grader: GraderConfig = GraderConfig()
    reward: RewardConfig = RewardConfig()
    hints: str = Field("", description="advice that goes into every task")
    brief: bool = Field(False, description="true: tasks have no example and no tuning notes")
    templates: UserPath | None = Field(None, description="a folder of prompt templates that replace ours by name")

    def prompter(self) -> Prompter:
        return Prompter(SearchConfig(hints=self.hints, brief=self.brief, templates=self.templates))


class EpisodeRun:
    """Hands out journalled episodes. Use it from the event loop that opened it."""

    def __init__(
        self, journal: JournalWriter, grades: Grades, prompter: Prompter, problems: Sequence[Problem], source: str
    ) -> None:
        self.journal, self._grades, self._prompter, self._source = journal, grades, prompter, source
        self.problems = {problem.id: problem for problem in problems}
        self._last_numbers: dict[str, int] = {}  # by problem hash

    def episode(
        self,
        problem: Problem | str,
        *,
        turns: int | None = TURNS,
        tools: bool = True,
        group: str = "",
        policy_version: str | None = None,
        model: str | None = None,
    ) -> Episode:
        """A new one, to `reset`. `problem` is an id, or any problem. Without `tools` it is a plain conversation.

        Its advantages are against the problem's episodes of the same `group`, or else the same `policy_version`.
        """
        problem = self._known(problem)
        if problem.hash not in self._last_numbers:
            numbers = (int(record.id.rpartition("-e")[2]) for record in self.journal.episodes(problem.hash))
            self._last_numbers[problem.hash] = max(numbers, default=0)
        self._last_numbers[problem.hash] += 1
        group = group or policy_version or "episodes"
        label = group if re.fullmatch(r"[a-z0-9_-]{1,40}", group) else content_hash(group)[:12]
        record = EpisodeRecord(
            id=f"{problem.hash[:12]}-e{self._last_numbers[problem.hash]}",
            problem_hash=problem.hash,
            group_id=f"{problem.hash[:12]}-{label}",
            source=self._source,
            max_turns=turns,
            uses_tools=tools,
            model=model,
            policy_version=policy_version,
        )
        return Episode(self.journal, self._grades, self._prompter, problem, record)

    async def opening(self, problem: Problem | str, *, turns: int | None = TURNS, tools: bool = True) -> list[Message]:
        """The task that such an episode would be given. Raises `UsageError` for a problem that cannot be graded."""
        problem = self._known(problem)
        await self._grades.require_gradable(problem, (0, 0))
        record = EpisodeRecord("", problem.hash, "", self._source, turns, tools)
        return Episode(self.journal, self._grades, self._prompter, problem, record).opening()

    async def rollout(
        self,
        problem: Problem | str,
        messages: Sequence[ChatMessage],
        reply: Reply,
        *,
        group: str = "",
        policy_version: str | None = None,
    ) -> Episode:
        """One reply to one prompt, as a finished episode of one turn. On a bad problem, it has no reward."""
        episode = self.episode(problem, turns=1, tools=False, group=group, policy_version=policy_version)
        await self._grades.vet(episode.problem, self.journal.problem(episode.problem.hash).vetting, (0, 0))
        episode.store(plain_messages(messages))
        await episode.respond(reply)
        return episode

    def _known(self, problem: Problem | str) -> Problem:
        if isinstance(problem, str):
            if problem not in self.problems:
                raise UsageError(f"this run has no problem {one_line(problem, 100)!r}")
            return self.problems[problem]
        if problem.hash not in self._last_numbers:
            self.journal.add_problem(problem)
            self.problems.setdefault(problem.id, problem)
        return problem


@asynccontextmanager
async def open_episodes(
    config: EpisodesConfig,
    source: str,
    *,
    problems: Sequence[Problem] | None = None,
    grader: Grader | None = None,
    keep_unfinished: bool = False,
    dataset_every_s: float | None = None,
) -> AsyncIterator[EpisodeRun]:
    """Begins or continues the run in `config.run_dir`. `source` is stored with each episode, and says who sampled it.

    `problems` and `grader` replace the config's. An episode that its caller never finished is closed and rewarded as
    it stands, unless `keep_unfinished` says that it was interrupted.
    """
    if source == SEARCH:
        raise UsageError(f"the source {SEARCH!r} is kept for the episodes of search=agent")
    if problems is None:
        problems = load_problems(config.problems, config.backend, backward=config.grader.backward)
    prompter = config.prompter()
    async with AsyncExitStack() as stack:
        journal = stack.enter_context(write_journal(config.run_dir, create=True))
        _begin(journal, config, problems)
        await stack.enter_async_context(upkeep(journal, config.run_dir, [], dataset_every_s))
        grades = Grades(journal, lambda: nullcontext(grader) if grader else open_grader(config.grader))
        stack.push_async_callback(grades.aclose)
        tidy = partial(_leave_nothing_waiting, journal, grades, None if keep_unfinished else source)
        tidy()
        stack.callback(tidy)
        yield EpisodeRun(journal, grades, prompter, problems, source)


def _begin(journal: JournalWriter, config: EpisodesConfig, problems: Sequence[Problem]) -> None:
    require_resumable(journal)
    stored = journal.info() if journal.has_run() and journal.has_results() else None
    if stored and not stored.is_external:
        held = "imported kernels" if stored.is_import else "the run of a search"
        raise UsageError(f"{config.run_dir} holds {held}: choose another run_dir")
    info = RunInfo(
        id=uuid.uuid4().hex[:16],
        rules=config.grader.rules(config.backend),
        reward=config.reward,
        rounds=stored.rounds if stored else 1,
        fixed={"search": EXTERNAL} | fixed_rules(config.grader, config.backend),
        brief=config.brief,
    )
    begin_run(journal, info, problems)


def _leave_nothing_waiting(journal: JournalWriter, grades: Grades, closing: str | None) -> None:
    """`closing` is the source whose open episodes are ended."""
    for problem_hash in journal.problem_ids():
        for record in journal.episodes(problem_hash):
            if waiting := journal.waiting_steps(record.id):
                give_up(journal, grades, record.id, waiting)
            if record.source == closing and not record.end:
                journal.end_episode(record.id, "closed")
    journal.database.commit()
