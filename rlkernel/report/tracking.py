"""Sends a run's progress to Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

from pydantic import ConfigDict, Field

from rlkernel.data.records import RunInfo
from rlkernel.data.summary import Summary
from rlkernel.errors import UsageError
from rlkernel.types import Record, Status

MAX_PROBLEM_CHARTS = 50


class WandbConfig(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    project: str | None = Field(None, description="turns wandb on")
    entity: str | None = None
    name: str | None = Field(None, description="default the run folder's")
    mode: Literal["online", "offline"] | None = Field(None, description="default WANDB_MODE, else online")


@contextmanager
def track(config: WandbConfig, info: RunInfo, run_dir: Path) -> Iterator[Callable[[Summary], None]]:
    """Gives a function that logs a summary. A resumed run goes on in the same wandb run."""
    if find_spec("wandb") is None:
        raise UsageError("wandb.project needs wandb: pip install 'rlkernel[wandb]'")
    import wandb

    try:
        run = wandb.init(
            **config.model_dump(exclude={"name"}),
            name=config.name or run_dir.resolve().name,
            id=info.id,
            resume="allow",
            dir=run_dir,
            job_type="collect",
            config=info.fixed | {"search.rounds": info.rounds, "budget.usd": info.budget_usd},
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UsageError(f"cannot start wandb: {' '.join(str(error).split())}") from error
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
