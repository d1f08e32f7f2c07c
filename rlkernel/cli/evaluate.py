"""`rlkernel evaluate`: score a policy, or kernels already written."""

from typing import Self

from pydantic import model_validator
from rich.console import Console
from rich.table import Table

from rlkernel.cli import collect
from rlkernel.cli.terminal import output, run_with_progress
from rlkernel.evaluation.config import EvaluateConfig
from rlkernel.evaluation.metrics import Estimate
from rlkernel.evaluation.outcomes import Check
from rlkernel.evaluation.run import evaluate, with_official_prompt
from rlkernel.evaluation.scores import Comparison, Metrics
from rlkernel.journal.derived import METRICS_NAME
from rlkernel.report.progress import plain
from rlkernel.text import counted

HEADLINES = ("correct", "fast_1", "geomean_speedup")
_WIDE_COLUMNS = 100  # in a narrower terminal, an interval goes below its value
_TITLES: dict[Check, str] = {"ours": "our verdict", "official": "official, 1e-4", "official_loose": "official, 1e-2"}


class Config(EvaluateConfig, collect.Config):
    @model_validator(mode="after")
    def _check_dry_run(self) -> Self:
        if self.dry_run and self.kernels:
            raise ValueError("kernels= sends no prompt and costs nothing, so has no dry_run")
        return self


def run(config: Config) -> int:
    collect.show_inherited(config)
    if config.dry_run:
        with with_official_prompt(config) as official:
            collect.dry_run(official or config)
        return 0
    evaluated = run_with_progress(lambda watch: evaluate(config, watch))
    console = output()
    if evaluated.metrics:
        _show(console, evaluated.metrics)
    lines = collect.what_next(config, evaluated.collected) if evaluated.collected else []
    lines.append(f"Metrics: {config.run_dir / METRICS_NAME}" if evaluated.metrics else "No metrics until then.")
    for line in lines:
        console.print(plain(line), soft_wrap=True)
    return 0


def figure(name: str, estimate: Estimate, *, signed: bool = False) -> str:
    """A value and its interval."""
    form, scale, unit = (".2f", 1, "x") if "speedup" in name else ("+.1f", 100, "") if signed else (".1f", 100, "%")
    value, low, high = (
        v if v is None else format(v * scale, form) for v in (estimate.value, estimate.low, estimate.high)
    )
    return "-" if value is None else f"{value}{unit}" + (f" ({low} to {high})" if low else "")


def _show(console: Console, metrics: Metrics) -> None:
    def fitted(cell: str) -> str:
        return cell if console.width >= _WIDE_COLUMNS else cell.replace(" (", "\n(")

    table = Table("problems", "metric", *_TITLES.values(), box=None, pad_edge=False)
    for label, group in metrics.groups().items():
        if label.startswith("level") and group.problems == metrics.overall.problems:
            continue
        names = [name for name in group.ours if name not in ("fast_0", "pass@1")] if label == "all" else HEADLINES
        found = group.by_check()
        for row, name in enumerate(names):
            cells = (figure(name, found[check][name]) if check in found else "not measured" for check in _TITLES)
            table.add_row("" if row else f"{label} ({group.problems:,})", name, *map(fitted, cells))
    console.print(table)
    console.print(plain(f"95% intervals over problems. Graded on: {metrics.hardware or 'nothing'}."))
    if metrics.statuses:
        console.print("Attempts: " + ", ".join(f"{count:,} {status}" for status, count in metrics.statuses.items()))
    if metrics.comparison:
        console.print(
            plain(f"\nAgainst {metrics.comparison.other}, on {counted(metrics.comparison.problems, 'problem')}:")
        )
        console.print(_paired(metrics.comparison))
    if (overlap := metrics.overlap) and not overlap.same + overlap.look_alikes:
        console.print(f"No overlap with the {overlap.training_problems:,} problems that the model was trained on.")
    for note in metrics.notes:
        console.print(plain(note), soft_wrap=True)


def _paired(comparison: Comparison) -> Table:
    table = Table("metric", "this", "other", "points, or ratio", "better", "worse", "p", box=None, pad_edge=False)
    for check, figures in comparison.by_check().items():
        table.add_row(_TITLES[check])
        for name in HEADLINES:
            gap = figures[name]
            sides = (figure(name, Estimate(value=value)) for value in (gap.first, gap.second))
            test = str(gap.better), str(gap.worse), f"{gap.p_value:.2g}"
            table.add_row(f" {name}", *sides, figure(name, gap, signed=True), *test)
    return table
