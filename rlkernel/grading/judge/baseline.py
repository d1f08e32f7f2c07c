"""The judge's part in timing: it draws each batch, times the baseline on it, and checks the kernel's results."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlkernel.grading.device.calls import timed_calls
from rlkernel.grading.device.devices import MAX_CALLS
from rlkernel.grading.device.failures import BadProblem, NotCompilable, describe
from rlkernel.grading.device.shared_buffer import SharedBuffer
from rlkernel.grading.device.values import duplicate, tensors
from rlkernel.grading.judge import numerics
from rlkernel.grading.judge.checker import read_untrusted
from rlkernel.grading.judge.expectation import Expectation, Target, labels_of, outline_of
from rlkernel.grading.judge.inputs import Values
from rlkernel.grading.judge.numerics import EXACT
from rlkernel.grading.judge.problem import LoadedProblem
from rlkernel.grading.judge.script import Script
from rlkernel.grading.judge.truth import History
from rlkernel.grading.judge.workloads import MAX_WORKLOADS
from rlkernel.grading.messages import BaselineBatch, Description, Workload

_CHECKED_CALLS = 4  # of each timed batch
_HARD_REDRAWS = 3


@dataclass(frozen=True)
class TimedCall:
    values: Values
    inputs: list[Any]  # as they were before any call
    described: Description  # in the private buffer, and once revealed in the shared one


@dataclass(frozen=True)
class TimedBatch:
    workload: Workload
    calls: list[TimedCall]


class BaselineTimer:
    """Its private buffer is laid out like the shared one."""

    def __init__(self, problem: LoadedProblem, script: Script) -> None:
        self._problem, self._script, self._device = problem, script, problem.device
        self._private: SharedBuffer | None = None
        self._written: list[list[Tensor]] = []  # for each call of the collected batch, the inputs that the kernel wrote
        self._earlier: list[TimedCall] = []  # the calls since the restart, if the model remembers
        self._model, self._functions = problem.changed, dict[bool, Callable[..., Any]]()
        self.restart()

    def restart(self) -> None:
        """From the state in which a kernel's model is after a load."""
        if self._problem.stateful:
            self._model, self._functions, self._earlier = self._problem.copy_of(self._problem.changed), {}, []

    def close(self) -> None:
        if private := self._private:
            self._private, self._written, self._earlier = None, [], []
            private.close()

    def function(self, compiled: bool) -> Callable[..., Any]:
        if compiled not in self._functions:
            forward = None
            if compiled:
                forward = torch.compile(self._model, dynamic=False)
                torch._dynamo.config.recompile_limit = 2 * MAX_WORKLOADS
            self._functions[compiled] = self._problem.function_of(self._model, forward)
        return self._functions[compiled]

    def calibrated(self, workload: Workload, life: int | None) -> Workload:
        """Warms the baseline up, and sets the size of a batch. Raises `NotCompilable`."""
        self.restart()
        try:
            for _ in range(2):
                (rough_ms,), (result,) = self.time(self.stage(workload, [workload.timed_kind]))
        except BadProblem as error:
            if not workload.compiled:
                raise
            self._require_compiler()
            raise NotCompilable(f"Under torch.compile, the reference {error}") from None
        finally:
            self.close()
        device = self._device
        slots = min(MAX_CALLS, device.batch_ms // max(rough_ms, 1e-3), device.batch_bytes // workload.slot_bytes)
        slots = max(1, int(min(slots, life - 1 if life else slots)))  # a new model first gets one untimed call
        return workload.model_copy(update={"slots": slots, "result": result})

    def stage(self, workload: Workload, kinds: list[str]) -> TimedBatch:
        """Draws the inputs of a timed batch, where the runner cannot see them yet."""
        if self._private and self._private.size < workload.buffer_bytes:
            earlier = self._earlier
            self.close()
            self._earlier = earlier
        self._private = private = self._private or SharedBuffer(self._device, workload.buffer_bytes)
        private.classes, calls, effects = vars(self._problem.program), [], self._problem.effects
        for slot, kind in enumerate(kinds):
            values, drawn = self._draw(workload, kind)
            described = private.write(drawn, slot * workload.input_bytes, (slot + 1) * workload.input_bytes)
            outlives = effects.inputs or effects.remembers
            calls.append(TimedCall(values, drawn if outlives else private.read(described), described))
            del drawn
        self._device.drain()
        self._device.leave_free(workload.slot_bytes)
        return TimedBatch(workload, calls)

    def reveal(self, batch: TimedBatch, shared: SharedBuffer) -> None:
        assert self._private
        end = len(batch.calls) * batch.workload.input_bytes
        shared.bytes(0, end).copy_(self._private.bytes(0, end))
        self._device.drain()

    def collect(self, batch: TimedBatch, shared: SharedBuffer) -> None:
        """Takes the batch's results out of the runner's reach. The clock stops when this returns."""
        assert self._private
        regions, written = batch.workload.regions(len(batch.calls)), self._problem.effects.inputs
        self._private.bytes(regions[0][0], regions[-1][1]).copy_(shared.bytes(regions[0][0], regions[-1][1]))
        self._written = [[tensors(shared.read(call.described))[i].clone() for i in written] for call in batch.calls]
        self._device.drain()

    def time(self, batch: TimedBatch) -> tuple[list[float], list[Description]]:
        assert self._private
        inputs, workload = [self._private.read(call.described) for call in batch.calls], batch.workload
        if not self._device.architecture:  # a runner's inputs were just written, and so lie in the shared cache
            self._private.bytes(0, len(inputs) * workload.input_bytes).add_(0)
        with self._problem.running():
            function, regions = self.function(workload.compiled), workload.regions(len(inputs))
            return timed_calls(function, inputs, self._private, regions, self._problem.effects)

    def answer(self, batch: TimedBatch, results: list[Description]) -> BaselineBatch:
        """Times the baseline on the batch's inputs, and checks some of the collected results, chosen now."""
        assert self._private
        slots = random.SystemRandom().sample(range(len(results)), min(len(results), _CHECKED_CALLS))
        chosen = {slot: duplicate(read_untrusted(self._private, results[slot])) for slot in slots}
        start = time.thread_time()
        times, answers = self.time(batch)
        overhead_ms = (time.thread_time() - start) * 1e3 - sum(times)
        faults = (self._fault(batch, slot, result, answers[slot]) for slot, result in chosen.items())
        fault = next(filter(None, faults), None)
        self._earlier += batch.calls if self._problem.effects.remembers else []
        return BaselineBatch(times_ms=times, overhead_ms=overhead_ms, fault=fault)

    def state_fault(self, workload: Workload, state: list[Tensor | None]) -> str | None:
        """Compares a kernel's running averages with the baseline's, after the same calls."""
        facts, names = self._script.at(workload.sizes), self._problem.effects.state
        expected = numerics.as_outputs(self._problem.written_state(self._model), self._device.place)
        state = numerics.written_outputs(state, self._device.place)
        for index, name, got, answer in zip(range(-len(names), 0), names, state, expected, strict=True):
            if got is not None and numerics.is_finite(answer):
                scale = max(numerics.magnitude(answer), facts.scales[index])
                bound = max((bounds[index] for bounds in facts.bounds.values()), key=lambda one: one.rms).times(2, 2)
                if fault := Target(f"`{name}`", answer, scale, bound).check(got).fault:
                    return fault
        return None

    def _draw(self, workload: Workload, kind: str) -> tuple[Values, list[Any]]:
        """A kernel is never given hard values on which the reference fails, as a factorisation may now and then."""
        problem, facts = self._problem, self._script.at(workload.sizes)
        for values in [facts.values[kind]] * (_HARD_REDRAWS if facts.values[kind].kind.hard else 0):
            with suppress(BadProblem):
                drawn = problem.draw_within(workload.input_bytes, values)
                problem.call(problem.spare(problem.changed), drawn)
                return values, drawn
        values = facts.values[workload.timed_kind]
        return values, problem.draw_within(workload.input_bytes, values)

    def _fault(self, batch: TimedBatch, slot: int, result: Any, answer: Description) -> str | None:
        """Agreeing with the baseline is enough, and cheap. Only a disagreement needs the truth."""
        call, written, place = batch.calls[slot], self._written[slot], self._device.place
        baseline = self._as_expectation(call, answer)
        if baseline.accepts(result, written, place):
            return None
        try:
            history, solver = History(self._problem.changed), self._script.at(batch.workload.sizes).solver
            for before in [*self._earlier, *batch.calls[:slot]] if self._problem.effects.remembers else ():
                _, history = solver.solve(history, before.inputs, before.values)
            fault = solver.solve(history, call.inputs, call.values)[0].compare(result, written, place).fault
        except BadProblem:
            return None
        except torch.OutOfMemoryError:  # two outputs that are each within a bound are within two of each other
            checked = baseline.compare(result, written, place)
            fault = checked.fault if checked.usage > 2 and not call.values.kind.hard else None
        return fault and f"On {call.values.words}: {fault}"

    def _as_expectation(self, call: TimedCall, described: Description) -> Expectation:
        assert self._private
        answer, given, written = (
            self._private.read(described),
            self._private.read(call.described),
            self._problem.effects.inputs,
        )
        outputs = numerics.as_outputs([answer, [tensors(given)[index] for index in written]], self._device.place)
        labels = labels_of(answer, bool(self._problem.gradients)) + [f"`{name}`" for name in written.values()]
        bounds = self._script.at(dict(call.values.sizes)).bounds[call.values.kind.name]
        targets = [
            Target.of(label, output, bound if output.is_floating_point() else EXACT)
            for label, output, bound in zip(labels, outputs, bounds, strict=False)
        ]
        return Expectation([], outline_of(answer), [], targets, bool(self._problem.gradients))

    def _require_compiler(self) -> None:
        """Raises a plain error, which is not blamed on the problem, if torch.compile cannot compile anything here."""
        try:
            torch.compile(lambda x: x.sin() + 1)(torch.ones(64, device=self._device.place))
        except Exception as error:
            raise RuntimeError(f"torch.compile does not work on this machine: {describe(error)}") from None
