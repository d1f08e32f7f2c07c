"""An evaluation: a collection run, or a folder of kernels graded into one, and then its metrics."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlkernel.collection.inputs import keeps_problems, load_inputs
from rlkernel.collection.run import Collected, run_collection
from rlkernel.collection.upkeep import Watcher
from rlkernel.data.journal import read_journal
from rlkernel.data.summary import summarize
from rlkernel.errors import UsageError
from rlkernel.evaluation import kernelbench
from rlkernel.evaluation.config import EvaluateConfig
from rlkernel.evaluation.overlap import trained_on
from rlkernel.evaluation.scores import Metrics, score_run
from rlkernel.evaluation.subject import subject_of
from rlkernel.evaluation.tables import write_tables
from rlkernel.evaluation.written import find_kernels, grade_written, levels_in
from rlkernel.journal.database import JOURNAL_NAME
from rlkernel.journal.derived import has_metrics
from rlkernel.journal.records import Card
from rlkernel.journal.writer import write_journal
from rlkernel.problems import ProblemsConfig, load_problems, read_source
from rlkernel.problems.matching import exported_problems
from rlkernel.types import Problem

logger = logging.getLogger(__name__)

_ANY_CARD = Card(hardware="any card")


@dataclass(frozen=True)
class Evaluated:
    metrics: Metrics | None  # None while replies or grades are still to come
    collected: Collected | None  # None where no policy was asked


async def evaluate(config: EvaluateConfig, watch: Watcher | None = None) -> Evaluated:
    """Begins or resumes the run in `config.run_dir`, and writes its metrics there."""
    if config.only_measures and not (config.run_dir / JOURNAL_NAME).is_file():
        raise UsageError(f"{config.run_dir} holds no run: say what to evaluate, with policy= or kernels=")
    if config.compare:
        with read_journal(config.compare) as other:  # a mistake should not wait for the end
            other.require_consistent()
    config = config.resumed()
    training = trained_on(config.policy, config.checkpoint)
    collected = None
    if config.kernels:
        await _grade_files(config, config.kernels, watch)
    elif not config.only_measures:
        collected = await _ask_policy(config, watch)
    if training:
        training.keep_in(config.run_dir)
    if collected and not collected.outcome.finished:
        _write_run_folder(config.run_dir)
        return Evaluated(None, collected)
    return Evaluated(measure_run(config.run_dir, config.compare), collected)


def measure_run(run_dir: Path, compare: Path | None = None) -> Metrics:
    """Writes the metrics of a stored run, as it stands."""
    metrics, outcomes = score_run(run_dir, compare)
    _write_run_folder(run_dir)
    write_tables(run_dir, metrics, outcomes)
    return metrics


@contextmanager
def keeping_metrics(run_dir: Path) -> Iterator[None]:
    """Around a command that changes a run, and so removes its metrics. If it ends well, they are written anew."""
    had_metrics = has_metrics(run_dir)
    yield
    if not has_metrics(run_dir):
        with read_journal(run_dir) as journal:
            summary = summarize(journal)
        is_waiting = summary.pending_replies or summary.ungraded or summary.run.regrade
        if (had_metrics or summary.run.is_evaluation) and not is_waiting:
            measure_run(run_dir)


@contextmanager
def with_official_prompt(config: EvaluateConfig) -> Iterator[EvaluateConfig | None]:
    """The config with KernelBench's prompt as its templates, or None where that is not wanted or not to be had."""
    wanted = config.protocol == "kernelbench"
    package = kernelbench.find_package(config.kernelbench, config.problems.path) if wanted else None
    if package is None or config.backend not in ("cuda", "triton"):
        yield None
        return
    with tempfile.TemporaryDirectory() as templates:
        kernelbench.write_templates(package, config.grader.rules(config.backend), Path(templates))
        yield config.model_copy(update={"search": config.search.model_copy(update={"templates": Path(templates)})})


async def _grade_files(config: EvaluateConfig, path: Path, watch: Watcher | None) -> None:
    if config.wandb.project:
        logger.warning("kernels= logs nothing to wandb")
    problems = _problems_for(config, path)
    files = find_kernels(path, problems)
    for file in (file for samples in files.values() for file in samples if file):
        read_source(file)  # before there is a run folder
    await grade_written(config, problems, files, watch)


def _problems_for(config: EvaluateConfig, path: Path) -> list[Problem]:
    """A KernelBench run folder says by itself which problems it is for, and an exported kernel brings its own."""
    if keeps_problems(config):
        with read_journal(config.run_dir) as journal:
            return load_inputs(config, journal).problems
    chosen = config.problems.model_dump(exclude_unset=True)
    own, is_export = ([], False) if chosen else exported_problems(path)
    chosen.setdefault("name", "kernelbench" if levels_in(path) else config.problems.name)
    if chosen["name"] == "kernelbench" and not chosen.get("level"):
        chosen["level"] = [level for level in levels_in(path) if 1 <= level <= 4] or None
    problems = load_problems(ProblemsConfig(**chosen), config.backend, backward=config.grader.backward)
    known = {problem.hash: problem for problem in problems}
    if not (others := [problem for problem in own if problem.hash not in known]):
        return problems
    if is_export:
        problems = [known[problem.hash] for problem in own if problem.hash in known]
    for other in others:
        is_taken = any(problem.id == other.id for problem in problems)
        problems.append(replace(other, id=f"{other.id}-{other.hash[:8]}") if is_taken else other)
    return problems


async def _ask_policy(config: EvaluateConfig, watch: Watcher | None) -> Collected:
    subject = subject_of(config)
    if config.protocol == "rlkernel" or not config.calls_the_policy:  # which needs no clone, as no prompt is sent
        return await run_collection(config, subject, watch)
    with with_official_prompt(config) as official:
        if official:
            return await _ask_officially(official, subject, watch)
    if config.resumption:
        with read_journal(config.run_dir) as journal:
            if journal.has_results() and journal.info().has_official_prompt:
                raise UsageError("this run has KernelBench's prompt: give kernelbench=CLONE, to read it from there")
    logger.warning("using our own prompt: KernelBench's needs kernelbench=CLONE, and backend=cuda or triton")
    return await run_collection(config, subject | {"prompt": "rlkernel"}, watch)


async def _ask_officially(config: EvaluateConfig, subject: dict[str, Any], watch: Watcher | None) -> Collected:
    """All replies come first, so that the run folder also has kernels for the problems that our grader refuses."""
    fixed = subject | {"prompt": "kernelbench"}
    card = config.card if config.card.hardware else _ANY_CARD  # the official prompt names none
    collected = await run_collection(config.model_copy(update={"only": "replies", "card": card}), fixed, watch)
    with write_journal(config.run_dir) as journal:
        if journal.info().card == _ANY_CARD:
            journal.update_info(card=None)
    _write_run_folder(config.run_dir)
    if config.only == "replies" or collected.summary.pending_replies:
        return collected
    return await run_collection(config, fixed, watch)


def _write_run_folder(run_dir: Path) -> None:
    with read_journal(run_dir) as journal:
        fixed = journal.info().fixed
        if fixed.get("protocol") == "kernelbench" and "kernels" not in fixed:
            problems = [journal.problem(problem_hash).problem for problem_hash in journal.selected()]
            kernelbench.write_run_folder(journal, problems, run_dir / kernelbench.RUN_FOLDER)
