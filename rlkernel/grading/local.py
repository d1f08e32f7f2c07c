"""Workshops and stations on this machine, and the grader that they make."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rlkernel.errors import MachineError
from rlkernel.grading import shares
from rlkernel.grading.build.builder import Builder
from rlkernel.grading.build.types import Build, BuildSpec
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.dispatch import Dispatcher
from rlkernel.grading.hosts import Host
from rlkernel.grading.jobs import Hardware, Job, Scouted
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.jail import require_sandbox
from rlkernel.grading.scheduler import Scheduler
from rlkernel.grading.shares import Share
from rlkernel.types import Rules, Verdict, Vetting

# Memory that is freed stays with the process. Page faults would otherwise be most of a short kernel's time.
_STEADY_HEAP = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 30}"}
_log = logging.getLogger(__name__)


def _threads(count: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(count)) | {"OPENBLAS_NUM_THREADS": "1"}


class LocalWorkshop:
    """A `Workshop`, on `cores`."""

    def __init__(self, config: GraderConfig, cores: list[int]) -> None:
        if config.sandbox:
            require_sandbox()
        self._config, self._cores, self._workers = config, cores, shares.builders(config, cores)
        self._commands = Commands(cores)
        self._builder = Builder(config, self._commands, self._workers)
        self._scouts: Host | None = None
        self._starting = asyncio.Lock()

    def pause(self, paused: bool) -> None:
        self._commands.pause(paused)

    async def start(self) -> Host:
        """Optional: the first scout would do it."""
        async with self._starting:
            if not self._scouts or self._scouts.broken:
                await self.close()
                env = _threads(1) | {"CUDA_VISIBLE_DEVICES": ""}
                target = "rlkernel.grading.workshop.service:ScoutService"
                self._scouts = Host(target, (self._config, self._cores), env, copies=self._workers)
                await self._scouts.start()
            return self._scouts

    async def scout(self, problem: str, kernel: str, rules: Rules, architecture: str | None) -> Scouted:
        host = await self.start()
        with ExitStack() as stack:
            scouted: Scouted = await host.call(
                *("scout", problem, kernel, rules, architecture),
                on_event=lambda group: stack.enter_context(self._commands.pausing(group)),
            )
        return scouted

    async def build(self, spec: BuildSpec, architecture: str | None) -> Build:
        return await self._builder.build(spec, architecture)

    async def runtime(self, architecture: str | None) -> bytes:
        return (await self._builder.runtime(architecture)).read_bytes() if self._config.fast_build else b""

    async def close(self) -> None:
        if scouts := self._scouts:
            self._scouts = None
            await scouts.close()


class LocalStation:
    """A `Station`. On the CPU, it has `pause` stop this machine's builds while it times."""

    def __init__(self, config: GraderConfig, share: Share, pause: Callable[[bool], None] = lambda paused: None) -> None:
        if config.sandbox:
            require_sandbox()
        self._config, self._share, self._pause = config, share, pause
        self._host: Host | None = None

    async def start(self) -> Hardware:
        await self.close()
        card = self._share.card
        env = _threads(self._share.threads) | {"CUDA_VISIBLE_DEVICES": card or ""} | ({} if card else _STEADY_HEAP)
        self._host = Host("rlkernel.grading.station.service:StationService", (self._config, self._share), env)
        await self._host.start()
        return await self._call("start")

    async def vet(self, problem: str, rules: Rules) -> Vetting:
        return await self._call("vet", problem, rules)

    async def grade(self, job: Job) -> Verdict | BuildSpec:
        return await self._call("grade", job)

    async def close(self) -> None:
        if host := self._host:
            self._host = None
            await host.close()

    async def _call(self, method: str, *arguments: object) -> Any:
        if not self._host:
            raise MachineError("the station has been closed")
        try:
            return await self._host.call(method, *arguments, on_event=self._pause)
        finally:
            if self._share.card is None:
                self._pause(False)


class LocalGrader(Dispatcher):
    """A `Grader`, for `async with`. A back end's processes start with its first job."""

    def __init__(self, config: GraderConfig | None = None) -> None:
        super().__init__()
        self._config = config or GraderConfig()
        self._workshops: list[LocalWorkshop] = []

    async def _assemble(self, gpu: bool) -> Scheduler:
        parts, build_cores = shares.divide(self._config, gpu)
        scheduler, workshop = Scheduler(), LocalWorkshop(self._config, build_cores)
        stations = [LocalStation(self._config, share, self._pause_builds) for share in parts]
        scheduler.add_workshop(workshop)

        async def close() -> None:
            await scheduler.close()
            await asyncio.gather(workshop.close(), *(station.close() for station in stations))

        try:
            await workshop.start()
            results = await asyncio.gather(*map(scheduler.add_station, stations), return_exceptions=True)
            errors = [error for error in results if error]
            if len(errors) == len(stations):
                raise errors[0]
        except BaseException:
            await close()
            raise
        for error in errors:
            _log.warning("a card is set aside: %s", error)
        self._cleanup.push_async_callback(close)
        self._workshops.append(workshop)
        return scheduler

    def _pause_builds(self, paused: bool) -> None:
        for workshop in self._workshops:
            workshop.pause(paused)
