"""The order of the trials, and what each outcome means. The runner is scripted: the scorecard tries real kernels."""

from contextlib import contextmanager

import pytest

from rlkernel.grading.runner.runner import Runner
from rlkernel.grading.sandbox.calls import ErrorKind
from rlkernel.grading.sandbox.child import ChildFailed
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.grading.worker.rejections import NeedsQueues, Rejected
from rlkernel.grading.worker.streams import StreamChecks, StreamTrial
from rlkernel.types import Status

HELD_UP, LATE, NO_MEMORY = ErrorKind.OTHER, ErrorKind.LAZY_RESULT, ErrorKind.OUT_OF_MEMORY


class Scripted:
    """Stands in for runner and benchmark. `outcomes` are those of the trials in turn, and any later ones pass."""

    def __init__(self, *outcomes, several_streams=False, all_queues=False, kernel_ms=1.0):
        self.outcomes, self.several_streams, self.is_quiet = list(outcomes), several_streams, False
        self.tried, self.found = [], Findings()
        self.checks = StreamChecks(self, [StreamTrial(self, kernel_ms, 0.1)], self.quiet, all_queues)

    @contextmanager
    def quiet(self):
        before, self.is_quiet = self.is_quiet, True
        try:
            yield
        finally:
            self.is_quiet = before

    def wake_for(self, method, *arguments):
        if method is Runner.has_used_several_streams:
            return self.several_streams
        name = "graph" if method is Runner.use_graph else "side" if arguments[1] else "order"
        return self.tried.append(name.upper() if self.is_quiet else name)

    def try_calls(self, count):
        if outcome := self.outcomes and self.outcomes.pop(0):
            raise Rejected(outcome, "") if outcome is Status.WRONG else ChildFailed(self, "raised", "", outcome)

    def run(self):
        self.checks.run(self.found)
        return " ".join(self.tried), self.found.right_on_any_stream, self.found.right_in_cuda_graph


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([], ("order side graph", True, True)),
        ([None, Status.WRONG], ("order side", False, False)),
        ([None, LATE], ("order side", False, False)),
        ([None, None, HELD_UP], ("order side graph", True, False)),
        ([None, HELD_UP, HELD_UP], ("order side side SIDE graph", True, True)),
        ([None, HELD_UP, HELD_UP, HELD_UP], ("order side side SIDE", False, False)),
    ],
)
def test_only_what_a_neighbour_could_have_spoilt_is_tried_with_the_card_quiet(outcomes, expected):
    assert Scripted(*outcomes).run() == expected


def test_a_kernel_with_several_streams_is_tried_only_with_all_queues_and_the_card_quiet():
    with pytest.raises(NeedsQueues):
        Scripted(several_streams=True).run()
    assert Scripted(several_streams=True, all_queues=True).run() == ("ORDER SIDE GRAPH", True, True)


def test_a_slow_kernel_does_not_keep_the_card_busy_beside_its_neighbours():
    assert Scripted(kernel_ms=300).run()[0] == "ORDER SIDE GRAPH"


@pytest.mark.parametrize(("outcome", "raised"), [(Status.WRONG, Rejected), (LATE, ChildFailed)])
def test_the_first_check_is_required(outcome, raised):
    with pytest.raises(raised):
        Scripted(outcome).run()


@pytest.mark.parametrize(("passed", "fields"), [(0, (None, None)), (1, (False, False)), (2, (True, False))])
def test_a_lack_of_memory_is_reported_so_that_the_kernel_is_tried_again_alone(passed, fields):
    scripted = Scripted(*[None] * passed, NO_MEMORY)
    assert (scripted.run()[1:], scripted.checks.ran_out_of_memory) == (fields, True)
