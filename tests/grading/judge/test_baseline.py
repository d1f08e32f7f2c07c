import pytest

from rlkernel.grading.judge.baseline import BaselineTimer


@pytest.mark.parametrize("most_bytes", [0, 1 << 18, 1 << 30])
def test_no_draw_comes_twice_though_some_were_made_ahead(vet, most_bytes):
    reference = vet("return x * 2")
    timer = BaselineTimer(reference.problem, reference.script)
    workload = reference.plan.workloads[0].model_copy(update={"slots": 4})
    timer.draw_ahead(workload, 2, most_bytes)
    batches = (timer.stage(workload, [workload.timed_kind] * 4) for _ in range(3))
    seen = [call.inputs[0].numpy().tobytes() for batch in batches for call in batch.calls]
    timer.close()
    assert len(set(seen)) == 12
