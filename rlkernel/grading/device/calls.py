"""Calls a model on the clock. Baseline and kernel both go through here."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rlkernel.grading.device.devices import MAX_CALLS, Device
from rlkernel.grading.device.failures import LazyResult, Unportable
from rlkernel.grading.device.shared_buffer import SharedBuffer
from rlkernel.grading.device.values import duplicate, flat, map_tensors, span, tensors
from rlkernel.grading.messages import Description, Effects, Region

_QUICK_ROUNDS, _QUICK_MS = 3, 4.0


def settle(result: Any) -> Any:
    """Does now whatever a view has put off, so that it is part of the call's time."""

    def dense(tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise LazyResult(f"forward returned a {type(tensor).__name__}; it must return plain, computed tensors")
        if tensor.layout != torch.strided:
            raise Unportable(f"the result has the layout {tensor.layout}; only dense tensors can be compared")
        if tensor.is_neg() or tensor.is_conj():
            tensor = tensor.resolve_neg().resolve_conj()
        if tensor.is_contiguous() or span(tensor.shape, tensor.stride()) == tensor.numel():
            return tensor
        return tensor.contiguous()

    return map_tensors(dense, result)


def own_inputs(inputs: Any, effects: Effects, *, every: bool = False) -> tuple[Any, Callable[[], None]]:
    """A model that remembers may keep its inputs, so it gets copies. The function copies back those that
    the reference writes to, or `every` one.
    """
    if not effects.remembers:
        return inputs, lambda: None
    given = duplicate(inputs)

    def copy_back() -> None:
        for index, (shared, own) in enumerate(zip(tensors(inputs), tensors(given), strict=True)):
            if every or index in effects.inputs:
                flat(shared).copy_(flat(own))

    return given, copy_back


def timed_calls(
    model: Callable[..., Any], inputs: Sequence[Any], buffer: SharedBuffer, regions: Sequence[Region], effects: Effects
) -> tuple[list[float], list[Description]]:
    """Calls `model` once on each of `inputs` with a cold L2, and copies each result to its region."""
    device = buffer.device
    results = []
    gc.disable()
    try:
        device.begin_batch()
        for index, (shared, region) in enumerate(zip(inputs, regions, strict=True)):
            arguments, copy_back = own_inputs(shared, effects)
            interval = device.intervals[index]
            device.flush_cache()
            interval.start()
            result = settle(model(*arguments))
            interval.stop()
            results.append(buffer.write(result, *region))
            copy_back()
            del result
        device.drain()
    finally:
        gc.enable()
    return [interval.elapsed_ms() for interval in device.intervals[: len(results)]], results


def quick_ms(device: Device, call: Callable[[], object]) -> float:
    """The least time of a few calls with a cold L2. A neighbour on the card only ever makes a call longer."""
    call()
    least_ms, intervals = math.inf, device.intervals[MAX_CALLS:]
    for rounds in range(1, _QUICK_ROUNDS + 1):
        for interval in intervals:
            with _disable_current_modes():  # the flush is no part of the kernel's work
                device.flush_cache()
            interval.start()
            call()
            interval.stop()
        device.drain()
        least_ms = min(least_ms, *(interval.elapsed_ms() for interval in intervals))
        if rounds * len(intervals) * least_ms > _QUICK_MS:
            break
    return least_ms
