"""Records a process's GPU work through CUPTI, which starts far faster than torch's profiler."""

import ctypes
import math
import struct
from collections import defaultdict
from ctypes import POINTER, byref, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from rlkernel.grading.device import driver
from rlkernel.grading.device.failures import ProfilerFailed
from rlkernel.grading.messages import Launch

_KINDS = _COPY, _FILL, _CONCURRENT_KERNEL = 1, 2, 10
_BUFFER_BYTES = 1 << 20
_MAX_KERNELS = 200
# The leading fields of CUpti_ActivityKernel, the same from version 4 on: registers, start, end, stream, grid,
# block, static and dynamic shared memory, local memory, correlation, name.
_KERNEL = struct.Struct("=6xH8xQQ16xI3i3i2iI4xI8xQ")
_TRANSFER = struct.Struct("=16xQQ8xII")  # of CUpti_ActivityMemcpy and Memset: start, end, stream, correlation

_Request = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Complete = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


@dataclass(frozen=True)
class Activity:
    """One launch, copy or fill."""

    start_ns: int
    end_ns: int
    stream: int
    order: int  # in which the host asked for it
    symbol: str = ""  # a launch's, as are the rest
    registers: int = 0
    local_bytes: int = 0
    shared_bytes: int = 0
    blocks: int = 0
    threads: int = 0


class Recorder:
    """A process can have one, and must keep it, as CUPTI holds its callbacks. It slows every later launch, so it comes
    after timing.
    """

    def __init__(self) -> None:
        try:
            self._cupti = ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")
        except OSError as error:
            raise ProfilerFailed(str(error)) from error
        self._buffers: dict[int, Any] = {}
        self._recorded: list[Activity] = []
        self.streams: set[int] = set()  # of all that has been taken
        self._callbacks = _Request(self._give_buffer), _Complete(self._read_buffer)
        code = self._cupti.cuptiActivityRegisterCallbacks(*self._callbacks)
        if code := code or max(map(self._cupti.cuptiActivityEnable, _KINDS)):
            raise ProfilerFailed(f"CUPTI error {code}")

    def take(self) -> list[Activity]:
        """Waits for the device, and gives what has run since the last look."""
        driver.synchronize()
        self._cupti.cuptiActivityFlushAll(1)
        recorded, self._recorded = self._recorded, []
        self.streams.update(activity.stream for activity in recorded)
        return recorded

    def stop(self) -> None:
        for kind in _KINDS:
            self._cupti.cuptiActivityDisable(kind)

    def _give_buffer(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0
        self._buffers[ctypes.addressof(buffer)] = buffer

    def _read_buffer(self, context: int, stream: int, address: int, size: int, valid: int) -> None:
        record = c_void_p()
        while not self._cupti.cuptiActivityGetNextRecord(c_void_p(address), c_size_t(valid), byref(record)):
            kind = c_uint32.from_address(record.value or 0).value
            if kind == _CONCURRENT_KERNEL:
                self._recorded.append(_launch_in(ctypes.string_at(record, _KERNEL.size)))
            elif kind in (_COPY, _FILL):
                self._recorded.append(Activity(*_TRANSFER.unpack(ctypes.string_at(record, _TRANSFER.size))))
        del self._buffers[address]


def _launch_in(record: bytes) -> Activity:
    registers, start, end, stream, *sizes, static, dynamic, local, order, name = _KERNEL.unpack(record)
    symbol = ctypes.string_at(name).decode(errors="replace")
    blocks, threads = math.prod(sizes[:3]), math.prod(sizes[3:])
    return Activity(start, end, stream, order, symbol, registers, local, static + dynamic, blocks, threads)


def launches_in(recorded: list[Activity]) -> list[Launch]:
    """Slowest first."""
    by_symbol = defaultdict(list)
    for activity in recorded:
        if activity.symbol:
            by_symbol[activity.symbol].append(activity)
    return sorted(map(_summarise, by_symbol.values()), key=lambda launch: -launch.ms)[:_MAX_KERNELS]


def _summarise(alike: list[Activity]) -> Launch:
    slowest = max(alike, key=lambda one: one.end_ns - one.start_ns)
    name = slowest.symbol
    if name.startswith("_Z"):  # a plain name can pass for a mangled type: "rs" is "short restrict"
        name = torch._C._demangle(name).replace("(anonymous namespace)::", "")
    return Launch(
        symbol=slowest.symbol,
        name=name.removeprefix("void ").partition("(")[0][:80],
        count=len(alike),
        ms=sum(max(0, one.end_ns - one.start_ns) for one in alike) / 1e6,
        registers=slowest.registers,
        local_bytes=slowest.local_bytes,
        shared_bytes=slowest.shared_bytes,
        blocks=slowest.blocks,
        threads=slowest.threads,
    )
