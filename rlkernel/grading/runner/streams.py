"""Calls a model as programs do that use CUDA streams or graphs. Each call of a wrapper runs the model's work once."""

from collections.abc import Callable
from typing import Any

import torch

from rlkernel.grading.device.calls import settle
from rlkernel.grading.device.failures import LazyResult
from rlkernel.grading.device.values import duplicate, flat, map_tensors, same_bits, tensors
from rlkernel.grading.runner.launches import Activity, Recorder

_CYCLES_PER_MS = 2_000_000  # at 2 GHz; a slower card only waits longer
_BUSY_DELAYS = 4
_BUSY_SYMBOL = "spin_kernel"  # what `_keep_busy` launches
_STAMP_NS = 1000  # by which the times of two streams may be off
_UNJOINED = (
    "forward returned before its result was ready: the caller's stream does not wait for the stream that computes it."
)


class UsesDefaultStream(Exception):
    pass


class _AmidOtherWork:
    """Calls the model amid other work on the current stream, with no wait: the inputs are written after a delay, and
    the result is read at once. So whatever the model does out of that stream's order goes wrong.
    """

    def __init__(self, function: Callable[..., Any], delay_ms: float) -> None:
        self._function, self._delay_ms = function, delay_ms

    def _prepared(self, arguments: Any) -> Callable[[], tuple[Any, Any]]:
        """The call gives what the model returned, and a copy that was taken next on the stream."""
        given = _blank(arguments)
        for tensor in tensors(given):
            _bytes(tensor).zero_()
        torch.cuda.synchronize()

        def call() -> tuple[Any, Any]:
            _keep_busy(self._delay_ms)
            _copy(given, arguments)
            returned = settle(self._function(*given))
            _keep_busy(0)  # marks where the caller's stream goes on
            result = _blank(returned)
            _copy(result, returned)
            _copy(arguments, given)
            return returned, result

        return call


class InOrder(_AmidOtherWork):
    """Reading the result is a race that a short kernel can win, so the card's own records of its work are read too."""

    def __init__(self, function: Callable[..., Any], delay_ms: float, recorder: Recorder) -> None:
        super().__init__(function, delay_ms)
        self._recorder = recorder

    def __call__(self, *arguments: Any) -> Any:
        returned, result = self._prepared(arguments)()
        if leaves_work_running(self._recorder.take()):
            raise LazyResult(_UNJOINED)
        return _confirmed(returned, result)


class OnSideStream(_AmidOtherWork):
    """The first call warms the stream up. In later ones the default stream is kept busy for longer than the call,
    so that any work that the model puts there, or waits for, comes too late.
    """

    def __init__(self, function: Callable[..., Any], delay_ms: float, stream: torch.cuda.Stream) -> None:
        super().__init__(function, delay_ms)
        self._stream, self._warm = stream, False

    def __call__(self, *arguments: Any) -> Any:
        call = self._prepared(arguments)
        _keep_busy(_BUSY_DELAYS * self._delay_ms * self._warm)
        free = torch.cuda.current_stream().record_event()
        with torch.cuda.stream(self._stream):
            returned, result = call()
        self._stream.synchronize()
        if self._warm and free.query():
            raise UsesDefaultStream
        self._warm = True
        return _confirmed(returned, result)


class Replayed:
    """Captures the first call as a CUDA graph, and replays that for each call."""

    def __init__(self, function: Callable[..., Any], stream: torch.cuda.Stream) -> None:
        self._function, self._stream = function, stream
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._graph is None:
            self._graph, self._given = torch.cuda.CUDAGraph(), duplicate(arguments)
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._graph.capture_begin()
                self._result = self._function(*self._given)
                self._graph.capture_end()
        _copy(self._given, arguments)
        self._graph.replay()
        _copy(arguments, self._given)
        return self._result


def leaves_work_running(recorded: list[Activity]) -> bool:
    """Whether another stream was still at work when the caller's reached the mark after the call."""
    marks = (one for one in recorded if _BUSY_SYMBOL in one.symbol)
    mark = max(marks, key=lambda one: one.order, default=None)
    if not (mark and mark.start_ns):  # CUPTI gives zeros where it had no room for the times
        return False
    return any(one.stream != mark.stream and one.end_ns > mark.start_ns + _STAMP_NS for one in recorded)


def _confirmed(returned: Any, result: Any) -> Any:
    torch.cuda.synchronize()
    if not all(map(same_bits, tensors(result), tensors(returned))):
        raise LazyResult(_UNJOINED)
    return result


def _keep_busy(ms: float) -> None:
    torch.cuda._sleep(int(ms * _CYCLES_PER_MS))


def _blank(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.new_empty_strided(tensor.shape, tensor.stride()), value)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor.detach()).view(torch.uint8)


def _copy(targets: Any, sources: Any) -> None:
    """By a kernel. Streams may share a queue for plain copies, which would put a model's own copies in order."""
    for target, source in zip(tensors(targets), tensors(sources), strict=True):
        torch.bitwise_or(_bytes(source), 0, out=_bytes(target))
