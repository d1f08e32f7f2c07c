"""KernelBench's timing, in the real grader."""

import pytest

from rlkernel.grading.device.official import official_mean
from rlkernel.types import Rules, Status

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) * 2
def get_inputs():
    return [torch.rand(64, 256)]
def get_init_inputs():
    return []
"""
KERNEL = """
import time, torch
class ModelNew(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.002)
        return {}
"""
BACKENDS = ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("result", "status"), [("x.clamp(min=0) * 2", Status.NO_KERNEL), ("x * 2", Status.WRONG)])
async def test_a_kernel_that_only_kernelbench_accepts_is_timed(grader, backend, result, status):
    verdict = await grader.grade(PROBLEM, KERNEL.format(result), Rules(backend=backend, official_timing=True))
    assert (verdict.status, verdict.official_correct, verdict.speedup) == (status, True, None)
    assert verdict.official_kernel_ms > 1.5  # it sleeps for 2
    assert verdict.official_baseline_ms > 0


@pytest.mark.parametrize(("result", "asked"), [("x * 3", True), ("x * 2", False)])
async def test_no_time_unless_asked_for_and_passed(grader, result, asked):
    verdict = await grader.grade(PROBLEM, KERNEL.format(result), Rules(backend="cpp", official_timing=asked))
    assert verdict.official_correct is not asked
    assert verdict.official_kernel_ms is verdict.official_baseline_ms is None


def test_the_mean_is_of_a_hundred_trials_after_the_warm_up():
    assert official_mean([900] * 4 + [1] * 99 + [101] + [900], 4) == 2
    assert official_mean([900, 700], 4) == 700
