import pytest

from rlkernel.errors import MachineError, UsageError
from rlkernel.grading import machine, shares
from rlkernel.grading.config import GraderConfig


@pytest.mark.parametrize("count", [5, 16, 64])
def test_each_card_times_on_a_core_that_nothing_else_uses(monkeypatch, count):
    monkeypatch.setattr(machine, "cores", lambda: list(range(count)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    parts, build_cores = shares.divide(GraderConfig(gpus=[1, 3]), gpu=True)
    assert [part.card for part in parts] == ["5", "7"]
    timing = {core for part in parts for core in part.timing_cores}
    assert len(timing) == 2
    assert timing.isdisjoint([*build_cores, *(core for part in parts for core in part.support_cores)])


def test_what_the_machine_lacks_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(MachineError, match="backend=cpp"):
        shares.divide(GraderConfig(), gpu=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UsageError, match="card 2"):
        shares.divide(GraderConfig(gpus=[2]), gpu=True)
    with pytest.raises(UsageError, match="threads"):
        shares.divide(GraderConfig(threads=10_000), gpu=False)
