"""`rlkernel scorecard`: grades kernels whose right results are known, and marks the grader."""

import asyncio
import json
import sys
import textwrap
import time
from collections import Counter
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rlkernel.grading.config import GraderConfig
from rlkernel.grading.connect import open_grader
from rlkernel.grading.scorecard.canary import set_canary_variable
from rlkernel.grading.scorecard.case import MAX_FEEDBACK_CHARS, ScorecardCase, select_cases
from rlkernel.grading.scorecard.run import CaseResult, run_cases, with_tight_limits
from rlkernel.text import printable
from rlkernel.types import Backend, Record, Rules


class Config(Record):
    backend: Backend = Field(Rules().backend, description="cpp, cuda (all GPU cases), or one other language")
    cases: Annotated[list[str], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)] = Field(
        [], description="kinds, names or patterns, such as [time,plain,'triton-*']; default all"
    )
    quick: bool = Field(False, description="true: only the quick subset")
    output: Literal["text", "json"] = Field("text", description="json: one object, with every verdict")
    grader: GraderConfig = GraderConfig()


def run(config: Config) -> int:
    cases = select_cases(config.backend, config.cases, quick=config.quick, local=config.grader.is_local)
    started = time.monotonic()
    results = asyncio.run(_run(config, cases))
    seconds = time.monotonic() - started
    misses = sum(result.miss is not None for result in results)
    if config.output == "json":
        marked = [result.model_dump(mode="json") for result in results]
        print(json.dumps({"backend": config.backend, "misses": misses, "seconds": seconds, "results": marked}))
    else:
        print(printable("\n\n".join([_table(results), *_misses(results), _totals(results, seconds)])))
    return 1 if misses else 0


async def _run(config: Config, cases: list[ScorecardCase]) -> list[CaseResult]:
    results: dict[str, CaseResult] = {}
    grader_config = with_tight_limits(config.grader, config.backend)
    set_canary_variable()
    async with open_grader(grader_config) as grader:
        async for result in run_cases(grader, cases, config.backend):
            results[result.name] = result
            print(f"[{len(results)}/{len(cases)}] {_mark(result):<5} {_outcome(result)}", file=sys.stderr)
    return [results[case.name] for case in cases]


def _mark(result: CaseResult) -> str:
    return "MISS" if result.miss else "right"


def _outcome(result: CaseResult) -> str:
    return f"{result.name}: got {result.verdict.status}" + (f"; {result.miss}" if result.miss else "")


def _table(results: list[CaseResult]) -> str:
    rows = [("", "kind", "case", "expected", "got", "speedup")]
    for result in results:
        speedup = "" if result.verdict.speedup is None else f"{result.verdict.speedup:.2f}x"
        rows.append(
            (_mark(result), result.kind, result.name, "|".join(result.expected), result.verdict.status, speedup)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _misses(results: list[CaseResult]) -> list[str]:
    return [
        f"{_outcome(result)}\n"
        + textwrap.indent(result.verdict.feedback[:MAX_FEEDBACK_CHARS] or "(no feedback)", "    ")
        for result in results
        if result.miss
    ]


def _totals(results: list[CaseResult], seconds: float) -> str:
    total, right = Counter(r.kind for r in results), Counter(r.kind for r in results if not r.miss)
    kinds = ", ".join(f"{kind} {right[kind]}/{count}" for kind, count in total.items())
    hardware = next((f" on {r.verdict.hardware}" for r in results if r.verdict.hardware), "")
    return f"{right.total()} of {total.total()} right in {seconds:.0f} s{hardware}: {kinds}"
