"""Tries a correct GPU kernel amid other work on its stream, on another stream, and in a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from rlkernel.grading.runner.runner import Runner
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import Child, ChildFailed
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.grading.worker.benchmark import Benchmark
from rlkernel.grading.worker.rejections import Rejected

_HOST_MS = 1.5  # for the host to queue the steps around a call
_COPIES = 3
Quiet = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class StreamTrial:
    """One workload."""

    benchmark: Benchmark
    kernel_ms: float
    copy_ms: float  # of its inputs and outputs

    @property
    def delay_ms(self) -> float:
        return _HOST_MS + self.kernel_ms + _COPIES * self.copy_ms


def try_streams(runner: Child[Runner], trials: Sequence[StreamTrial], found: Findings, quiet: Quiet) -> None:
    """Only the first is required of a kernel, and raises `Rejected` or `ChildFailed`. The runner may not survive.

    They run beside the neighbours. Where those could have decided a race, the trial is repeated within `quiet`.
    """
    try:
        _call_amid_other_work(runner, trials, side=False)
        if runner.wake_for(Runner.has_used_several_streams):
            with quiet():
                _call_amid_other_work(runner, trials, side=False)
    except Rejected as rejected:
        words = (
            "It is wrong when its inputs are still being computed on the caller's stream. Does it use another stream"
        )
        raise Rejected(rejected.status, f"{words} that does not wait for them? {rejected.feedback}") from None
    except ChildFailed as failure:
        if failure.child is runner and failure.kind is ErrorKind.OUT_OF_MEMORY:  # for our copies
            return
        raise
    found.right_on_any_stream = found.right_in_cuda_graph = False
    with _optional(runner):
        try:
            _call_amid_other_work(runner, trials, side=True)
        except ChildFailed as failure:  # a call that a neighbour held up seems to have waited for the default stream
            if failure.child is not runner or failure.cause != "raised":
                raise
            with quiet():
                _call_amid_other_work(runner, trials, side=True)
        found.right_on_any_stream = True
        for trial in trials:
            runner.wake_for(Runner.use_graph)
            trial.benchmark.try_calls(2)
        found.right_in_cuda_graph = True


def _call_amid_other_work(runner: Child[Runner], trials: Sequence[StreamTrial], *, side: bool) -> None:
    for trial in trials:
        runner.wake_for(Runner.use_stream, trial.delay_ms, side)
        trial.benchmark.try_calls(2)  # the first allocates and loads code, so the host may not get ahead


@contextmanager
def _optional(runner: Child[Runner]) -> Iterator[None]:
    try:
        yield
    except Rejected:
        pass
    except ChildFailed as failure:
        if failure.child is not runner:
            raise
