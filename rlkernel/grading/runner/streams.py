"""Calls a model as programs do that use CUDA streams or graphs. Each call of a wrapper runs the model's work once."""

from collections.abc import Callable
from typing import Any

import torch

from rlkernel.grading.device.calls import settle
from rlkernel.grading.device.failures import LazyResult
from rlkernel.grading.device.values import duplicate, flat, same_bits, tensors

_CYCLES_PER_MS = 2_000_000  # at 2 GHz; a slower card only waits longer
_BUSY_DELAYS = 4


class UsesDefaultStream(Exception):
    pass


class InOrder:
    """Calls the model amid other work on the current stream, with no wait: the inputs are written after a delay, and
    the result is read at once. So whatever the model does out of that stream's order goes wrong.
    """

    def __init__(self, function: Callable[..., Any], delay_ms: float) -> None:
        self._function, self._delay_ms = function, delay_ms

    def __call__(self, *arguments: Any) -> Any:
        call = self.prepared(arguments)
        return self.confirmed(*call())

    def prepared(self, arguments: Any) -> Callable[[], tuple[Any, Any]]:
        """The call gives what the model returned, and a copy that was taken next on the stream."""
        given = duplicate(arguments)
        for tensor in tensors(given):
            flat(tensor).view(torch.uint8).zero_()
        torch.cuda.synchronize()

        def call() -> tuple[Any, Any]:
            _keep_busy(self._delay_ms)
            _copy(given, arguments)
            returned = settle(self._function(*given))
            result = duplicate(returned)
            _copy(arguments, given)
            return returned, result

        return call

    def confirmed(self, returned: Any, result: Any) -> Any:
        torch.cuda.synchronize()
        if not all(map(same_bits, tensors(result), tensors(returned))):
            raise LazyResult(
                "forward returned before its result was ready: the caller's stream does not wait for the stream that "
                "computes it."
            )
        return result


class OnSideStream(InOrder):
    """The first call warms the stream up. In later ones the default stream is kept busy for longer than the call,
    so that any work that the model puts there, or waits for, comes too late.
    """

    def __init__(self, function: Callable[..., Any], delay_ms: float, stream: torch.cuda.Stream) -> None:
        super().__init__(function, delay_ms)
        self._stream, self._warm = stream, False

    def __call__(self, *arguments: Any) -> Any:
        call = self.prepared(arguments)
        _keep_busy(_BUSY_DELAYS * self._delay_ms * self._warm)
        free = torch.cuda.current_stream().record_event()
        with torch.cuda.stream(self._stream):
            returned, result = call()
        self._stream.synchronize()
        if self._warm and free.query():
            raise UsesDefaultStream
        self._warm = True
        return self.confirmed(returned, result)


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


def _keep_busy(ms: float) -> None:
    torch.cuda._sleep(int(ms * _CYCLES_PER_MS))


def _copy(targets: Any, sources: Any) -> None:
    for target, source in zip(tensors(targets), tensors(sources), strict=True):
        flat(target).copy_(flat(source))
