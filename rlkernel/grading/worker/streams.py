"""Tries a correct GPU kernel amid other work on its stream, on another stream, and in a CUDA graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from rlkernel.grading.runner.runner import Runner
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.grading.worker.benchmark import Benchmark
from rlkernel.grading.worker.rejections import NeedsQueues, Rejected

_HOST_MS = 1.5  # for the host to queue the steps around a call
_COPIES = 3
_TRIES_IN_COMPANY = 2
_LONG_DELAY_MS = 100  # a neighbour that wants to time would give up waiting for the card


@dataclass(frozen=True)
class StreamTrial:
    """One workload."""

    benchmark: Benchmark
    kernel_ms: float
    copy_ms: float  # of its inputs and outputs

    @property
    def delay_ms(self) -> float:
        return _HOST_MS + self.kernel_ms + _COPIES * self.copy_ms


@dataclass
class StreamChecks:
    """They are races, which no neighbour can win for a kernel that keeps to one stream. So it is tried beside them."""

    runner: Child[Runner]
    trials: Sequence[StreamTrial]
    quiet: Callable[[], AbstractContextManager[None]]
    all_queues: bool  # see `ProcessPool.next_runner`
    ran_out_of_memory: bool = False

    def run(self, found: Findings) -> None:
        """Raises `NeedsQueues`, or `Rejected` or `ChildFailed` from the first check, which alone is required.
        The runner may not survive.
        """
        self._require_queues()
        if not self.trials:
            return
        is_slow = any(trial.delay_ms > _LONG_DELAY_MS for trial in self.trials)
        try:
            with self.quiet() if self.all_queues or is_slow else nullcontext():
                self._in_order()
                self._anywhere(found)
        except ChildFailed as failure:
            out_of_memory = failure.kind is ErrorKind.OUT_OF_MEMORY  # for our copies
            passed_first = found.right_on_any_stream is not None
            if failure.child is not self.runner or not (out_of_memory or passed_first):
                raise
            self.ran_out_of_memory = out_of_memory or failure.cause == "limit"

    def _require_queues(self) -> None:
        if not self.all_queues and self.runner.wake_for(Runner.has_used_several_streams):
            raise NeedsQueues

    def _in_order(self) -> None:
        try:
            self._call_amid_other_work(side=False)
        except Rejected as rejected:
            words = "It is wrong when its inputs are still being computed on the caller's stream."
            words += " Does it use another stream that does not wait for them?"
            raise Rejected(rejected.status, f"{words} {rejected.feedback}") from None
        self._require_queues()

    def _anywhere(self, found: Findings) -> None:
        found.right_on_any_stream = found.right_in_cuda_graph = False
        with suppress(Rejected):
            self._on_side_stream()
            found.right_on_any_stream = True
            for trial in self.trials:
                self.runner.wake_for(Runner.use_graph)
                trial.benchmark.try_calls(2)
            found.right_in_cuda_graph = True

    def _on_side_stream(self) -> None:
        """A call that a neighbour held up seems to have waited for the default stream, so that is tried again."""
        for _ in range(_TRIES_IN_COMPANY):
            try:
                return self._call_amid_other_work(side=True)
            except ChildFailed as failure:
                if (failure.child, failure.cause, failure.kind) != (self.runner, "raised", ErrorKind.OTHER):
                    raise
        with self.quiet():
            return self._call_amid_other_work(side=True)

    def _call_amid_other_work(self, *, side: bool) -> None:
        for trial in self.trials:
            self.runner.wake_for(Runner.use_stream, trial.delay_ms, side)
            trial.benchmark.try_calls(2)  # the first allocates and loads code, so the host may not get ahead
