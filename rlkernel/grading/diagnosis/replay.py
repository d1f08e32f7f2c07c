"""Calls a kernel on its problem's own inputs, with no judge, for a tool to watch. All of this runs confined."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rlkernel.grading.build.intercept import intercept
from rlkernel.grading.device import programs
from rlkernel.grading.device.calls import settle
from rlkernel.grading.device.devices import open_device
from rlkernel.grading.device.failures import describe
from rlkernel.grading.device.gradients import with_gradients
from rlkernel.grading.judge.problem import LoadedProblem
from rlkernel.grading.languages import languages_in
from rlkernel.grading.messages import Extension, Launch, Plan
from rlkernel.grading.runner.extensions import Extensions
from rlkernel.grading.runner.launches import Recorder, launches_in
from rlkernel.grading.sandbox.channel import Channel
from rlkernel.grading.sandbox.renames import allow_renames
from rlkernel.text import one_line
from rlkernel.types import Record, Sizes

REQUEST_FILE = "request.json"


class ReplayRequest(Record):
    problem: str
    kernel: str
    plan: Plan
    builds: dict[str, Extension]  # with paths within the working folder
    sizes: list[Sizes]  # one call at each
    profiled: bool  # each call is made a second time, with the profiler on


class Replay:
    def __init__(self, gpu: bool, channel: Channel | None) -> None:
        self._device, self._channel = open_device(gpu), channel
        programs.disable_functional_dropout()

    def rehearse(self, request: ReplayRequest) -> list[Launch]:
        """With no tool watching. It shows which builds the kernel lacks, and what a profiled call launches."""
        self._load(request)
        call = self._prepare(request.sizes[0])
        call()
        if not request.profiled:
            return []
        self._recorder = Recorder()
        call()
        return launches_in(self._recorder.take())

    def perform(self, request: ReplayRequest) -> None:
        self._load(request)
        for sizes in request.sizes:
            call = self._prepare(sizes)
            call()
            if request.profiled:
                with torch.cuda.profiler.profile():
                    call()

    def _load(self, request: ReplayRequest) -> None:
        self._plan = plan = request.plan
        builds = {
            digest: Extension(path=_absolute(build.path), errors=build.errors, runtime=_absolute(build.runtime))
            for digest, build in request.builds.items()
        }
        intercept(Extensions(builds, self._channel).provide)
        self._problem = LoadedProblem(request.problem, plan.precision, self._device)
        self._problem.effects, self._problem.gradients = plan.effects, plan.gradients
        del sys.modules["problem"]
        programs.seed_everything(plan.seed)
        self._model_class = programs.load_program(request.kernel, "kernel").ModelNew

    def _prepare(self, sizes: Sizes) -> Callable[[], Any]:
        """A call of a new model, since one that remembers lasts for only a few."""
        plan, problem = self._plan, self._problem
        dtype = programs.HALF_DTYPES[plan.precision] if plan.cast else None
        model = programs.construct(self._model_class, problem.program, plan.seed, self._device.place, dtype)
        if plan.mode == "eval":
            model.eval()
        function = with_gradients(model, model, plan.gradients, remembers=plan.effects.remembers)
        inputs = problem.draw(problem.as_written(sizes))

        def call() -> None:
            settle(function(*inputs))
            self._device.drain()

        return call


def _absolute(name: str | None) -> str | None:
    return name and str(Path(name).absolute())


def main() -> None:
    """The last line that it prints says why it failed."""
    allow_renames()
    request = ReplayRequest.model_validate_json(Path(REQUEST_FILE).read_bytes())
    gpu = torch.cuda.is_available()
    for language in languages_in(request.kernel, gpu=gpu):
        language.preload()
    try:
        Replay(gpu, None).perform(request)
    except Exception as error:
        sys.exit(one_line(describe(error), 300))
