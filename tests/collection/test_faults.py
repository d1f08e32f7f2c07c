"""Outages, error pages, kills and resumes at random points end in the rows and metrics of a run that had none.

The commands run in real processes, against loopback servers. RLKERNEL_FAULT_SEEDS=N tries N seeds.
"""

import json
import os
import random
import resource
import signal
import time
from collections import Counter

import pyarrow.parquet as pq
import pytest

from rlkernel.data.journal import read_journal
from rlkernel.errors import MachineError
from rlkernel.evaluation.scores import score_run
from tests.collection.test_crashes import committed_usd, processes
from tests.fake_openai import FakeOpenAI
from tests.scripted import ScriptedGrader, by_content, problem, run_limited

SEEDS = range(int(os.environ.get("RLKERNEL_FAULT_SEEDS", "1")))
TROUBLED_INVOCATIONS = 4
BUDGET_USD = 15
NO_REPLY = ("dropped", "garbled", "gateway_timeout", "bad_gateway", "server_error", "null_choices", "timeout")
SEARCHES = {
    "collect": ["search.rounds=3", "search.ideas=2", "search.variants=2"],
    "evaluate": ["samples=6"],
}
# A reply that was lost before it arrived adds to the cost, and nothing else.
MAY_DIFFER = {"graded_at", "reply_seconds", "cost_usd", "idea_cost_usd"}


class Trouble:
    """Each call to either server is an event, on which an outage may begin or the command may be stopped."""

    def __init__(self, seed):
        self.draws, self.is_on, self.struck = random.Random(seed), False, Counter()
        self.events_left = self.outage_left = 0

    def model(self, request):
        self.events_left -= 1
        if self.is_on and not self.outage_left and self.draws.random() < 0.15:
            self.outage_left = self.draws.choice([1, 3, 12, 10**6])
        if self.is_on and self.outage_left:
            self.outage_left -= 1
            self.struck["model"] += 1
            return self.draws.choices(NO_REPLY, [10] * 6 + [1])[0]
        return None

    def grader(self, code):
        self.events_left -= 1
        if self.is_on and self.draws.random() < 0.02:
            self.struck["grader"] += 1
            raise MachineError("the card fell off the bus")

    def strike(self, process):
        self.is_on, self.outage_left, self.events_left = True, 0, self.draws.choice([1, 4, 10, 25, 60])
        while self.events_left > 0 and process.is_alive():
            time.sleep(0.003)
        time.sleep(self.draws.uniform(0, 0.02))
        if process.is_alive():
            self.struck["process"] += 1
            os.kill(process.pid, self.draws.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
        process.join()
        self.is_on = False


def start(*arguments):
    process = processes.Process(target=run_limited, args=(arguments, resource.RLIM_INFINITY), daemon=True)
    process.start()
    return process


def complete(*arguments):
    process = start(*arguments)
    process.join()
    assert process.exitcode == 0


def results(run_dir):
    rows = pq.read_table(run_dir / "dataset/train.parquet").drop_columns(list(MAY_DIFFER)).to_pylist()
    path = run_dir / "metrics.json"
    return rows, json.loads(path.read_text()) | {"cost_usd": None} if path.exists() else None


def assert_nothing_false(run_dir):
    with read_journal(run_dir) as journal:
        assert not journal.scored_without_reply()
    if (path := run_dir / "metrics.json").exists():
        assert json.loads(path.read_text()) == score_run(run_dir)[0].model_dump(mode="json")
    if (path := run_dir / "dataset/train.parquet").exists():
        assert len(set(pq.read_table(path)["hardware"].to_pylist()) - {None}) == 1


def through_trouble(trouble, run_dir, first, again):
    for number in range(TROUBLED_INVOCATIONS):
        process = start(*(again if number else first))
        trouble.strike(process)
        assert process.exitcode in (0, 1, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM)
        assert_nothing_false(run_dir)
        if first[0] == "regrade" and not process.exitcode:
            return
        with read_journal(run_dir) as journal:
            if first[0] == "regrade" and journal.info().grading and not journal.info().regrade:
                return complete("evaluate", f"run_dir={run_dir}")  # it was stopped once it was done
    complete(*again)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("command", SEARCHES)
def test_trouble_changes_no_result(tmp_path, command, seed):
    (tmp_path / "problems").mkdir()
    for name in [*"abcde", "constant"]:
        (tmp_path / f"problems/{name}.py").write_text(problem(name).source)
    trouble, calm, troubled = Trouble(f"{command}{seed}"), tmp_path / "calm", tmp_path / "troubled"
    with (
        FakeOpenAI(lambda request: by_content(request["messages"]), trouble.model) as model,
        ScriptedGrader(override=trouble.grader).served() as first_card,
        ScriptedGrader("another card", override=trouble.grader).served() as second_card,
    ):
        # A resume gives only what belongs to the machine.
        machine = [f"policy.base_url={model.url}", f"grader.url={first_card}", "grace_s=0.05"]
        machine += ["policy.concurrency=4", "policy.timeout_s=3", "policy.backoff_s=0.001"]
        settings = ["problems=folder", f"problems.path={tmp_path / 'problems'}", *SEARCHES[command], "reward.speed=2"]
        settings += ["policy=openai", "policy.model=scripted", "policy.max_tokens=200", *model.price_overrides]
        settings += [f"budget.usd={BUDGET_USD}", *machine]

        complete(command, f"run_dir={calm}", *settings)
        billed_usd, again = model.billed_usd, (command, f"run_dir={troubled}")
        through_trouble(trouble, troubled, (*again, *settings), (*again, *machine))
        assert results(troubled) == results(calm)
        assert model.billed_usd - billed_usd <= committed_usd(troubled) + 1e-9 <= BUDGET_USD
        rows, metrics = results(troubled)
        assert len(rows) >= 30 and (command == "collect" or metrics["complete"])

        complete("regrade", f"run_dir={calm}", f"grader.url={second_card}")
        regrade = ("regrade", f"run_dir={troubled}", f"grader.url={second_card}")
        through_trouble(trouble, troubled, regrade, regrade)
        # Trouble after the last verdict leaves torch.compile's times, and the dataset, to the next resume.
        complete(*again, "only=grades", f"grader.url={second_card}")
    for run_dir in (calm, troubled):
        assert_nothing_false(run_dir)
        complete("evaluate", f"run_dir={run_dir}")
    rows, metrics = results(troubled)
    assert (rows, metrics) == results(calm) and metrics["hardware"] == "another card"
    print(f"{len(rows)} rows through {dict(trouble.struck)}")
