"""`rlkernel grade`: one kernel, a folder of them, or a list of pairs."""

import asyncio
import json
import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from rlkernel.errors import UsageError
from rlkernel.evaluation.pairs.find import Pair, listed_pairs, matched_pairs
from rlkernel.evaluation.pairs.results import GradeSummary, ResultsFile, grade_pairs, summarize_grades, unfinished
from rlkernel.files import UserPath
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.connect import open_grader
from rlkernel.grading.http.schemas import to_json
from rlkernel.report.facts import table, verdict_facts
from rlkernel.text import printable
from rlkernel.types import BACKENDS, Backend, Record, Rules, Verdict


class Config(Record):
    problem: UserPath | None = Field(None, description="a KernelBench file, or a folder matched to kernels by name")
    kernel: UserPath | None = Field(None, description="a file that defines ModelNew, or a folder of them")
    pairs: UserPath | None = Field(None, description='lines of {"problem": PATH, "kernel": PATH}, instead of those')
    out: UserPath | None = Field(None, description="results of many kernels are appended here; the same line resumes")
    backend: Backend = Field(Rules().backend, description=BACKENDS)
    output: Literal["text", "json"] = Field("text", description="json: the verdict, or with out= the summary")
    fresh: bool = Field(False, description="true: measure each of several identical candidates")
    grader: GraderConfig = GraderConfig()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [self.problem is None, self.kernel is None] != [self.pairs is not None] * 2:
            raise ValueError("give both problem= and kernel=, or else pairs=")
        return self


def run(config: Config) -> None:
    pairs = _find_pairs(config)
    if config.out is not None:
        with ResultsFile(config.out) as results, redirect_stdout(sys.stderr):  # Ray prints its warnings to stdout
            summary = asyncio.run(_grade_many(config, pairs, results))
        print(json.dumps(asdict(summary)) if config.output == "json" else _describe_summary(summary, config.out))
    elif config.kernel is None or config.kernel.is_dir():
        raise UsageError("grading many kernels needs out=RESULTS.jsonl")
    else:
        with redirect_stdout(sys.stderr):
            verdict = asyncio.run(_grade_one(config, pairs[0]))
        print(to_json(verdict.model_dump()).decode() if config.output == "json" else _describe(verdict))


def _find_pairs(config: Config) -> list[Pair]:
    rules = config.grader.rules(config.backend)
    if config.pairs is not None:
        return listed_pairs(config.pairs, rules)
    assert config.problem is not None and config.kernel is not None
    pairs = matched_pairs(config.problem, config.kernel, rules)
    if all("ModelNew" in pair.problem and "get_inputs" not in pair.problem for pair in pairs):
        raise UsageError(f"problem={config.problem} holds a kernel: are problem= and kernel= swapped?")
    return pairs


async def _grade_one(config: Config, pair: Pair) -> Verdict:
    async with open_grader(config.grader) as grader:
        return await grader.grade(pair.problem, pair.kernel, pair.rules, fresh=config.fresh)


async def _grade_many(config: Config, pairs: list[Pair], results: ResultsFile) -> GradeSummary:
    left = unfinished(pairs, results, fresh=config.fresh)
    earlier = [results.finished(pair.key)[pair.id] for pair in pairs if pair.id in results.finished(pair.key)]
    graded: list[Verdict] = []

    def record(pair: Pair, verdict: Verdict) -> None:
        results.append(pair, verdict)
        graded.append(verdict)
        speedup = "" if verdict.speedup is None else f"{verdict.speedup:.2f}x"
        progress = f"[{len(earlier) + len(graded)}/{len(pairs)}]"
        print(printable(f"{progress} {verdict.status:<13} {speedup:>7}  {pair.id}"), file=sys.stderr)

    started = time.monotonic()
    if left:
        async with open_grader(config.grader) as grader:
            await grade_pairs(grader, left, record, fresh=config.fresh)
    return summarize_grades(earlier, graded, time.monotonic() - started)


def _describe(verdict: Verdict) -> str:
    return printable(f"{table(verdict_facts(verdict))}\n\n{verdict.feedback}".rstrip())


def _describe_summary(summary: GradeSummary, out: Path) -> str:
    rows = {
        "pairs": f"{summary.pairs}, of which {summary.pairs - summary.graded} were finished before",
        "statuses": ", ".join(f"{count} {status}" for status, count in summary.statuses.items()),
    }
    if summary.fast_build_share is not None:
        rows["fast path"] = f"{summary.fast_build_share:.1%} of the kernels that built"
    if summary.kernels_per_hour is not None:
        rows["rate"] = f"{summary.kernels_per_hour:,.0f} kernels an hour, over {summary.wall_seconds:.1f} s"
    if summary.stage_seconds:
        means = (f"{stage} {seconds / summary.graded:.2f} s" for stage, seconds in summary.stage_seconds.items())
        rows["per kernel"] = ", ".join(means)
    return printable(table(rows | {"results": str(out)}))
