"""Keeps build workers and device workers of one kind of device busy, and sees each job through their failures."""

import asyncio
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

from rlkernel.concurrency import AsyncCache, gather
from rlkernel.errors import MachineError
from rlkernel.grading.build.types import Build, BuildSpec, ProbeResult
from rlkernel.grading.config import check_size
from rlkernel.grading.messages import Hardware
from rlkernel.grading.scheduling.diagnoses import tool_for, with_verdict
from rlkernel.grading.scheduling.jobs import BuildWorker, DeviceWorker, GradingJob, problem_key
from rlkernel.grading.scheduling.verdicts import Findings, to_verdict
from rlkernel.types import Diagnosis, Rules, Status, Verdict, Vetting, content_hash

MAX_EXTENSIONS = 16  # of one candidate
_TRIES = 3
_STREAK = 32  # jobs in a row of problems that a worker has loaded, while another problem waits
_LOADED = 4  # the problems that a worker is taken to have loaded
_BUILT_AHEAD = 512
# A problem may have been refused for a passing cause, so that is remembered only for this many times as long as it
# took to find. Finding it again then takes a tenth of a device's time at most.
_REFUSAL_LIFE = 10

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


class _GaveUp(MachineError):
    """One job failed wherever it was tried, and other jobs can go on."""


@dataclass
class _DeviceTask:
    key: str
    do: Callable[[DeviceWorker], Awaitable[Any]]
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    failed_at: list[DeviceWorker] = field(default_factory=list)


@dataclass
class _Load:
    builders: int
    calls: int = 0  # being served


class Scheduler:
    """A `Grader`. With no device worker or no build worker left, it waits `patience_s` for one to be added."""

    def __init__(self, patience_s: float = 0.0) -> None:
        self.hardware: Hardware | None = None
        self._patience_s = patience_s
        self._build_workers: dict[BuildWorker, _Load] = {}
        self._device_workers: dict[DeviceWorker, asyncio.Task[None]] = {}
        self._set_aside = 0
        self._last_failure = "there is no device to grade on"
        self._waiting: OrderedDict[str, deque[_DeviceTask]] = OrderedDict()
        self._news = asyncio.Event()
        self._loaded: dict[DeviceWorker, deque[str]] = {}  # the keys of each one's latest problems
        self._idle: set[DeviceWorker] = set()
        self._room = asyncio.Semaphore(_BUILT_AHEAD)
        self._verdicts: AsyncCache[Verdict] = AsyncCache(4096)
        self._vettings: AsyncCache[Vetting] = AsyncCache(4096)
        self._diagnoses: AsyncCache[Diagnosis] = AsyncCache(4096)
        self._runtimes: AsyncCache[bytes] = AsyncCache(1)

    def add_build_worker(self, build_worker: BuildWorker, builders: int = 1) -> None:
        """Work is shared in proportion to `builders`."""
        self._build_workers.setdefault(build_worker, _Load(builders)).builders = builders

    async def runtime(self, gpu: bool) -> bytes:
        """The library that fast builds need. It is built once."""
        return await self._runtimes.get("", lambda: self._at_build_worker(lambda one: one.runtime(gpu)))

    def remove_build_worker(self, build_worker: BuildWorker) -> None:
        self._build_workers.pop(build_worker, None)

    def remove_device_worker(self, device_worker: DeviceWorker) -> None:
        """Its job in hand goes to another."""
        if loop := self._device_workers.pop(device_worker, None):
            loop.cancel()

    async def add_device_worker(self, device_worker: DeviceWorker) -> None:
        """Starts it. Raises `MachineError` if it fails, or is unlike the first: its speedups would not compare."""
        hardware = await device_worker.start()
        self.hardware = self.hardware or hardware
        if hardware.architecture != self.hardware.architecture:
            raise MachineError(f"{hardware.name} is left out, because it is unlike {self.hardware.name}")
        self._device_workers[device_worker] = asyncio.create_task(self._work(device_worker))

    def stats(self) -> dict[str, int]:
        return {
            "stations": len(self._device_workers),
            "stations_set_aside": self._set_aside,
            "workshops": len(self._build_workers),
            "building": sum(load.calls for load in self._build_workers.values()),
            "waiting": sum(map(len, self._waiting.values())),
            "reused": self._verdicts.hits,
        }

    async def close(self) -> None:
        caches: list[AsyncCache[Any]] = [self._verdicts, self._vettings, self._diagnoses, self._runtimes]
        tasks = [*self._device_workers.values(), *(task for cache in caches for task in cache.tasks)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def vet(self, problem: str, rules: Rules) -> Vetting:
        check_size("the problem", problem)
        key = problem_key(problem, rules)

        async def vet(worker: DeviceWorker) -> Vetting:
            return await self._noting_refusal(key, worker.vet(problem, rules))

        return await self._vettings.get(key, lambda: self._at_device_worker(key, vet))

    async def grade(self, problem: str, kernel: str, rules: Rules, *, fresh: bool = False) -> Verdict:
        check_size("the problem", problem)
        check_size("the kernel", kernel)
        key = content_hash(problem), content_hash(kernel), rules
        if fresh and self._refusal(problem_key(problem, rules)):
            self._vettings.forget(problem_key(problem, rules))
        verdict = await self._verdicts.get(key, lambda: self._grade(GradingJob(problem, kernel, rules)), fresh=fresh)
        if not verdict.status.is_kernels_doing:
            self._verdicts.forget(key)
        return verdict

    async def profile(self, problem: str, kernel: str, rules: Rules) -> Diagnosis:
        verdict = await self.grade(problem, kernel, rules)
        if isinstance(tool := tool_for(verdict, rules), Diagnosis):
            return with_verdict(tool, verdict)
        key, job = (content_hash(problem), kernel, rules, tool), GradingJob(problem, kernel, rules, tool=tool)
        diagnosis = await self._diagnoses.get(key, lambda: self._diagnose(job))
        if not diagnosis.tool:
            self._diagnoses.forget(key)
        return with_verdict(diagnosis, verdict)

    async def _diagnose(self, job: GradingJob) -> Diagnosis:
        try:
            async with self._room:
                found = await self._build_and_grade(job, [])
        except _GaveUp as error:
            _log.warning("%s gave no diagnosis: %s", job.tool, error)
            return Diagnosis(text=f"{job.tool} gave no diagnosis, since the grader failed.")
        return found if isinstance(found, Diagnosis) else Diagnosis(text="The kernel could not be run again.")

    async def _grade(self, job: GradingJob) -> Verdict:
        builds: list[Build] = []
        try:
            async with self._room:
                found = await self._build_and_grade(job, builds)
        except _GaveUp as error:
            found = Findings(Status.INFRA_ERROR, str(error))
        assert not isinstance(found, Diagnosis)
        if isinstance(found, Vetting):
            found = Findings(Status.BAD_PROBLEM, found.fault or "", precision=found.precision)
        build_seconds = sum(build.seconds for build in builds) if builds else None
        return to_verdict(found, job.rules, self.hardware.name if self.hardware else None, build_seconds)

    def _refusal(self, key: str) -> Vetting | None:
        """The problem's vetting, if it is known to be one on which nothing can be measured."""
        vetting = self._vettings.known(key)
        return vetting if vetting and vetting.fault and not vetting.officially_gradable else None

    async def _noting_refusal(self, key: str, call: Awaitable[Result]) -> Result:
        start = time.monotonic()
        outcome = await call
        if isinstance(outcome, Vetting) and outcome.fault:
            self._vettings.put(key, outcome, life_s=_REFUSAL_LIFE * (time.monotonic() - start))
        return outcome

    async def _build_and_grade(self, job: GradingJob, builds: list[Build]) -> Findings | Diagnosis | Vetting:
        """Adds to `builds` those that it makes."""
        key = problem_key(job.problem, job.rules)
        if refusal := self._refusal(key):
            return refusal
        await self._await_any(self._device_workers)
        assert self.hardware
        architecture = self.hardware.architecture

        async def grade(worker: DeviceWorker) -> Findings | Diagnosis | BuildSpec | Vetting:
            if job.tool:
                return await worker.profile(job)
            return self._refusal(key) or await self._noting_refusal(key, worker.grade(job))

        async def probe(build_worker: BuildWorker) -> ProbeResult:
            return await build_worker.probe(job.problem, job.kernel, job.rules, architecture)

        try:
            probed = await self._at_build_worker(probe)
        except MachineError:  # the runner will ask for what it needs
            probed = ProbeResult()
        job, specs = replace(job, files=probed.files), probed.specs[:MAX_EXTENSIONS]
        while len(job.builds) + len(specs) <= MAX_EXTENSIONS:
            job = await self._with_builds(job, specs, architecture)
            builds[:] = job.builds.values()
            outcome = await self._at_device_worker(key, grade)
            if not isinstance(outcome, BuildSpec):
                return outcome
            if outcome.digest in job.builds:
                return Findings(Status.CHEAT, "The kernel wrote to the grader's own connection.")
            specs = [outcome]
        return Findings(
            Status.COMPILE_ERROR,
            f"The kernel builds more than {MAX_EXTENSIONS} extensions, or its sources change on each import.",
        )

    async def _with_builds(self, job: GradingJob, specs: list[BuildSpec], architecture: str | None) -> GradingJob:
        async def build(spec: BuildSpec) -> Any:
            spec = spec.with_line_info() if job.tool == "compute-sanitizer" else spec
            return await self._at_build_worker(lambda build_worker: build_worker.build(spec, architecture))

        if not specs:
            return job
        # The runtime is built once, beside the first builds and not after them.
        runtime, *built = await gather([self.runtime(bool(architecture)), *map(build, specs)])
        builds = job.builds | {spec.digest: one for spec, one in zip(specs, built, strict=True)}
        return replace(job, builds=builds, runtime=runtime, specs=(*job.specs, *specs) if job.tool else ())

    async def _await_any(self, pool: dict[Any, Any]) -> None:
        deadline = time.monotonic() + self._patience_s
        while not pool:
            if time.monotonic() >= deadline:
                raise MachineError(self._last_failure)
            await asyncio.sleep(0.2)

    async def _at_build_worker(self, do: Callable[[BuildWorker], Awaitable[Result]]) -> Result:
        tried: list[BuildWorker] = []
        while True:
            await self._await_any(self._build_workers)
            build_worker, load = min(
                self._build_workers.items(), key=lambda item: (tried.count(item[0]), item[1].calls / item[1].builders)
            )
            load.calls += 1
            try:
                return await do(build_worker)
            except MachineError as error:
                tried.append(build_worker)
                self._last_failure = str(error)
                if len(tried) == _TRIES:
                    raise
            finally:
                load.calls -= 1

    async def _at_device_worker(self, key: str, do: Callable[[DeviceWorker], Awaitable[Result]]) -> Result:
        task = _DeviceTask(key, do)
        self._enqueue(task)
        try:
            while not task.result.done():
                await self._await_any(self._device_workers)
                await asyncio.wait([task.result], timeout=1)
            return task.result.result()
        finally:
            task.result.cancel()

    def _enqueue(self, task: _DeviceTask) -> None:
        self._waiting.setdefault(task.key, deque()).append(task)
        self._announce()

    async def _take(self, worker: DeviceWorker, *, fair: bool) -> _DeviceTask:
        """A task for a problem that the worker has loaded, or else for the one that has waited longest.

        Loading a problem costs as much as several kernels, so one that another worker has comes last.
        """
        loaded = self._loaded[worker]
        while True:
            held = {key for keys in self._loaded.values() for key in keys}.difference(loaded)
            left = {key for other in self._idle for key in self._loaded[other]}.difference(loaded)
            keys = chain([] if fair else reversed(loaded), (k for k in self._waiting if k not in held), self._waiting)
            key = next((key for key in keys if key in self._waiting and key not in left), None)
            if key is None:
                await self._await_news(worker)
                continue
            task = self._waiting[key].popleft()
            self._waiting.move_to_end(key)
            if not self._waiting[key]:
                del self._waiting[key]
            if not task.result.done():
                return task

    async def _await_news(self, worker: DeviceWorker) -> None:
        self._idle.add(worker)
        try:
            await self._news.wait()
        finally:
            self._idle.remove(worker)
            if self._waiting:  # others may have left a task to this worker, which it will not take
                self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news.clear()

    async def _work(self, device_worker: DeviceWorker) -> None:
        loaded, streak = deque[str](maxlen=_LOADED), 0
        self._loaded[device_worker] = loaded
        failed: deque[_DeviceTask] = deque(maxlen=_TRIES**2)  # here, since the last success
        try:
            while True:
                task = await self._take(device_worker, fair=streak >= _STREAK)
                if len(task.failed_at) == _TRIES - 1 and device_worker not in task.failed_at:
                    await self._restart_for(task, device_worker)
                    loaded.clear()
                streak = streak % _STREAK + 1 if task.key in loaded else 1
                if task.key in loaded:
                    loaded.remove(task.key)
                loaded.append(task.key)
                try:
                    result = await task.do(device_worker)
                except asyncio.CancelledError:
                    self._retry(task, device_worker, MachineError("its device was removed"))
                    raise
                except Exception as error:
                    self._retry(task, device_worker, error)
                    failed.append(task)
                    loaded.clear()  # its next task is another problem's, and this one goes to whoever is free first
                    # One problem after another has failed here. The last worker is kept for as long as it starts.
                    suspect = len({one.key for one in failed}) >= _TRIES or len(failed) >= _TRIES**2
                    if suspect and len(self._device_workers) > 1:
                        raise
                    await device_worker.start()
                else:
                    failed.clear()
                    if not task.result.done():
                        task.result.set_result(result)
        except Exception as error:
            _log.warning("a device worker is set aside: %s", error)
            self._set_aside, self._last_failure = self._set_aside + 1, f"every device has failed; the last: {error}"
        finally:
            self._device_workers.pop(device_worker, None)
            self._loaded.pop(device_worker, None)

    async def _restart_for(self, task: _DeviceTask, worker: DeviceWorker) -> None:
        """Workers that share a device fail together, so a task's last try goes to one that has started since."""
        try:
            await worker.start()
        except BaseException:
            self._enqueue(task)
            raise

    def _retry(self, task: _DeviceTask, worker: DeviceWorker, error: Exception) -> None:
        task.failed_at.append(worker)
        if len(task.failed_at) < _TRIES:
            self._enqueue(task)
        elif not task.result.done():
            task.result.set_exception(_GaveUp(f"the grader failed {_TRIES} times: {error}"))
