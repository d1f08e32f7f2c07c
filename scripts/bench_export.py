"""Exports the views of a large synthetic run, and reports the time and peak memory of each.

    python scripts/bench_export.py --rows 100000 --problems 1000 [--views sft dpo] [--run-dir DIR]

No filter or cap holds rows back. Prints one JSON object a view, and ends with status 1 if one took 1 GB or more.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import get_args

from rlkernel.data.views.config import ViewName
from rlkernel.data.views.manifest import read_manifest
from rlkernel.journal.database import JOURNAL_NAME
from rlkernel.journal.records import RunInfo
from rlkernel.journal.writer import JournalWriter, write_journal
from rlkernel.rewards import RewardConfig
from rlkernel.types import Attempt, Idea, Message, Problem, Prompt, Reply, Rules, Status, Verdict

MEMORY_LIMIT_MB = 1000
VIEWS = [view for view in get_args(ViewName) if view != "episodes"]  # the synthetic run is a tree search
ROUND, GROUP = 16, 4  # kernels in each
KERNEL_CHARS, REASONING_CHARS, PROMPT_CHARS = 4000, 4000, 8000


def fabricate(run_dir: Path, rows: int, problems: int) -> None:
    draw = random.Random(0)
    with write_journal(run_dir, create=True) as journal:
        journal.set_info(RunInfo(id="synthetic", rules=Rules(), reward=RewardConfig(), rounds=1))
        for number in range(problems):
            problem = Problem(f"p{number}", f"class Model:\n    size = {number}\n", "rlkernel")
            journal.add_problem(problem)
            for index in range(len(range(number, rows, problems))):
                add_attempt(journal, problem, index, draw)


def add_attempt(journal: JournalWriter, problem: Problem, index: int, draw: random.Random) -> None:
    def call(prompt_id: str, topic: str, text: str) -> None:
        messages: list[Message] = [{"role": "user", "content": random.Random(topic).randbytes(PROMPT_CHARS // 2).hex()}]
        journal.send_call(problem.hash, Prompt(prompt_id, "kernel", messages), 0, 0, "sent")
        reasoning = draw.randbytes(REASONING_CHARS // 2).hex()
        journal.answer_call(
            prompt_id, Reply(text=text, reasoning=reasoning, provider="synthetic", model="synthetic"), 0
        )

    round_, group, ideas = index // ROUND + 1, f"{problem.id}-g{index // GROUP}", f"{problem.id}-i{index // ROUND}"
    if index % ROUND == 0:
        call(ideas, ideas, "1. An idea.")
    name, parent = f"{problem.id}-{index}", f"{problem.id}-{index // GROUP * GROUP - ROUND}" if round_ > 1 else None
    journal.add_attempt(Attempt(name, problem.hash, round_, "idea", group, parent, Idea(group), ideas))
    code = f"class ModelNew: ...  # {draw.randbytes(KERNEL_CHARS // 2).hex()}\n"
    call(name, group, f"```python\n{code}```")
    journal.set_code(name, code)
    ok = Verdict(status=Status.OK, speedup=draw.lognormvariate(0, 0.5))
    journal.add_verdict(name, ok if draw.random() < 0.6 else Verdict(status=Status.WRONG))


def measure(run_dir: Path, view: str, out: Path, rows: int) -> dict[str, object]:
    """Of the whole command, in a process of its own."""
    command = [sys.executable, "-m", "rlkernel", "export", f"run_dir={run_dir}", f"view={view}", f"out={out}"]
    command += [f"per_problem={rows}", *(["reasoning=keep"] if view in ("dpo", "kto") else [])]
    started = time.monotonic()
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0)
    if status:
        sys.exit(f"view={view} failed")
    seconds = round(time.monotonic() - started, 1)
    peak_mb = round(usage.ru_maxrss * 1024 / 1e6)
    return {"view": view, "rows": read_manifest(out).rows, "seconds": seconds, "peak_mb": peak_mb}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--views", nargs="+", choices=VIEWS, default=VIEWS)
    parser.add_argument("--run-dir", type=Path, help="keeps the synthetic run, or reuses it")
    options = parser.parse_args()
    within_limit = True
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = options.run_dir or Path(scratch, "run")
        if not (run_dir / JOURNAL_NAME).exists():
            fabricate(run_dir, options.rows, options.problems)
        for view in options.views:
            result = measure(run_dir, view, Path(scratch, "view"), options.rows)
            print(json.dumps(result), flush=True)
            within_limit &= result["peak_mb"] < MEMORY_LIMIT_MB
    return 0 if within_limit else 1


if __name__ == "__main__":
    sys.exit(main())
