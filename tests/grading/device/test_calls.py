from types import SimpleNamespace

import pytest

from rlkernel.grading.device.calls import quick_ms
from rlkernel.grading.device.devices import MAX_CALLS, Cpu


@pytest.mark.parametrize(("times_ms", "least_ms", "calls"), [([9, 0.3, 0.2, 9] * 3, 0.2, 13), ([40, 9, 8, 30], 8, 5)])
def test_a_tuners_timer_takes_the_least_of_a_few_calls_and_fewer_of_long_ones(times_ms, least_ms, calls):
    device, times, made = Cpu(), iter(times_ms), []
    scripted = SimpleNamespace(start=lambda: None, stop=lambda: None, elapsed_ms=lambda: next(times))
    device.intervals[MAX_CALLS:] = [scripted] * 4
    assert quick_ms(device, lambda: made.append(None)) == least_ms
    assert len(made) == calls
