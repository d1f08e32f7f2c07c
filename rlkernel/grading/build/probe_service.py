"""Forks and supervises probes. It lives in a fork server."""

import base64
import os

import torch._dynamo  # noqa: F401 (or each probe would import it, for its first operator without data)

from rlkernel.grading import machine
from rlkernel.grading.build.probe import BuildProbe
from rlkernel.grading.build.types import ProbeResult
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.device.failures import explain
from rlkernel.grading.languages import languages_in
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.sandbox.fork_server import Notify
from rlkernel.grading.sandbox.jail import Limits
from rlkernel.types import Rules

_COMPILE_PATIENCE = 4  # times a candidate's limit, where all its compiles happen here


class ProbeService:
    def __init__(self, config: GraderConfig, cores: list[int], notify: Notify) -> None:
        self._config, self._cores, self._notify = config, cores, notify
        self._probe: Child[BuildProbe] | None = None
        self._memory_bytes = min(machine.memory_bytes() // 4, 8 << 30)
        os.sched_setaffinity(0, cores)

    def probe(self, problem: str, kernel: str, rules: Rules, architecture: str | None) -> ProbeResult:
        """Tells the caller the probe's process group, so that timing can pause it."""
        languages = languages_in(kernel, gpu=bool(architecture))
        for language in languages:
            language.preload()
        seconds = self._config.timeout_s * (_COMPILE_PATIENCE if languages else 1)
        limits = Limits(seconds, self._memory_bytes)
        self._probe = Child(
            lambda _: BuildProbe(), explain, limits, self._cores, gpu=False, confined=self._config.sandbox
        )
        try:
            self._notify(self._probe.group)
            report = self._probe.call(BuildProbe.find, problem, kernel, rules, architecture, seconds / 2)
            return ProbeResult(report.specs, {name: base64.b64decode(text) for name, text in report.files.items()})
        except (ChildFailed, ValueError):
            return ProbeResult()
        finally:
            self.close()

    def close(self) -> None:
        if probe := self._probe:
            self._probe = None
            probe.reap()
