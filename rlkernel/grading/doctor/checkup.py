"""The checks in their order, and those of the machine, the sandbox and the servers."""

import asyncio
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from rlkernel.errors import RlkernelError
from rlkernel.grading import machine
from rlkernel.grading.config import GRADER_VERSION, GraderConfig
from rlkernel.grading.doctor.cards import check_driver, check_torch
from rlkernel.grading.doctor.check import SAMPLES, Check, complaint, run_sample
from rlkernel.grading.doctor.compilers import check_cxx, check_nvcc, check_package
from rlkernel.grading.doctor.profilers import check_tool
from rlkernel.grading.http.client import AsyncClient
from rlkernel.grading.languages import Language, languages_on
from rlkernel.grading.sandbox.confine import obstacle
from rlkernel.grading.sandbox.jail import Limits
from rlkernel.grading.sandbox.ulimits import lower_than
from rlkernel.types import Backend, Profiler

MIN_FREE_GB = 2
MIN_MEMORY_GB = 4


async def examine(config: GraderConfig, backend: Backend | None) -> AsyncIterator[Check]:
    """Without a `backend`, a machine with no card is held only to what `cpp` needs."""
    if config.url is not None:
        yield await _server(config.url, config.token_env)
        return
    if config.name == "remote":
        yield Check("server", "failed", "grader=remote has no address", "give grader.url=")
        return
    if config.name == "ray":
        yield await _cluster(config)
    yield _size()
    yield _ulimits()
    yield _disk("cache", config.cache_dir, config.cache_gb, "grader.cache_dir=")
    yield _disk("scratch", Path(tempfile.gettempdir()), MIN_FREE_GB, "TMPDIR")
    sandbox = await _sandbox(config.sandbox)
    yield sandbox
    confined = sandbox.state == "ok"
    yield await check_cxx(confined)
    languages = [language for language in languages_on(gpu=True) if backend in (None, language.name)]
    if languages:
        async for check in _gpu_checks(
            languages, required=backend is not None, in_cluster=config.name == "ray", confined=confined
        ):
            yield check


async def _gpu_checks(
    languages: list[Language], required: bool, in_cluster: bool, confined: bool
) -> AsyncIterator[Check]:
    """A node of a cluster needs no card, since it can build for the others."""
    cards, torch_cuda, architecture = machine.visible_gpus(), None, None
    if cards:
        yield await asyncio.to_thread(check_driver)
        torch, torch_cuda, architecture = await asyncio.to_thread(check_torch)
        yield torch
    else:
        yield Check(
            "driver",
            "failed" if required and not in_cluster else "warning",
            "no NVIDIA card is visible, so only backend=cpp works here",
            "install the NVIDIA driver, start the container with --gpus, or look at CUDA_VISIBLE_DEVICES",
        )
    for language in languages if cards or required else []:
        if language.package is None:
            yield await check_nvcc(torch_cuda, architecture, confined)
        elif language.is_installed():
            yield await check_package(language, cards[0] if architecture else None, confined)
        elif required or not language.is_extra:
            yield Check(
                language.name, "failed" if required else "warning", "it is not installed", language.install_command()
            )
    for tool in get_args(Profiler) if architecture else ():
        yield await check_tool(tool, cards[0], confined)


def _size() -> Check:
    cores, memory_gb = len(machine.cores()), machine.memory_bytes() / 2**30
    found = f"{cores} cores and {memory_gb:.0f} GiB for this job"
    if cores < 2 or memory_gb < MIN_MEMORY_GB:
        return Check("machine", "warning", found, f"give the job at least 2 cores and {MIN_MEMORY_GB} GiB")
    return Check("machine", "ok", found)


def _ulimits() -> Check:
    if low := lower_than(Limits(0, machine.memory_bytes())):
        return Check(
            "ulimit", "warning", "; ".join(map(str, low)), "raise it, or a job that needs more ends in an error"
        )
    return Check("ulimit", "ok", "none is lower than the sandbox's own limits")


def _disk(name: str, folder: Path, wanted_gb: float, setting: str) -> Check:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Check(name, "failed", f"cannot write to {folder}: {error.strerror}", f"choose a folder with {setting}")
    free_gb = shutil.disk_usage(existing).free / 2**30
    found = f"{free_gb:.1f} GiB free in {folder}"
    if free_gb >= wanted_gb:
        return Check(name, "ok", found)
    remedy = f"it may need {wanted_gb:g} GiB: make room, or choose another folder with {setting}"
    return Check(name, "failed" if free_gb < min(wanted_gb, MIN_FREE_GB) else "warning", found, remedy)


async def _sandbox(enabled: bool) -> Check:
    if not enabled:
        return Check("sandbox", "warning", "it is off, so kernels run with your rights", "drop grader.sandbox=false")
    without = "on a machine that holds nothing of value, grader.sandbox=false does without"
    if reason := obstacle():
        found, _, remedy = reason.partition(": ")
        return Check("sandbox", "failed", found, f"{remedy or 'use another machine'}; {without}")
    with tempfile.NamedTemporaryFile() as outside, socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-I", "-S", SAMPLES / "walls.py", outside.name, listener.getsockname()[1]]
        finished = await run_sample(argv, confined=True)
    if finished.returncode:
        return Check("sandbox", "failed", complaint(finished), f"use another machine; {without}")
    return Check("sandbox", "ok", "a confined process could neither open a file outside nor connect")


async def _server(url: str, token_env: str) -> Check:
    try:
        health = await AsyncClient(url, token_env=token_env).health()
    except RlkernelError as error:
        remedy = f"start `rlkernel serve` there, and give its address in grader.url= and its token in {token_env}"
        return Check("server", "failed", str(error), remedy)
    if health.grader_version != GRADER_VERSION:
        found = f"its grader is version {health.grader_version}, and ours is {GRADER_VERSION}"
        return Check("server", "warning", found, "install the same rlkernel on both machines")
    return Check("server", "ok", f"{url} answers, with {health.queued} of {health.max_queue} places taken")


async def _cluster(config: GraderConfig) -> Check:
    if find_spec("ray") is None:
        return Check("cluster", "failed", "Ray is not installed", "pip install 'rlkernel[ray]'")
    from rlkernel.grading.ray.nodes import joined, live_nodes

    try:
        async with joined(config.address):
            nodes = await live_nodes()
    except RlkernelError as error:
        return Check("cluster", "failed", str(error), "`ray start --head` starts one, and grader.address= names it")
    cores, cards = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    return Check("cluster", "ok", f"{len(nodes)} nodes, with {cores} cores and {cards} cards; run doctor on each")
