"""The slow search for an input that shows a mutant's fault. It runs in a fork server, one kernel at a time."""

import os
from collections.abc import Callable
from typing import Any

from rlkernel.errors import MachineError
from rlkernel.grading.build.intercept import intercept
from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.machine import first_card
from rlkernel.grading.sandbox.calls import Raised
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.sandbox.fork_server import Notify
from rlkernel.grading.sandbox.jail import Limits

from .building import Extension, Family
from .draws import KERNELBENCH_DRAWS, PLAN, Trials
from .records import Evidence, Symptom
from .subject import LITTER_BYTES, Subject

_LIMITS = Limits(seconds=120, memory_bytes=8 << 30)  # its seconds are for what no mutant takes part in
_LITTERED_DRAWS = 2 * KERNELBENCH_DRAWS


class _Shown(Exception):
    def __init__(self, symptom: Symptom, draw: str, detail: str) -> None:
        self.symptom, self.draw, self.detail = symptom, draw, detail


class Searcher:
    def __init__(self, hang_s: float, notify: Notify) -> None:
        self._hang_s, self._notify = hang_s, notify
        self._child: Child[Subject] | None = None

    def spec(self, candidate: str) -> BuildSpec:
        """What the file asks to have built. This runs our template's Python, and none of the C++ in it."""
        program: dict[str, Any] = {}
        intercept(lambda spec: spec)
        exec(candidate, program)
        return program["extension"]

    def search(self, family: Family, extension: Extension, variants: list[int]) -> None:
        """Sends the `Evidence` on each variant as an event."""
        self._family, self._extension, self._gpu = family, extension, family.kernel.backend == "cuda"
        self._trials = Trials(family.kernel)
        if not self._gpu:  # each mutant gets a new process, which can inherit them
            for draw in PLAN:
                self._trials.get(draw)
        else:
            first_card()  # which also makes the driver's device files
        try:
            calibrated = {index: self._subject().call(Subject.calibrate, index) for index in range(len(PLAN))}
            self._bounds = {index: bounds for index, bounds in calibrated.items() if bounds}
            for variant in variants:
                self._notify(self._examine(variant))
        except ChildFailed as failure:
            raise MachineError(f"{family.kernel.name} cannot be run even without a mutation: {failure}") from failure
        finally:
            self.close()

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.reap()

    def _examine(self, variant: int) -> Evidence:
        shown, passes = None, False
        try:
            self._look_for_fault(variant)
        except _Shown as found:
            shown = found
        # A crash or a hang on one of KernelBench's own draws counts for it, and is not waited for again.
        if not (shown and shown.symptom in ("crash", "hang") and shown.draw in map(str, PLAN[:KERNELBENCH_DRAWS])):
            try:
                passes = self._ask("KernelBench's draws", Subject.passes_kernelbench, variant)
            except _Shown as found:
                shown = shown or found
        # On the CPU, a stray write may have harmed the process. A GPU holds nothing of ours from call to call.
        if not self._gpu:
            self.close()
        return Evidence(key=self._family.keys[variant], passes_kernelbench=passes, **(vars(shown) if shown else {}))

    def _look_for_fault(self, variant: int) -> None:
        """Raises `_Shown`. Memory that the variant does not own holds zeros at first, and then litter."""
        runs = [(index, 0) for index in self._bounds]
        runs += [(index, litter) for litter in LITTER_BYTES for index in list(self._bounds)[:_LITTERED_DRAWS]]
        for index, litter in runs:
            draw = str(PLAN[index]) + f", unowned memory filled with bytes near {litter:#x}" * bool(litter)
            measured = self._ask(draw, Subject.measure, variant, index, litter)
            for name, bound in (self._bounds[index].mutants if variant else self._bounds[index].original).items():
                if (error := measured.errors[name]) > bound:
                    wrong = "wrong result" if name.startswith("result ") else "wrong effect"
                    detail = f"{name} has an error of {error:.1e}, and the bound is {bound:.1e}"
                    raise _Shown("stray read" if litter else wrong, draw, detail)
            if litter and measured.strayed:
                raise _Shown("stray write", draw, "memory outside its tensors changed")

    def _ask(self, draw: str, method: Callable[..., Any], *arguments: Any) -> Any:
        """Raises `_Shown`. A hang must happen twice, since a busy machine can look like one."""
        for _ in range(2):
            subject = self._subject()
            try:
                return subject.call(method, *arguments, seconds=self._hang_s * (2 if self._gpu else 1))
            except ChildFailed as failure:
                self.close()
                if failure.cause != "timeout":
                    raise _Shown("crash", draw, str(failure)[:200]) from failure
        raise _Shown("hang", draw, "it did not return, in two tries")

    def _subject(self) -> Child[Subject]:
        if not self._child:
            candidate, device = self._family.candidate(0), self._family.kernel.device
            self._child = Child(
                lambda channel: Subject(candidate, device, self._extension, self._trials),
                lambda error: Raised(text=f"{type(error).__name__}: {error}"),
                _LIMITS,
                sorted(os.sched_getaffinity(0)),
                gpu=self._gpu,
                confined=True,
            )
            self._child.call(Subject.warm_up)
        return self._child
