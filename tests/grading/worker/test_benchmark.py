import pytest

from rlkernel.grading.worker.benchmark import _enough, batch_overhead_ms
from rlkernel.grading.worker.statistics import Samples


@pytest.mark.parametrize(
    ("count", "baseline_ms", "gpu", "overhead_ms"),
    [(16, 1, True, 4.8), (16, 3, True, 5.8), (16, 50, True, 7.8), (16, 1, False, 3), (16, 50, False, 51)],
)
def test_a_batchs_overhead_follows_the_hosts_pace_within_a_limit_on_a_gpu(count, baseline_ms, gpu, overhead_ms):
    assert batch_overhead_ms({1: 1, 16: 3}, count, baseline_ms, gpu=gpu) == pytest.approx(overhead_ms)


@pytest.mark.parametrize(("kernel_ms", "enough"), [(0.005, True), (0.5, False)])
def test_timing_stops_once_further_batches_could_hardly_narrow_the_interval(kernel_ms, enough):
    samples = Samples()
    for noise in (1.0, 1.02, 0.98, 1.01, 0.99):
        samples.add([kernel_ms * noise], [kernel_ms])
    assert 0.02 < samples.sampling_margin() < 0.03
    assert _enough(samples, floor_ms=0, seconds=0.1, hurry=1) is enough
