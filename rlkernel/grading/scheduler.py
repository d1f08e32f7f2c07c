"""Keeps workshops and stations of one kind of device busy, and sees each job through their failures."""

import asyncio
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rlkernel.errors import MachineError
from rlkernel.grading.build.types import BuildSpec
from rlkernel.grading.config import GRADER_VERSION
from rlkernel.grading.fanout import gather
from rlkernel.grading.jobs import Hardware, Job, Scouted, Station, Workshop, problem_key
from rlkernel.grading.memo import Memo
from rlkernel.grading.requests import check_size
from rlkernel.types import Rules, Status, Verdict, Vetting, content_hash

MAX_EXTENSIONS = 16  # of one candidate
_TRIES = 3
_STREAK = 32  # jobs of one problem in a row, while another problem waits
_BUILT_AHEAD = 512

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


class _GaveUp(MachineError):
    """One job failed wherever it was tried, and other jobs can go on."""


@dataclass
class _Errand:
    key: str
    do: Callable[[Station], Awaitable[Any]]
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    failures: int = 0


@dataclass
class _Load:
    builders: int
    calls: int = 0  # being served


class Scheduler:
    """A `Grader`. With no station or no workshop left, it waits `patience_s` for one to be added."""

    def __init__(self, patience_s: float = 0.0) -> None:
        self.hardware: Hardware | None = None
        self._patience_s = patience_s
        self._workshops: dict[Workshop, _Load] = {}
        self._stations: dict[Station, asyncio.Task[None]] = {}
        self._set_aside = 0
        self._last_failure = "there is no device to grade on"
        self._waiting: OrderedDict[str, deque[_Errand]] = OrderedDict()
        self._news = asyncio.Event()
        self._room = asyncio.Semaphore(_BUILT_AHEAD)
        self._verdicts: Memo[Verdict] = Memo(4096, lambda verdict: verdict.status is not Status.INFRA_ERROR)
        self._vettings: Memo[Vetting] = Memo(4096)
        self._runtimes: Memo[bytes] = Memo(1)

    def add_workshop(self, workshop: Workshop, builders: int = 1) -> None:
        """Work is shared in proportion to `builders`."""
        self._workshops.setdefault(workshop, _Load(builders)).builders = builders

    def remove_workshop(self, workshop: Workshop) -> None:
        self._workshops.pop(workshop, None)

    def remove_station(self, station: Station) -> None:
        """Its job in hand goes to another."""
        if task := self._stations.pop(station, None):
            task.cancel()

    async def add_station(self, station: Station) -> None:
        """Starts it. Raises `MachineError` if it fails, or is unlike the first: its speedups would not compare."""
        hardware = await station.start()
        self.hardware = self.hardware or hardware
        if hardware.architecture != self.hardware.architecture:
            raise MachineError(f"{hardware.name} is left out, because it is unlike {self.hardware.name}")
        self._stations[station] = asyncio.create_task(self._work(station))

    def stats(self) -> dict[str, int]:
        return {
            "stations": len(self._stations),
            "stations_set_aside": self._set_aside,
            "workshops": len(self._workshops),
            "building": sum(load.calls for load in self._workshops.values()),
            "waiting": sum(map(len, self._waiting.values())),
            "reused": self._verdicts.hits,
        }

    async def close(self) -> None:
        tasks = [*self._stations.values(), *self._verdicts.tasks, *self._vettings.tasks, *self._runtimes.tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def vet(self, problem: str, rules: Rules) -> Vetting:
        check_size("the problem", problem)
        key = problem_key(problem, rules)
        return await self._vettings.get(key, lambda: self._at_station(key, lambda s: s.vet(problem, rules)))

    async def grade(self, problem: str, kernel: str, rules: Rules, *, fresh: bool = False) -> Verdict:
        check_size("the problem", problem)
        check_size("the kernel", kernel)
        key = content_hash(problem), content_hash(kernel), rules
        return await self._verdicts.get(key, lambda: self._grade(Job(problem, kernel, rules)), fresh=fresh)

    async def _grade(self, job: Job) -> Verdict:
        seconds: dict[str, float] = {}
        try:
            async with self._room:
                verdict = await self._see_through(job, seconds)
        except _GaveUp as error:
            verdict = Verdict(status=Status.INFRA_ERROR, feedback=str(error))
        stamp = {
            "backend": job.rules.backend,
            "baseline": job.rules.baseline,
            "precision": verdict.precision or job.rules.precision,
            "hardware": verdict.hardware or (self.hardware and self.hardware.name),
            "grader_version": GRADER_VERSION,
            "stage_seconds": {stage: round(s, 4) for stage, s in {**seconds, **verdict.stage_seconds}.items()},
        }
        return verdict.model_copy(update=stamp)

    async def _see_through(self, job: Job, seconds: dict[str, float]) -> Verdict:
        key = problem_key(job.problem, job.rules)
        if (vetting := self._vettings.known(key)) and vetting.fault:
            return Verdict(status=Status.BAD_PROBLEM, feedback=vetting.fault, precision=vetting.precision)
        await self._await_any(self._stations)
        assert self.hardware
        architecture = self.hardware.architecture

        async def scout(workshop: Workshop) -> Any:
            return await workshop.scout(job.problem, job.kernel, job.rules, architecture)

        try:
            scouted = await self._at_workshop(scout)
        except MachineError:  # the runner will ask for what it needs
            scouted = Scouted()
        job, specs = replace(job, files=scouted.files), scouted.specs[:MAX_EXTENSIONS]
        while len(job.builds) + len(specs) <= MAX_EXTENSIONS:
            job = await self._with_builds(job, specs, architecture, seconds)
            outcome = await self._at_station(key, lambda station, job=job: station.grade(job))  # type: ignore[misc]
            if isinstance(outcome, Verdict):
                return outcome
            if outcome.digest in job.builds:
                return Verdict(status=Status.CHEAT, feedback="The kernel wrote to the grader's own connection.")
            specs = [outcome]
        return Verdict(
            status=Status.COMPILE_ERROR,
            feedback=f"The kernel builds more than {MAX_EXTENSIONS} extensions, or its sources change on each import.",
        )

    async def _with_builds(
        self, job: Job, specs: list[BuildSpec], architecture: str | None, seconds: dict[str, float]
    ) -> Job:
        async def build_runtime() -> bytes:
            return await self._at_workshop(lambda workshop: workshop.runtime(architecture))

        async def build(spec: BuildSpec) -> Any:
            return await self._at_workshop(lambda workshop: workshop.build(spec, architecture))

        if not specs:
            return job
        # The runtime is built once, beside the first builds and not after them.
        runtime, *built = await gather([self._runtimes.get("", build_runtime), *map(build, specs)])
        seconds["build"] = seconds.get("build", 0.0) + sum(one.seconds for one in built)
        builds = job.builds | {spec.digest: one for spec, one in zip(specs, built, strict=True)}
        return replace(job, builds=builds, runtime=runtime)

    async def _await_any(self, pool: dict[Any, Any]) -> None:
        deadline = time.monotonic() + self._patience_s
        while not pool:
            if time.monotonic() >= deadline:
                raise MachineError(self._last_failure)
            await asyncio.sleep(0.2)

    async def _at_workshop(self, do: Callable[[Workshop], Awaitable[Result]]) -> Result:
        tried: list[Workshop] = []
        while True:
            await self._await_any(self._workshops)
            workshop, load = min(
                self._workshops.items(), key=lambda item: (tried.count(item[0]), item[1].calls / item[1].builders)
            )
            load.calls += 1
            try:
                return await do(workshop)
            except MachineError as error:
                tried.append(workshop)
                self._last_failure = str(error)
                if len(tried) == _TRIES:
                    raise
            finally:
                load.calls -= 1

    async def _at_station(self, key: str, do: Callable[[Station], Awaitable[Result]]) -> Result:
        errand = _Errand(key, do)
        self._enqueue(errand)
        try:
            while not errand.result.done():
                await self._await_any(self._stations)
                await asyncio.wait([errand.result], timeout=1)
            return errand.result.result()
        finally:
            errand.result.cancel()

    def _enqueue(self, errand: _Errand) -> None:
        self._waiting.setdefault(errand.key, deque()).append(errand)
        self._news.set()

    async def _take(self, preferred: str | None) -> _Errand:
        """An errand for the preferred problem, or else for the problem that has waited longest."""
        while True:
            while not self._waiting:
                self._news.clear()
                await self._news.wait()
            key = preferred if preferred and preferred in self._waiting else next(iter(self._waiting))
            errand = self._waiting[key].popleft()
            self._waiting.move_to_end(key)
            if not self._waiting[key]:
                del self._waiting[key]
            if not errand.result.done():
                return errand

    async def _work(self, station: Station) -> None:
        key, streak = None, 0
        failed: deque[_Errand] = deque(maxlen=_TRIES**2)  # here, since the last success
        try:
            while True:
                errand = await self._take(key if streak < _STREAK else None)
                key, streak = errand.key, streak + 1 if errand.key == key else 1
                try:
                    result = await errand.do(station)
                except asyncio.CancelledError:
                    self._retry(errand, MachineError("its device was removed"))
                    raise
                except Exception as error:
                    self._retry(errand, error)
                    failed.append(errand)
                    key = None  # its next errand is another problem's, and this one goes to whoever is free first
                    # One problem after another has failed here. The last station is kept for as long as it starts.
                    suspect = len({one.key for one in failed}) >= _TRIES or len(failed) >= _TRIES**2
                    if suspect and len(self._stations) > 1:
                        raise
                    await station.start()
                else:
                    failed.clear()
                    if not errand.result.done():
                        errand.result.set_result(result)
        except Exception as error:
            _log.warning("a device is set aside: %s", error)
            self._set_aside, self._last_failure = self._set_aside + 1, f"every device has failed; the last: {error}"
        finally:
            self._stations.pop(station, None)

    def _retry(self, errand: _Errand, error: Exception) -> None:
        errand.failures += 1
        if errand.failures < _TRIES:
            self._enqueue(errand)
        elif not errand.result.done():
            errand.result.set_exception(_GaveUp(f"the grader failed {_TRIES} times: {error}"))
