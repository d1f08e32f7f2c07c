"""Sends a run's progress to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Literal

from pydantic import ConfigDict, Field

from rlkernel.data.records import RunInfo
from rlkernel.data.summary import Summary
from rlkernel.errors import UsageError
from rlkernel.text import one_line
from rlkernel.types import Record, Status

MAX_PROBLEM_CHARTS = 50


class WandbConfig(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    project: str | None = Field(None, description="turns wandb on")
    entity: str | None = None
    name: str | None = Field(None, description="default the run folder's")
    mode: Literal["online", "offline"] | None = Field(None, description="default WANDB_MODE, else online")


def start_wandb(config: WandbConfig, run_id: str, folder: Path, job_type: str, settings: dict[str, Any]) -> Any:
    """Begins the wandb run of that id, or goes on in it."""
    if find_spec("wandb") is None:
        raise UsageError("wandb.project needs wandb: pip install 'rlkernel[wandb]'")
    import wandb

    try:
        return wandb.init(
            **config.model_dump(exclude={"name"}),
            name=config.name or folder.resolve().name,
            id=run_id,
            resume="allow",
            dir=folder,
            job_type=job_type,
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UsageError(f"cannot start wandb: {one_line(str(error))}") from error


@contextmanager
def track(config: WandbConfig, info: RunInfo, run_dir: Path) -> Iterator[Callable[[Summary], None]]:
    """Gives a function that logs a summary."""
    settings = info.fixed | {"search.rounds": info.rounds, "budget.usd": info.budget_usd}
    run = start_wandb(config, info.id, run_dir, "collect", settings)
    last: dict[str, float] = {}

    def log(summary: Summary) -> None:
        nonlocal last
        if (now := metrics(summary)) != last:
            run.log(dict(last := now))

    with run:
        # wandb drops a step that goes backward, as the count does after an exclusion, so that is an axis instead.
        run.define_metric("*", step_metric="attempts")
        yield log


def metrics(summary: Summary) -> dict[str, float]:
    best = {problem.id: problem.best.speedup for problem in summary.problems if problem.best and problem.best.speedup}
    values = {
        "attempts": summary.attempts,
        "ungraded": summary.ungraded,
        "cost_usd": summary.cost_usd,
        "problems/solved": len(best),
        "problems/faster": sum(speedup > 1 for speedup in best.values()),
        **{f"status/{status}": summary.statuses.get(status, 0) for status in Status},
    }
    if best:
        values["best_speedup_geomean"] = geometric_mean(best.values())
    if len(summary.problems) <= MAX_PROBLEM_CHARTS:
        values |= {f"best_speedup/{problem_id}": speedup for problem_id, speedup in best.items()}
    return values
