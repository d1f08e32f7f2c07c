import pytest

from rlkernel.grading.runner.launches import Activity, launches_in
from rlkernel.grading.runner.streams import leaves_work_running

CALLER, SIDE = 7, 13
BUSY = "_ZN2at4cuda11spin_kernelEl"


def around_a_call(*work, mark_us=2000):
    """The delay, the model's work as (stream, start, end) in microseconds, the mark, and the copy of the result."""
    spans = [(CALLER, 1, 1500, BUSY), *((*one, "gate") for one in work)]
    spans += [(CALLER, mark_us, mark_us + 1, BUSY), (CALLER, mark_us + 2, mark_us + 90, "copy")]
    return [Activity(int(a * 1e3), int(b * 1e3), stream, i, name) for i, (stream, a, b, name) in enumerate(spans)][::-1]


@pytest.mark.parametrize(
    ("work", "running"),
    [
        ([(CALLER, 1501, 1999)], False),
        ([(CALLER, 1501, 2003)], False),  # launches on one stream may overlap at their ends
        ([(SIDE, 1501, 1998), (SIDE + 1, 1501, 2000.5)], False),
        ([(SIDE, 2001, 2003)], True),
        ([(CALLER, 1501, 1999), (SIDE, 1501, 2050)], True),
    ],
)
def test_work_on_another_stream_must_end_before_the_callers_goes_on(work, running):
    assert leaves_work_running(around_a_call(*work)) is running


def test_records_without_times_accuse_nobody():
    assert not leaves_work_running(around_a_call((SIDE, 1501, 1998), mark_us=0))
    assert not leaves_work_running([])


def test_launches_are_summed_by_name_and_copies_are_left_out():
    recorded = [
        Activity(0, 1000, CALLER, 0, "small", blocks=1),
        Activity(1000, 9000, CALLER, 1),
        Activity(9000, 10000, CALLER, 2, "large", blocks=2),
        Activity(10000, 13000, SIDE, 3, "large", blocks=8),
    ]
    assert [(one.name, one.count, one.ms, one.blocks) for one in launches_in(recorded)] == [
        ("large", 2, 0.004, 8),
        ("small", 1, 0.001, 1),
    ]
