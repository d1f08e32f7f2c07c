import asyncio
import random
from collections import Counter

import pytest

from rlkernel.errors import ReplyPending, UsageError
from rlkernel.search.tasks import Stop
from tests.scripted import ScriptedGrader, ScriptedPolicy, problem, round_of, rows_of, search


class UnevenPolicy(ScriptedPolicy):
    """Replies come in a random order, and it notes the most that it could ever have been owed."""

    def __init__(self, seed):
        super().__init__(cost_usd=1, max_usd=3)
        self.draws, self.exposure = random.Random(seed), 0
        self.open, self.paid = 0, 0

    async def complete(self, prompt):
        self.open += 1
        self.exposure = max(self.exposure, self.paid + 3 * self.open)
        for _ in range(self.draws.choice([0, 3, 200])):
            await asyncio.sleep(0)
        reply = await super().complete(prompt)
        self.open, self.paid = self.open - 1, self.paid + 1
        return reply


@pytest.mark.parametrize("usd", [0, 2, 3, 11, 19, 23, 30, 41])
async def test_the_limit_counts_calls_in_flight_and_first_rounds_come_first(tmp_path, usd):
    policy = UnevenPolicy(seed=usd)
    for _ in range(2):
        outcome = await search(tmp_path, policy, ScriptedGrader(), list("abcd"), rounds=9, beam=1, budget={"usd": usd})
        assert policy.exposure <= usd
        assert policy.paid == max(0, usd - 2)
    assert outcome.stops.keys() <= {Stop.BUDGET, Stop.FIRST_ROUNDS}
    assert sum(round_of(prompt) == 1 for prompt in policy.prompts) == min(policy.paid, 20)


async def test_more_money_extends_a_run(tmp_path):
    policy = ScriptedPolicy(cost_usd=1, max_usd=1)
    for usd in (3, 7, 100):
        outcome = await search(tmp_path, policy, ScriptedGrader(), beam=1, budget={"usd": usd})
    assert outcome.stops == {Stop.DONE: 1}
    assert (len(policy.prompts), len(rows_of(tmp_path))) == (10, 8)


async def test_a_new_problem_gets_its_first_round_before_old_ones_go_on(tmp_path):
    policy = ScriptedPolicy(cost_usd=1, max_usd=1)
    await search(tmp_path, policy, ScriptedGrader(), ["a"], rounds=9, beam=1, budget={"usd": 7})
    await search(tmp_path, policy, ScriptedGrader(), ["a", "b"], rounds=9, beam=1, budget={"usd": 12}, at_once=1)
    assert [prompt.id[:12] for prompt in policy.prompts[7:]] == [problem("b").hash[:12]] * 5


async def test_each_problem_has_its_own_cap(tmp_path):
    policy = UnevenPolicy(seed=0)
    outcome = await search(tmp_path, policy, ScriptedGrader(), list("abc"), rounds=9, budget={"problem_usd": 9})
    assert outcome.stops == {Stop.PROBLEM_BUDGET: 3}
    assert set(Counter(prompt.id[:12] for prompt in policy.prompts).values()) == {7}


async def test_pending_replies_hold_their_money_and_can_always_be_read(tmp_path):
    def later(prompt):
        raise ReplyPending("later")

    issued = ScriptedPolicy(later, max_usd=2)
    for _ in range(2):
        await search(tmp_path, issued, ScriptedGrader(), name="best_of_n", budget={"usd": 5})
    assert len({prompt.id for prompt in issued.prompts}) == 2
    await search(tmp_path, ScriptedPolicy(cost_usd=1, max_usd=2), ScriptedGrader(), name="best_of_n", budget={"usd": 0})
    assert len(rows_of(tmp_path)) == 2


async def test_an_unknown_price_matters_only_with_a_budget(tmp_path):
    policy = ScriptedPolicy(cost_usd=None, max_usd=None)
    with pytest.raises(UsageError, match=r"policy\.input_usd_per_mtok"):
        await search(tmp_path, policy, ScriptedGrader(), budget={"usd": 5})
    assert not policy.prompts
    await search(tmp_path, policy, ScriptedGrader())
    assert {row.cost_usd for row in rows_of(tmp_path)} == {None}


async def test_the_winner_of_a_round_that_the_budget_cut_short_is_timed_again(tmp_path):
    await search(tmp_path, ScriptedPolicy(cost_usd=1, max_usd=1), ScriptedGrader(), budget={"usd": 2})
    assert [row.retimed for row in rows_of(tmp_path)] == [True]


async def test_a_spent_budget_does_not_hide_kernels_that_wait_for_a_grader(tmp_path):
    outcome = await search(tmp_path, ScriptedPolicy(cost_usd=1, max_usd=1), None, budget={"usd": 2})
    assert outcome.stops == {Stop.BUDGET: 1, Stop.GRADER: 1} and not outcome.finished
