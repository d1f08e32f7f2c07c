"""Keeps a run within its money. A call is let through only if the most that it can cost still fits."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from rlkernel.search.config import BudgetConfig
from rlkernel.search.tasks import Halt, Stop


class Budget:
    def __init__(
        self, config: BudgetConfig, committed_usd: dict[str, float], newcomers: Iterable[str], calls_a_round: int
    ) -> None:
        """`committed_usd` is by problem hash, and `newcomers` are the problems that have not had a round."""
        self.is_limited = config.usd is not None or config.problem_usd is not None
        self._limit = float("inf") if config.usd is None else config.usd
        self._problem_limit = float("inf") if config.problem_usd is None else config.problem_usd
        self._by_problem = defaultdict(float, committed_usd)
        self._total = sum(committed_usd.values())
        self._in_flight: dict[str, tuple[str, float]] = {}
        self._owed = set(newcomers)
        self._in_first_round = set(self._owed)
        self._calls_a_round = calls_a_round
        self._dearest_call = 0.0
        self._settled = asyncio.Event()
        self.first_rounds_over = asyncio.Event()

    async def hold(self, prompt_id: str, problem_hash: str, usd: float) -> bool:
        """Waits until `usd` fits beside the calls in flight, and raises `Halt` if it never can.

        False means that the money is kept for other problems' first rounds: ask again after `first_rounds_over`.
        """
        self._dearest_call = max(self._dearest_call, usd)
        while usd:
            if self._total + usd > self._limit:
                raise Halt(Stop.BUDGET)
            if self._by_problem[problem_hash] + usd > self._problem_limit:
                raise Halt(Stop.PROBLEM_BUDGET)
            kept = 0 if problem_hash in self._owed else len(self._owed) * self._calls_a_round * self._dearest_call
            flying = sum(held for _, held in self._in_flight.values())
            own = sum(held for owner, held in self._in_flight.values() if owner == problem_hash)
            if self._total + flying + kept + usd > self._limit:
                if kept and self._in_first_round:
                    return False
                if not self._in_flight:
                    raise Halt(Stop.FIRST_ROUNDS)
            elif self._by_problem[problem_hash] + own + usd <= self._problem_limit:
                break
            await self._settled.wait()
        self._in_flight[prompt_id] = (problem_hash, usd)
        return True

    def settle(self, prompt_id: str, usd: float) -> None:
        """Ends a hold, and counts `usd` in its place."""
        problem_hash, _ = self._in_flight.pop(prompt_id)
        self._total += usd
        self._by_problem[problem_hash] += usd
        self._settled.set()
        self._settled = asyncio.Event()

    def leave_first_round(self, problem_hash: str, *, served: bool) -> None:
        """Money stays set aside for a problem that stopped before it was `served`."""
        self._in_first_round.discard(problem_hash)
        if served:
            self._owed.discard(problem_hash)
        if not self._in_first_round:
            self.first_rounds_over.set()
