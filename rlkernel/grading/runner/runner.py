"""The runner's side of a grading run. The device worker calls the public methods."""

import gc
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkernel.grading.build.intercept import intercept
from rlkernel.grading.device import official, programs
from rlkernel.grading.device.calls import own_inputs, quick_ms, settle, timed_calls
from rlkernel.grading.device.devices import open_device
from rlkernel.grading.device.failures import CompileFailed
from rlkernel.grading.device.gradients import forward_result, with_gradients
from rlkernel.grading.device.layouts import layouts_of
from rlkernel.grading.device.memory import peak_bytes
from rlkernel.grading.device.shared_buffer import SharedBuffer, packed_bytes
from rlkernel.grading.device.values import map_tensors, tensors
from rlkernel.grading.device.weights import checkpoint, match_weights, signatures, state_of
from rlkernel.grading.languages import languages_in
from rlkernel.grading.messages import (
    Called,
    Count,
    Description,
    Extension,
    KernelBatch,
    Launch,
    Milliseconds,
    Plan,
    Watch,
    Workload,
)
from rlkernel.grading.runner.audit import Audit
from rlkernel.grading.runner.extensions import Extensions
from rlkernel.grading.runner.guards import Guards
from rlkernel.grading.runner.launches import Recorder, launches_in
from rlkernel.grading.runner.streams import InOrder, OnSideStream, Replayed
from rlkernel.grading.runner.tracer import Tracer
from rlkernel.grading.sandbox.calls import SharedMemory
from rlkernel.grading.sandbox.channel import Channel

_HELD_BYTES = 1 << 30
_LATE_SECONDS, _LATE_LOOKS = 0.3, 20


class Runner:
    """Made before its candidate is known, so that opening the device costs a grading run nothing."""

    def __init__(self, gpu: bool, channel: Channel) -> None:
        self._device, self._channel = open_device(gpu), channel
        self._tracer: Tracer | None = None
        self._traced_shapes: list[torch.Size] | None = None
        self._described: list[Description] | None = None
        self._audit = Audit(self._device.memory_bytes())
        self._guards = Guards(self._device)
        programs.disable_functional_dropout()
        warm = torch.ones(1024, device=self._device.place)  # loads the GPU code that every grading run needs
        with Tracer(self._device, self._guards, nn.Identity(), warm, None) as tracer:
            torch.empty_like(warm).copy_(warm)
        tracer.report(warm)
        self._guards.overrun()

    def attach(self, plan: Plan, memory: SharedMemory) -> None:
        self._plan = plan
        self._buffer = SharedBuffer(self._device, memory.size, memory.descriptor)
        programs.reset_settings(self._plan.precision)

    def rehearse(self, workload: Workload | None) -> None:
        """Stands in a model that does nothing, to show what the grader's own steps cost. None ends that."""
        result = map_tensors(torch.empty_like, self._buffer.read(workload.result)) if workload else None
        self._function: Callable[..., Any] = lambda *inputs: result
        self._described = None
        self._device.trim()

    def load(self, problem: str, kernel: str, builds: dict[str, Extension]) -> None:
        self._first_threads = _threads()
        intercept(Extensions(builds, self._channel).provide)
        for language in languages_in(kernel, gpu=bool(self._device.architecture)):
            language.prepare_runner(partial(quick_ms, self._device))
        self._problem = programs.load_program(problem, "problem")
        self._buffer.classes = vars(self._problem)
        del sys.modules["problem"]  # a user's program has no such module for the kernel to import
        programs.reset_settings(self._plan.precision, torch.get_default_dtype())
        programs.seed_everything(self._plan.seed)
        self._program = programs.load_program(kernel, "kernel")
        if not hasattr(self._program, "ModelNew"):
            raise CompileFailed("the file does not define ModelNew")
        self.construct()

    def construct(self) -> None:
        plan = self._plan
        dtype = programs.HALF_DTYPES[plan.precision] if plan.cast else None
        self._model = programs.construct(self._program.ModelNew, self._problem, plan.seed, self._device.place, dtype)
        if plan.mode == "eval":
            self._model.eval()
        saved = checkpoint(self._model)
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        held = sorted(saved, key=lambda name: name not in parameters)
        self._names = match_weights(plan.signatures, signatures(saved, held))  # the reference's, to the model's
        self._audit.note_weights(self._model, [])
        self._bind()

    def load_weights(self, values: Description, in_place: bool) -> list[str]:
        """By `load_state_dict`, or as an optimiser does. Names the weights that have no counterpart in the model."""
        given, saved = self._buffer.read(values), checkpoint(self._model)
        unmatched = [one.name for one in self._plan.signatures if one.name not in self._names]
        # The reference's own names are there too, for a hook that converts them.
        state = {n: t for n, t in given.items() if n in unmatched or n not in saved or saved[n].shape == t.shape}
        for ours, theirs in self._names.items():
            if ours in given:
                state[theirs] = given[ours].reshape(saved[theirs].shape)
        try:
            if in_place and not unmatched:
                for name in state.keys() & saved.keys():
                    saved[name].copy_(state[name])
            else:
                self._model.load_state_dict(map_tensors(torch.clone, state), strict=False)
        except RuntimeError:
            if not any(name in saved for name in unmatched):  # those have another shape, which the checks will show
                raise
        self._bind()
        self._audit.note_weights(self._model, (state.keys() & saved.keys()) - self._written_names())
        self._device.drain()
        return [
            f"{name} {list(given[name].shape)}"
            for name in unmatched
            if name in given and name not in self._plan.effects.state
        ]

    def call(self, inputs: Description, in_place: bool, watch: Watch) -> Called:
        (shared,), plan, self._returned = self._arguments_for([inputs], in_place), self._plan, None
        arguments, copy_back = own_inputs(shared, plan.effects, every=True)
        same_size = self._tracer if self._traced_shapes == (shapes := [t.shape for t in tensors(shared)]) else None
        tracer = Tracer(self._device, self._guards, self._model, arguments, same_size) if watch == "trace" else None
        with tracer or (self._guards if watch else nullcontext()):
            returned = self._function(*arguments)
        result = settle(returned)
        copy_back()
        self._device.drain()
        if strays := {str(t.device) for t in tensors(result) if t.device != self._device.place and t.numel() > 1}:
            raise ValueError(f"forward returned a tensor on {strays.pop()}, and its inputs are on {self._device.place}")
        called, trace = self._describe(result), None
        if tracer:
            written = [tensors(arguments)[index] for index in plan.effects.inputs]
            trace = tracer.report([result if tensors(result) else self._state(), result, written])
            self._tracer, self._traced_shapes = tracer, shapes
        layouts = layouts_of(returned, arguments, self._model, self._written_names())
        outputs = enumerate(zip(tensors(returned), layouts, strict=True))
        self._audit.hold(
            [t for i, (t, lies) in outputs if not (lies.inputs or lies.weights or i in plan.effects.results)]
        )
        layouts = layouts[: len(tensors(forward_result(returned, plan.gradients)))]
        self._returned = result if packed_bytes(result) <= _HELD_BYTES else None
        del result, returned, outputs
        overrun = self._guards.overrun() if watch else None
        self._device.drain()
        self._device.trim()
        return called.model_copy(update={"layouts": layouts, "trace": trace, "overrun": overrun})

    def look_again(self) -> Called | None:
        """The last call's result, once any thread that was still writing it has had time to finish."""
        for _ in range(_LATE_LOOKS):  # counted, as this process may be stopped meanwhile for a neighbour's timing
            time.sleep(_LATE_SECONDS / _LATE_LOOKS)
            if _threads() <= self._first_threads:
                break
        self._device.drain()
        return None if self._returned is None else self._describe(self._returned)

    def offer_state(self) -> Description:
        return self._describe(None).state

    def audit(self) -> str | None:
        """What the calls so far have changed that they should not have."""
        if (shape := self._guards.overrun()) is not None:
            return f"forward wrote past the end of a tensor of shape {shape}."
        return self._audit.fault(self._model)

    def batch(self, workload: Workload, inputs: list[Description]) -> KernelBatch:
        arguments, regions = self._arguments_for(inputs, in_place=True), workload.regions(len(inputs))
        times_ms, results = timed_calls(self._function, arguments, self._buffer, regions, self._plan.effects)
        return KernelBatch(times_ms=times_ms, results=results)

    def time_official(self, inputs: Description, calls: int, seconds: float) -> list[Milliseconds]:
        times = official.official_times(self._function, self._buffer.read(inputs), self._device, calls, seconds)
        self._device.trim()
        return times

    def peak_bytes(self, inputs: Description) -> Count:
        arguments = self._buffer.read(inputs)
        return peak_bytes(lambda: self._function(*arguments), self._device)

    def launches(self, inputs: Description) -> list[Launch]:
        self._recorder = Recorder()
        settle(self._function(*self._buffer.read(inputs)))
        self._device.drain()
        return launches_in(self._recorder.take())

    def use_stream(self, delay_ms: float, side: bool) -> None:
        """For the batches that follow, which come after `launches`. `delay_ms` is well over the time of a call."""
        self._bind()
        if side:
            self._recorder.stop()
            self._function = OnSideStream(self._function, delay_ms, self._stream)
        else:
            self._function = InOrder(self._function, delay_ms, self._recorder)

    def has_used_several_streams(self) -> bool:
        """Since `launches`."""
        return len(self._recorder.streams) > 1

    def use_graph(self) -> None:
        """For the batches that follow, which must be of one size."""
        self._bind()
        self._function = Replayed(self._function, self._stream)

    def try_profiler(self) -> None:
        self._recorder = Recorder()

    def spin(self, inputs: Description, seconds: float) -> None:
        """Calls the model over and over, while the device worker samples where the time goes."""
        gc.disable()
        arguments, end, calls = self._buffer.read(inputs), time.monotonic() + seconds, 1
        while time.monotonic() < end and calls != self._plan.life:
            settle(self._function(*arguments))
            calls += 1

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _bind(self) -> None:
        remembers = self._plan.effects.remembers
        self._function = with_gradients(
            self._model, self._model, self._plan.gradients, self._names, remembers=remembers
        )

    def _written_names(self) -> set[str]:
        return {self._names.get(name, name) for name in self._plan.effects.state}

    def _arguments_for(self, inputs: list[Description], in_place: bool) -> list[Any]:
        """`in_place` passes the same tensors as last time, marked as a caller's own `copy_` would mark them."""
        if in_place and inputs == self._described:
            torch.autograd.graph.increment_version(self._tensors)
        else:
            self._described, self._arguments = inputs, [self._buffer.read(description) for description in inputs]
            self._tensors: list[Tensor] = tensors(self._arguments)
        return self._arguments

    def _state(self) -> list[Tensor | None]:
        state = state_of(self._model) if self._plan.effects.state else {}
        return [state.get(self._names.get(name, name)) for name in self._plan.effects.state]

    def _describe(self, result: Any) -> Called:
        description = self._buffer.write(result, *self._plan.result_region)
        state = self._buffer.write(self._state(), *self._plan.state_region) if self._plan.effects.state else None
        self._device.drain()
        return Called(result=description, state=state)


def _threads() -> int:
    return len(os.listdir("/proc/self/task"))  # noqa: PTH208
