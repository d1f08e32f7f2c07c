"""One Ray actor holds all the workers of a node, so that they share its cores as they do on one machine."""

import asyncio
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlkernel.errors import MachineError, UsageError
from rlkernel.grading import machine
from rlkernel.grading.build.toolchain import native_cpu
from rlkernel.grading.build.types import Build, BuildSpec, ProbeResult
from rlkernel.grading.config import GRADER_VERSION, GraderConfig
from rlkernel.grading.messages import Hardware
from rlkernel.grading.ray.nodes import ClusterNode, first_line
from rlkernel.grading.scheduling import resources
from rlkernel.grading.scheduling.jobs import GradingJob
from rlkernel.grading.scheduling.local import LocalBuildWorker, LocalDeviceWorker
from rlkernel.grading.scheduling.verdicts import Findings
from rlkernel.types import Diagnosis, Rules, Vetting

_CLOSE_TIMEOUT_S = 15


@dataclass(frozen=True)
class Offer:
    """What a node has started."""

    platform: dict[str, str]  # a build can be loaded wherever this is the same
    builders: int
    device_workers: list[Hardware | str]  # or why one did not start


class NodeService:
    """Runs on the node."""

    def __init__(self) -> None:
        self._parts: list[LocalBuildWorker | LocalDeviceWorker] = []  # the build worker, then the device workers

    async def open(self, settings: dict[str, Any], gpu: bool, cpus: int) -> Offer:
        config = GraderConfig(**settings)  # so that defaults, such as the cache's folder, are this node's
        os.environ["CUDA_VISIBLE_DEVICES"] = cards = ",".join(map(str, ray.get_gpu_ids()))
        divided, cores = ([], machine.cores()) if gpu and not cards else resources.divide(config, gpu)
        builders = config.builders or max(1, min(cpus, resources.builders(config, cores)))
        build_worker = LocalBuildWorker(
            config.model_copy(update={"builders": builders}), cores, beside_card=bool(cards)
        )
        device_workers = [LocalDeviceWorker(config, allocation, build_worker.pause) for allocation in divided]
        self._parts = [build_worker, *device_workers]
        await build_worker.start()
        started = await asyncio.gather(
            *(device_worker.start() for device_worker in device_workers), return_exceptions=True
        )
        return Offer(_platform(gpu), builders, [one if isinstance(one, Hardware) else str(one) for one in started])

    async def use(self, part: int, method: str, *arguments: Any) -> Any:
        return await getattr(self._parts[part], method)(*arguments)

    async def live(self) -> None:
        """Never returns, so its caller learns at once when the node is lost."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        await asyncio.gather(*(part.close() for part in self._parts))


def _platform(gpu: bool) -> dict[str, str]:
    return {
        "rlkernel": f"{version('rlkernel')}, grader {GRADER_VERSION}",
        "torch": version("torch"),
        "C library": " ".join(platform.libc_ver()),
        "processor": platform.machine() if gpu else native_cpu(),
    }


class RemoteNode:
    """The driver's end of a `NodeService`, which holds `cards` of the node's GPUs. It is also its `BuildWorker`."""

    def __init__(self, node: ClusterNode, cards: int) -> None:
        self.lost = asyncio.Event()
        self._name = node.name
        place = NodeAffinitySchedulingStrategy(node.id, soft=False)
        service: Any = ray.remote(NodeService)
        # Calls wait in the build worker's own queue, and must never keep a device worker's call out.
        options = {"num_cpus": 0, "num_gpus": cards, "max_concurrency": 100_000, "scheduling_strategy": place}
        self._actor = service.options(**options).remote()
        self._lifeline = asyncio.create_task(self._watch())

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.lost.is_set():
            raise MachineError(f"node {self._name} was lost")
        pending = getattr(self._actor, method).remote(*arguments)
        try:
            return await pending
        except RayTaskError as error:
            kind = UsageError if isinstance(error.cause, UsageError) else MachineError
            raise kind(f"on node {self._name}: {first_line(error.cause)}") from error
        except RayError as error:
            self.lost.set()
            if "No module named 'rlkernel'" in str(error):
                raise MachineError(f"rlkernel is not installed on node {self._name}") from error
            raise MachineError(f"node {self._name} was lost: {first_line(error)}") from error
        except asyncio.CancelledError:
            ray.cancel(pending, recursive=False)
            raise

    async def probe(self, problem: str, kernel: str, rules: Rules, architecture: str | None) -> ProbeResult:
        return await self.call("use", 0, "probe", problem, kernel, rules, architecture)

    async def build(self, spec: BuildSpec, architecture: str | None) -> Build:
        return await self.call("use", 0, "build", spec, architecture)

    async def runtime(self, gpu: bool) -> bytes:
        return await self.call("use", 0, "runtime", gpu)

    async def close(self) -> None:
        self._lifeline.cancel()
        try:
            with suppress(MachineError, TimeoutError):
                await asyncio.wait_for(self.call("close"), _CLOSE_TIMEOUT_S)
        finally:
            ray.kill(self._actor)

    async def _watch(self) -> None:
        with suppress(MachineError):
            await self.call("live")


class RemoteDeviceWorker:
    """A `DeviceWorker` that its node has started already."""

    def __init__(self, node: RemoteNode, index: int, hardware: Hardware) -> None:
        self._node, self._part = node, 1 + index
        self._unused: Hardware | None = hardware

    async def start(self) -> Hardware:
        hardware, self._unused = self._unused, None
        return hardware or await self._node.call("use", self._part, "start")

    async def vet(self, problem: str, rules: Rules) -> Vetting:
        return await self._node.call("use", self._part, "vet", problem, rules)

    async def grade(self, job: GradingJob) -> Findings | BuildSpec | Vetting:
        return await self._node.call("use", self._part, "grade", job)

    async def profile(self, job: GradingJob) -> Diagnosis | BuildSpec | Vetting:
        return await self._node.call("use", self._part, "profile", job)
