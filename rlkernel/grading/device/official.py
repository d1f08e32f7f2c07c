"""Calls a model as KernelBench times it: one input over and over, a cold L2, and events on the current stream.

A kernel can deceive this clock, so its times are reported beside a verdict and never decide one.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rlkernel.grading.device.devices import Device

TRIALS = 100
KERNEL_UNCOUNTED, BASELINE_UNCOUNTED = 4, 6  # its warm-up calls, and the first trial, which it discards
LIMIT_SECONDS = 60.0  # for each side, after which the trials so far stand for all


def official_times(
    model: Callable[..., Any], arguments: Sequence[Any], device: Device, calls: int, seconds: float
) -> list[float]:
    """The milliseconds of `calls` calls, or of as many as begin within `seconds`."""
    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < calls and time.monotonic() < deadline:
        device.drain()
        if device.architecture:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            device.flush_cache()
            start.record()
            model(*arguments)
            end.record()
            device.drain()
            times.append(start.elapsed_time(end))
        else:
            device.flush_cache()
            began = time.perf_counter()
            model(*arguments)
            times.append((time.perf_counter() - began) * 1e3)
    return times


def official_mean(times_ms: Sequence[float], uncounted: int) -> float | None:
    """Of a model too slow for a single trial, the last call stands for them."""
    trials = times_ms[uncounted : uncounted + TRIALS] or times_ms[-1:]
    return sum(trials) / len(trials) if trials else None
