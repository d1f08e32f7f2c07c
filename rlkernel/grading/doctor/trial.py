"""Runs a language's sample kernel in a process that is forked and confined as a runner is."""

import os
from pathlib import Path

import torch

from rlkernel.grading.build.probe import pretend_card
from rlkernel.grading.device.failures import explain
from rlkernel.grading.device.programs import load_program
from rlkernel.grading.languages import LANGUAGES
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.sandbox.fork_server import Notify
from rlkernel.grading.sandbox.jail import Limits
from rlkernel.types import Backend

_ABSENT_CARD = "sm_90"


class TrialService:
    """Lives in a fork server."""

    def __init__(self, limits: Limits, confined: bool, notify: Notify) -> None:
        self._limits, self._confined = limits, confined

    def attempt(self, backend: Backend, on_card: bool) -> str | None:
        """What went wrong, if anything did."""
        LANGUAGES[backend].preload()
        cores = sorted(os.sched_getaffinity(0))
        child = Child(lambda _: Trial(), explain, self._limits, cores, gpu=on_card, confined=self._confined)
        try:
            child.call(Trial.run, backend, on_card)
        except ChildFailed as failure:
            return str(failure)
        finally:
            child.reap()
        return None

    def close(self) -> None:
        pass


class Trial:
    def run(self, backend: Backend, on_card: bool) -> None:
        """Without a card it only compiles, as a build probe does."""
        if not on_card:
            pretend_card(_ABSENT_CARD)
            LANGUAGES[backend].compile_ahead(_ABSENT_CARD)
        source = (Path(__file__).parent / f"samples/{backend}_kernel.py").read_text()
        load_program(source, "kernel").run("cuda" if on_card else "meta")
        if on_card:
            torch.cuda.synchronize()
