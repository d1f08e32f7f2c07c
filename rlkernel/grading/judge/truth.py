"""Runs a reference as exactly as it can be run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkernel.grading.device import programs
from rlkernel.grading.device.failures import BadProblem
from rlkernel.grading.judge.float64 import Float64, widened
from rlkernel.grading.judge.problem import LoadedProblem

Watcher = Callable[[list[Any]], AbstractContextManager[Any]] | None  # makes a mode, given the inputs as cast


@dataclass(frozen=True)
class History:
    """The reference and its float64 twin, after the same calls. Neither is ever changed: a call makes a new history."""

    model: nn.Module
    exact: nn.Module | None = None


@dataclass(frozen=True)
class Truth:
    outputs: list[Tensor]
    start: History  # from which `run_exactly` gives the same again
    exact: nn.Module | None  # the float64 model afterwards


def find_truth(
    problem: LoadedProblem, history: History, inputs: list[Any], shapes: list[torch.Size], watch: Watcher
) -> Truth:
    """In float64, unless an operator lacks that, memory runs out, or the outputs then have other `shapes`."""
    with suppress(BadProblem, torch.OutOfMemoryError):
        start = History(history.model, history.exact or widened(problem.copy_of(history.model), torch.float64))
        truth = run_exactly(problem, start, inputs, watch)
        if [output.shape for output in truth.outputs] == shapes:
            return truth
    return run_exactly(problem, History(history.model), inputs, watch)


def run_exactly(problem: LoadedProblem, start: History, inputs: list[Any], watch: Watcher = None) -> Truth:
    """In float64 if `start` has such a model, and else in FP32. TF32 is off."""
    place, half = problem.device.place, programs.HALF_DTYPES.get(problem.precision)

    def run(model: nn.Module, dtype: torch.dtype | None, mode: Float64 | None = None) -> list[Tensor]:
        cast = programs.cast(inputs, place, dtype)
        return problem.call(model, cast, mode, watch(cast) if watch else None).outputs

    try:
        programs.allow_tf32(matmul=False, convolution=False)
        if start.exact:
            torch.set_default_dtype(torch.float64)
            model = problem.spare(start.exact)
            outputs = run(model, torch.float64, Float64({torch.float32, half or torch.float32}))
            # Rounding to FP32 adds 3e-8, far below every bound, and halves what has to be kept.
            kept = None if torch.float64 in problem.sampler.dtypes else torch.float32
            return Truth([programs.cast(one, one.device, kept) for one in outputs], start, model)
        if half:
            with suppress(BadProblem):
                return Truth(run(widened(problem.copy_of(start.model), torch.float32), torch.float32), start, None)
        return Truth(run(problem.spare(start.model), None), start, None)
    finally:
        problem.reset_settings()
