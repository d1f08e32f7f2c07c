"""Build workers and device workers on this machine, and the grader that they make."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rlkernel.errors import MachineError
from rlkernel.grading.build.builder import Builder
from rlkernel.grading.build.types import Build, BuildSpec, ProbeResult
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.messages import Hardware
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.fork_server import ForkServer
from rlkernel.grading.sandbox.jail import require_sandbox
from rlkernel.grading.scheduling import resources
from rlkernel.grading.scheduling.dispatcher import Dispatcher
from rlkernel.grading.scheduling.jobs import GradingJob
from rlkernel.grading.scheduling.resources import Allocation
from rlkernel.grading.scheduling.scheduler import Scheduler
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.types import Diagnosis, Rules, Vetting

# Memory that is freed stays with the process. Page faults would otherwise be most of a short kernel's time.
_STEADY_HEAP = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 30}"}
# Inductor's pool of compilers needs semaphores, which the sandbox refuses. A judge compiles too little to gain by
# precompiled headers.
INDUCTOR_SETTINGS = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
_BUILD_NICENESS = 10
_log = logging.getLogger(__name__)


def _threads(count: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(count)) | {"OPENBLAS_NUM_THREADS": "1"}


class LocalBuildWorker:
    """A `BuildWorker`, on `cores`. `beside_card` has it give way to the checks that a card is waiting for."""

    def __init__(self, config: GraderConfig, cores: list[int], *, beside_card: bool = False) -> None:
        if config.sandbox:
            require_sandbox()
        self._config, self._cores, self._workers = config, cores, resources.builders(config, cores)
        self._commands = Commands(cores, _BUILD_NICENESS if beside_card else 0)
        self._builder = Builder(config, self._commands, self._workers)
        self._probes: ForkServer | None = None
        self._starting = asyncio.Lock()

    def pause(self, paused: bool) -> None:
        self._commands.pause(paused)

    async def start(self) -> ForkServer:
        """Optional: the first probe would do it."""
        async with self._starting:
            if not self._probes or self._probes.broken:
                await self.close()
                env = _threads(1) | {"CUDA_VISIBLE_DEVICES": ""}
                target = "rlkernel.grading.build.probe_service:ProbeService"
                self._probes = ForkServer(target, (self._config, self._cores), env, copies=self._workers)
                await self._probes.start()
            return self._probes

    async def probe(self, problem: str, kernel: str, rules: Rules, architecture: str | None) -> ProbeResult:
        server = await self.start()
        with ExitStack() as stack:
            probed: ProbeResult = await server.call(
                *("probe", problem, kernel, rules, architecture),
                on_event=lambda group: stack.enter_context(self._commands.pausing(group)),
            )
        return probed

    async def build(self, spec: BuildSpec, architecture: str | None) -> Build:
        return await self._builder.build(spec, architecture)

    async def runtime(self, gpu: bool) -> bytes:
        return (await self._builder.runtime(gpu)).read_bytes() if self._config.fast_build else b""

    async def close(self) -> None:
        if probes := self._probes:
            self._probes = None
            await probes.close()


class LocalDeviceWorker:
    """A `DeviceWorker`. On the CPU, it has `pause` stop this machine's builds while it times."""

    def __init__(
        self, config: GraderConfig, allocation: Allocation, pause: Callable[[bool], None] = lambda paused: None
    ) -> None:
        if config.sandbox:
            require_sandbox()
        self._config, self._allocation, self._pause = config, allocation, pause
        self._server: ForkServer | None = None

    async def start(self) -> Hardware:
        await self.close()
        card = self._allocation.card
        env = (
            _threads(self._allocation.threads)
            | INDUCTOR_SETTINGS
            | {"CUDA_VISIBLE_DEVICES": card or ""}
            | ({} if card else _STEADY_HEAP)
        )
        self._server = ForkServer(
            "rlkernel.grading.worker.service:DeviceService", (self._config, self._allocation), env
        )
        await self._server.start()
        return await self._call("start")

    async def vet(self, problem: str, rules: Rules) -> Vetting:
        return await self._call("vet", problem, rules)

    async def grade(self, job: GradingJob) -> Findings | BuildSpec | Vetting:
        return await self._call("grade", job)

    async def profile(self, job: GradingJob) -> Diagnosis | BuildSpec | Vetting:
        return await self._call("profile", job)

    async def close(self) -> None:
        if server := self._server:
            self._server = None
            await server.close()

    async def _call(self, method: str, *arguments: object) -> Any:
        if not self._server:
            raise MachineError("the device worker has been closed")
        paused = [False]

        def pause(now: bool) -> None:
            paused[0] = now
            self._pause(now)

        try:
            return await self._server.call(method, *arguments, on_event=pause)
        finally:
            if paused[0]:
                self._pause(False)


class LocalGrader(Dispatcher):
    """A `Grader`, for `async with`. A back end's processes start with its first job."""

    def __init__(self, config: GraderConfig | None = None) -> None:
        super().__init__()
        self._config = config or GraderConfig()
        self._build_workers: list[LocalBuildWorker] = []

    async def _assemble(self, gpu: bool) -> Scheduler:
        parts, build_cores = resources.divide(self._config, gpu)
        scheduler, build_worker = Scheduler(), LocalBuildWorker(self._config, build_cores, beside_card=gpu)
        device_workers = [LocalDeviceWorker(self._config, allocation, self._pause_builds) for allocation in parts]
        scheduler.add_build_worker(build_worker)

        # No CUDA kernel can run without it, so it is built while the workers start. A failure shows when it is needed.
        early = [asyncio.create_task(scheduler.runtime(gpu))] if gpu else []

        async def close() -> None:
            await scheduler.close()
            for task in early:
                task.cancel()
            await asyncio.gather(*early, return_exceptions=True)
            await asyncio.gather(build_worker.close(), *(device_worker.close() for device_worker in device_workers))

        try:
            await build_worker.start()
            results = await asyncio.gather(*map(scheduler.add_device_worker, device_workers), return_exceptions=True)
            errors = [error for error in results if error]
            if len(errors) == len(device_workers):
                raise errors[0]
        except BaseException:
            await close()
            raise
        for error in errors:
            _log.warning("a device worker is set aside: %s", error)
        self._cleanup.push_async_callback(close)
        self._build_workers.append(build_worker)
        return scheduler

    def _pause_builds(self, paused: bool) -> None:
        for build_worker in self._build_workers:
            build_worker.pause(paused)
