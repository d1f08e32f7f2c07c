"""Kernels as files for plain PyTorch, which has the stock headers and not the grader's slim one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlkernel.data.views.choose import Example
from rlkernel.data.views.config import RULE_COLUMNS
from rlkernel.errors import MachineError, UsageError
from rlkernel.grading.client import run_blocking
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.connect import open_grader
from rlkernel.grading.fanout import gather
from rlkernel.types import Grader, Rules, Status

KERNELS_NAME = "kernels"
SPARES = 2  # for each problem, to stand in for winners that fail with the stock headers

_WITHOUT = "name a machine that can with grader.url=, or export unchecked files with verify=false"


def verified(
    shortlists: list[list[Example]], count: int, config: GraderConfig, left_out: Counter[str]
) -> list[Example]:
    """Of each list, the first `count` that are still correct when built with the stock headers."""

    async def first_of(shortlist: list[Example], grader: Grader) -> list[Example]:
        passed: list[Example] = []
        for example in shortlist:
            if len(passed) == count:
                break
            if not example.columns["fast_build"] or await _passes(example.columns, grader):
                passed.append(Example(example.columns | {"fast_build": False}, example.replies))
            else:
                left_out["kernels that fail with the stock headers"] += 1
        return passed

    async def check_all() -> list[list[Example]]:
        async with open_grader(config.model_copy(update={"fast_build": False})) as grader:
            return await gather(first_of(shortlist, grader) for shortlist in shortlists)

    try:
        return [example for passed in run_blocking(check_all()) for example in passed]
    except MachineError as error:
        raise MachineError(f"cannot check the kernels with the stock headers ({error}): {_WITHOUT}") from error


def write_files(examples: Iterable[Example], folder: Path) -> Iterator[Example]:
    """Writes each kernel beside its problem, and names the file in its row."""
    taken: Counter[str] = Counter()
    for example in examples:
        row = example.columns
        stem = re.sub(r"\W+", "_", row["problem_id"], flags=re.ASCII)[:100]
        taken[stem.lower()] += 1
        place = Path(KERNELS_NAME, stem if taken[stem.lower()] == 1 else f"{stem}-{taken[stem.lower()]}")
        (folder / place).mkdir(parents=True)
        (folder / place / "kernel.py").write_text(row["code"], encoding="utf-8")
        (folder / place / "problem.py").write_text(row["problem"], encoding="utf-8")
        yield Example(row | {"file": f"{place}/kernel.py", "stock_build": not row["fast_build"]}, example.replies)


async def _passes(row: dict[str, Any], grader: Grader) -> bool:
    rules = Rules(**{name: row[name] for name in RULE_COLUMNS})
    verdict = await grader.grade(row["problem"], row["code"], rules)
    if verdict.fast_build:
        raise UsageError("that reward server builds with the slim header: start one with grader.fast_build=false")
    if not verdict.status.is_kernels_doing:
        raise MachineError(f"{row['problem_id']}: {' '.join(verdict.feedback.split())[:200]}")
    return verdict.status is Status.OK
