"""The CUDA driver calls that torch does not expose."""

import ctypes
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch

from rlkernel.grading.machine import MIN_DRIVER

_OUT_OF_MEMORY = 2
_PINNED, _POSIX_DESCRIPTOR, _ON_DEVICE, _READ_WRITE = 1, 1, 1, 3
_PERSISTING_L2_LIMIT = 6
_UNTIMED = 2
GRANULE_BYTES = 2 << 20


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "location_id")),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}")
    runtime.cudaGetErrorString.restype = c_char_p
    return runtime


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(code, byref(text))
        kind = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA error: {(text.value or b'unknown').decode()} (in {name})")


def raise_launch_error() -> None:
    """A launch that CUDA refused leaves its error here, and nowhere else."""
    if code := _runtime().cudaGetLastError():
        raise RuntimeError(f"CUDA error: {_runtime().cudaGetErrorString(code).decode()} (a launch failed)")


def synchronize() -> None:
    """Waits for every stream, whatever a kernel has done to `torch.cuda.synchronize`."""
    _call("cuCtxSynchronize")


def create_memory(size: int) -> int:
    """A descriptor for a new allocation. Unlike an IPC handle, it exposes nothing else, and needs no /dev/shm."""
    handle, descriptor = c_uint64(), c_int()
    properties = _AllocationProperties(_PINNED, _POSIX_DESCRIPTOR, _ON_DEVICE, 0)
    _call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), c_uint64(0))
    try:
        _call("cuMemExportToShareableHandle", byref(descriptor), handle, _POSIX_DESCRIPTOR, c_uint64(0))
    finally:
        _call("cuMemRelease", handle)
    return descriptor.value


def map_memory(descriptor: int, size: int) -> int:
    handle, address = c_uint64(), c_uint64()
    _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _POSIX_DESCRIPTOR)
    _call("cuMemAddressReserve", byref(address), c_size_t(size), c_size_t(0), c_uint64(0), c_uint64(0))
    _call("cuMemMap", address, c_size_t(size), c_size_t(0), handle, c_uint64(0))
    _call("cuMemRelease", handle)
    _call("cuMemSetAccess", address, c_size_t(size), (c_int * 3)(_ON_DEVICE, 0, _READ_WRITE), c_size_t(1))
    return address.value


def unmap_memory(address: int, size: int) -> None:
    _call("cuMemUnmap", c_uint64(address), c_size_t(size))
    _call("cuMemAddressFree", c_uint64(address), c_size_t(size))


def unpin_l2() -> None:
    """Frees whatever was set to persist in L2, which a flush would not evict."""
    size = c_size_t()
    _call("cuCtxGetLimit", byref(size), _PERSISTING_L2_LIMIT)
    if size.value:
        synchronize()
        _call("cuCtxResetPersistingL2Cache")
        _call("cuCtxSetLimit", _PERSISTING_L2_LIMIT, c_size_t(0))


class Interval:
    """Two events that bracket the work of every stream in the context."""

    def __init__(self) -> None:
        if not hasattr(_library(), "cuCtxRecordEvent"):
            raise RuntimeError(f"timing needs NVIDIA driver {MIN_DRIVER} or later")
        self._context, self._start, self._drained, self._end = c_void_p(), c_void_p(), c_void_p(), c_void_p()
        _call("cuCtxGetCurrent", byref(self._context))
        for event, flags in ((self._start, 0), (self._drained, _UNTIMED), (self._end, 0)):
            _call("cuEventCreate", byref(event), flags)

    def start(self) -> None:
        _call("cuEventRecord", self._start, None)
        _call("cuCtxWaitEvent", self._context, self._start)

    def stop(self) -> None:
        _call("cuCtxRecordEvent", self._context, self._drained)
        _call("cuStreamWaitEvent", None, self._drained, 0)
        _call("cuEventRecord", self._end, None)

    def elapsed_ms(self) -> float:
        elapsed = c_float()
        _call("cuEventElapsedTime", byref(elapsed), self._start, self._end)
        return elapsed.value
