"""The scheduler's own logic, with scripted build workers and device workers. test_local.py has the real ones."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from rlkernel.errors import MachineError, UsageError
from rlkernel.grading.build.types import Build, BuildSpec, ProbeResult
from rlkernel.grading.config import MAX_SOURCE_BYTES
from rlkernel.grading.messages import Hardware
from rlkernel.grading.scheduling.scheduler import Scheduler
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.types import Rules, Status, Vetting

RULES = Rules()


class ScriptedBuildWorker:
    async def probe(self, problem, kernel, rules, architecture):
        return ProbeResult()

    async def build(self, spec, architecture):
        return Build(b"library")

    async def runtime(self, gpu):
        return b"runtime"


class ScriptedDeviceWorker:
    def __init__(self, outcome=lambda job: Findings(status=Status.OK), architecture="sm_90"):
        self.outcome, self.architecture, self.jobs = outcome, architecture, []
        self.open = asyncio.Event()
        self.open.set()

    async def start(self):
        return Hardware(name=f"card {self.architecture}", architecture=self.architecture)

    async def grade(self, job):
        self.jobs.append(job)
        await self.open.wait()
        await asyncio.sleep(0)
        return self.outcome(job)


def fail(job):
    raise MachineError("the card fell off the bus")


@pytest.fixture
async def scheduler():
    made = Scheduler()
    made.add_build_worker(ScriptedBuildWorker())
    yield made
    await made.close()


async def test_identical_candidates_are_graded_once_unless_fresh(scheduler):
    await scheduler.add_device_worker(device_worker := ScriptedDeviceWorker())
    await asyncio.gather(*(scheduler.grade("p", kernel, RULES) for kernel in ("a\nb", "\ufeffa\r\nb\n", "a\nb")))
    await scheduler.grade("p", "a\nb", RULES)
    assert len(device_worker.jobs) == 1
    await scheduler.grade("p", "a\nb", RULES, fresh=True)
    await scheduler.grade("p", "a\nb", Rules(precision="relaxed"))
    assert len(device_worker.jobs) == 3
    await scheduler.grade("p", " a\nb", RULES)  # which Python does not parse
    assert len(device_worker.jobs) == 4


async def test_work_is_grouped_by_problem_and_none_starves(scheduler):
    await scheduler.add_device_worker(device_worker := ScriptedDeviceWorker())
    await asyncio.gather(*(scheduler.grade(problem, str(n), RULES) for n in range(50) for problem in "pq"))
    order = "".join(job.problem for job in device_worker.jobs)
    assert order.count("pq") + order.count("qp") <= 4
    assert order.index("q") <= 33


async def test_workers_share_a_problem_only_when_no_other_waits(scheduler):
    workers = [ScriptedDeviceWorker() for _ in range(2)]
    for worker in workers:
        await scheduler.add_device_worker(worker)
    await asyncio.gather(*(scheduler.grade(problem, str(n), RULES) for n in range(4) for problem in "pqrs"))
    assert [len({job.problem for job in worker.jobs}) for worker in workers] == [2, 2]
    before = [len(worker.jobs) for worker in workers]
    await asyncio.gather(*(scheduler.grade("t", str(n), RULES) for n in range(8)))
    assert all(len(worker.jobs) > count for worker, count in zip(workers, before, strict=True))


async def test_a_failing_card_is_set_aside_and_its_work_done_elsewhere(scheduler):
    await scheduler.add_device_worker(ScriptedDeviceWorker(fail))
    await scheduler.add_device_worker(ScriptedDeviceWorker())
    verdicts = await asyncio.gather(*(scheduler.grade(f"p{n}", "k", RULES) for n in range(20)))
    assert {verdict.status for verdict in verdicts} == {Status.OK}
    assert (scheduler.stats()["stations"], scheduler.stats()["stations_set_aside"]) == (1, 1)


@pytest.mark.parametrize("recovers", [True, False])
async def test_the_workers_of_one_card_failing_together_do_not_use_up_a_jobs_tries(scheduler, recovers):
    async def restart(worker):
        await asyncio.sleep(0.01)
        worker.outcome = ScriptedDeviceWorker().outcome if recovers else fail(None)

    for worker in [ScriptedDeviceWorker(fail) for _ in range(4)]:
        await scheduler.add_device_worker(worker)
        worker.start = partial(restart, worker)
    await scheduler.add_device_worker(ScriptedDeviceWorker())
    assert (await scheduler.grade("p", "k", RULES)).status is Status.OK


async def test_a_job_that_always_fails_is_no_verdict_on_the_kernel_and_is_not_remembered(scheduler):
    await scheduler.add_device_worker(device_worker := ScriptedDeviceWorker(fail))
    assert (await scheduler.grade("p", "k", RULES)).status is Status.INFRA_ERROR
    device_worker.outcome = lambda job: Findings(status=Status.OK)
    assert (await scheduler.grade("p", "k", RULES)).status is Status.OK


@pytest.mark.parametrize("asks", ["vet", "grade"])
async def test_a_refused_problem_is_tried_again_later_but_not_for_each_kernel(scheduler, monkeypatch, asks):
    clock = SimpleNamespace(now=0.0)
    for module in ("rlkernel.concurrency", "rlkernel.grading.scheduling.scheduler"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))

    def too_slow(job):
        clock.now += 5
        return Vetting(fault="did not finish", hardware="card", precision="fp32", grader_version="2")

    async def vet(problem, rules):
        return too_slow(None)

    await scheduler.add_device_worker(worker := ScriptedDeviceWorker(too_slow))
    worker.vet = vet
    if asks == "vet":
        assert (await scheduler.vet("p", RULES)).fault
    verdicts = await asyncio.gather(*(scheduler.grade("p", str(n), RULES) for n in range(10)))
    assert {verdict.status for verdict in verdicts} == {Status.BAD_PROBLEM} and clock.now == 5
    worker.outcome = lambda job: Findings(Status.OK)
    clock.now += 51
    assert (await scheduler.grade("p", "0", RULES)).status is Status.OK


async def test_with_no_card_left_grading_raises(scheduler):
    await scheduler.add_device_worker(device_worker := ScriptedDeviceWorker(fail))
    device_worker.start = lambda: fail(None)
    with pytest.raises(MachineError, match="fell off the bus"):
        await asyncio.gather(*(scheduler.grade(f"p{n}", "k", RULES) for n in range(5)))


async def test_an_unlike_card_is_left_out(scheduler):
    await scheduler.add_device_worker(ScriptedDeviceWorker())
    with pytest.raises(MachineError, match="unlike"):
        await scheduler.add_device_worker(ScriptedDeviceWorker(architecture="sm_80"))


async def test_a_cancelled_job_never_reaches_the_card(scheduler):
    await scheduler.add_device_worker(device_worker := ScriptedDeviceWorker())
    device_worker.open.clear()
    first, dropped, last = (asyncio.create_task(scheduler.grade("p", kernel, RULES)) for kernel in "abc")
    while scheduler.stats()["waiting"] < 2:
        await asyncio.sleep(0)
    dropped.cancel()
    await asyncio.sleep(0.01)
    device_worker.open.set()
    await asyncio.gather(first, last)
    assert [job.kernel for job in device_worker.jobs] == ["a", "c"]


async def test_sources_that_change_on_each_import_get_a_verdict(scheduler):
    await scheduler.add_device_worker(
        ScriptedDeviceWorker(lambda job: BuildSpec(sources={"main.cpp": str(len(job.builds))}))
    )
    assert (await scheduler.grade("p", "k", RULES)).status is Status.COMPILE_ERROR


async def test_an_oversized_kernel_is_refused(scheduler):
    with pytest.raises(UsageError, match="limit"):
        await scheduler.grade("p", "#" * (MAX_SOURCE_BYTES + 1), RULES)
