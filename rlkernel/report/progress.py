"""A run's summary, laid out for a terminal."""

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from rlkernel.data.summary import ProblemSummary, Summary
from rlkernel.journal.records import RunInfo
from rlkernel.search.tasks import Stop
from rlkernel.text import clipped, counted, one_line, printable


def plain(text: str, style: str = "") -> Text:
    """Printable, and never read as markup."""
    return Text(printable(text), style)


def progress_line(summary: Summary) -> str:
    problems, run = summary.problems, summary.run
    steps = [_progress(problem, run) for problem in problems]
    planned = sum(whole for _, whole in steps) if run.has_episodes else run.rounds * len(problems)
    done = sum(done if run.has_episodes else min(done, run.rounds) for done, _ in steps)
    parts = [
        f"{done}/{planned} {'episodes' if run.has_episodes else 'rounds'}",
        counted(summary.attempts, "attempt"),
        f"{sum(problem.best is not None for problem in problems)}/{len(problems)} problems solved",
    ]
    if run.is_import:
        parts[:2] = [f"{counted(summary.attempts, 'imported kernel')} graded"]
    if summary.ungraded:
        parts.append(f"{summary.ungraded:,} to grade")
    if summary.pending_replies:
        parts.append(f"{summary.pending_replies:,} replies pending")
    if summary.run.times_compile and (untimed := _untimed(summary)) and all(problem.note for problem in problems):
        parts.append(f"{untimed:,} to time under torch.compile")
    return ", ".join(parts if run.is_import else [*parts, _money(summary)])


def overview(summary: Summary, max_problems: int | None = None, *, ideas: bool = True) -> Group:
    """Each problem's best kernel, then the totals. With `max_problems`, those in progress are shown first."""
    shown = summary.problems
    if max_problems is not None and len(shown) > max_problems:
        shown = sorted(shown, key=lambda problem: (bool(problem.note), not problem.attempts))[:max_problems]
    names = "episodes" if summary.run.has_episodes else "round", "ok", "speedup", "vs compile", "ms"
    numbers = (Column(name, justify="right", no_wrap=True) for name in names[summary.run.is_import :])
    table = Table(Column("problem", overflow="fold"), *numbers, Column("best kernel", overflow="fold"), box=None)
    for problem in shown:
        table.add_row(*_cells(problem, summary.run, ideas))
    hidden = len(summary.problems) - len(shown)
    lines = [f"and {hidden:,} more problems"] if hidden else []
    return Group(table, Text(), *map(plain, lines + _totals(summary)))


def _progress(problem: ProblemSummary, run: RunInfo) -> tuple[int, int]:
    """How many of its episodes or rounds have ended, and out of how many."""
    if run.has_episodes:
        return problem.episodes_ended, max(problem.episodes, run.episodes)
    return problem.rounds_done, max(run.rounds, problem.rounds_done)


def _cells(problem: ProblemSummary, run: RunInfo, ideas: bool) -> list[Text]:
    best = problem.best
    remarks = [plain(best.id)] if best else []
    if best and best.idea and ideas:
        remarks.append(plain(clipped(one_line(best.idea), 100), "dim"))
    if problem.fault:
        remarks.append(plain(f"bad problem: {clipped(one_line(problem.fault), 200)}", "yellow"))
    elif problem.note not in ("", Stop.DONE):
        remarks.append(plain(problem.note, "yellow"))
    return [
        plain(problem.id),
        *([] if run.is_import else [Text("{}/{}".format(*_progress(problem, run)))]),
        Text(f"{problem.ok}/{problem.attempts}"),
        _times(best.speedup, best.speedup_low) if best else _times(None),
        Text("fails") if best and best.compile_fault else _times(best.speedup_over_compile if best else None),
        Text(f"{best.kernel_ms:.4g}" if best and best.kernel_ms else "-"),
        Text("\n").join(remarks),
    ]


def _untimed(summary: Summary) -> int:
    """How many winners have not been held against torch.compile."""
    winners = [problem.best for problem in summary.problems if problem.best]
    return sum(not (best.compile_ms or best.compile_fault) for best in winners)


def _times(speedup: float | None, low: float | None = None) -> Text:
    """Green only where its whole interval is above 1, as in the report."""
    is_faster = speedup and low and low > 1 and round(speedup, 2) > 1
    return Text(f"{speedup:.2f}x", "green" if is_faster else "") if speedup else Text("-")


def _totals(summary: Summary) -> list[str]:
    run = summary.run
    lines = [progress_line(summary)]
    counts = [f"{count:,} {status}" for status, count in summary.statuses.items()]
    if summary.excluded:
        counts.append(f"{summary.excluded:,} excluded")
    if counts:
        lines.append(", ".join(counts))
    if summary.unbilled_usd:
        lines.append(f"The budget also counts ${summary.unbilled_usd:,.2f}, the most that lost calls may have cost.")
    if run.station:
        rules = run.rules
        terms = f"{rules.backend}, {rules.precision}, {rules.baseline} baseline{', with gradients' * rules.backward}"
        lines.append(f"Graded on {run.station.hardware}: {terms}.")
    if failing := sum(bool(problem.best and problem.best.compile_fault) for problem in summary.problems):
        against = "" if run.rules.baseline == "eager" else ", so they are graded against eager PyTorch"
        lines.append(f"torch.compile fails on {failing:,} of the problems{against}. `rlkernel show` says why.")
    if _untimed(summary) and not (run.times_compile or run.is_evaluation or run.is_external):
        command = "import" if run.is_import else "collect"
        lines.append(
            f"Speedups over torch.compile are not measured: `rlkernel {command}` with time_compile=true adds them."
        )
    if run.regrade:
        lines.append("A regrade is half done, so the verdicts are not all comparable.")
    if summary.replayed:
        lines.append("The model's replies are recorded (replayed), not sampled for this run. The grading is live.")
    return lines


def _money(summary: Summary) -> str:
    spent = (
        f"${summary.cost_usd:,.2f}" if summary.cost_usd >= 0.1 or not summary.cost_usd else f"${summary.cost_usd:.2g}"
    )
    if summary.run.budget_usd is not None:
        spent += f" of ${summary.run.budget_usd:,g}"
    return spent + (f" and {summary.unpriced_replies:,} replies of unknown price" if summary.unpriced_replies else "")
