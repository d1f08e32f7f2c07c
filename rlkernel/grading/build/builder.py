"""Builds extensions in the sandbox, and alone writes the cache."""

import asyncio
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from rlkernel.concurrency import AsyncCache
from rlkernel.errors import MachineError
from rlkernel.files import write_whole
from rlkernel.grading.build.cache import BuildCache, cache_key, own_code
from rlkernel.grading.build.diagnostics import describe, parse_errors
from rlkernel.grading.build.job import BuildJob
from rlkernel.grading.build.recipe import LIBRARY, NATIVE, Recipe, is_cuda, runtime_command
from rlkernel.grading.build.toolchain import Toolchain, find_toolchain, native_cpu
from rlkernel.grading.build.types import Build, BuildSpec
from rlkernel.grading.build.workspace import Workspace, open_workspace, readable_folders
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.commands import Commands

_OWN_BUILD_SECONDS = 1800  # for our own sources, which build_timeout_s does not bound


class Builder:
    """Runs at most `workers` compilers at once, first come first served.

    An architecture is the card's, such as "sm_90", or None for the cpp back end. A kernel's fault is a failed
    `Build`, and the machine's is a `MachineError`.
    """

    def __init__(self, config: GraderConfig, commands: Commands, workers: int) -> None:
        self._config, self._commands = config, commands
        self._slots = asyncio.Semaphore(workers)
        self._cache = BuildCache(config.cache_dir / "builds", config.cache_gb * 2**30)
        self._builds: AsyncCache[Build] = AsyncCache(0, awaits_cancelled=True)
        self._runtimes: AsyncCache[None] = AsyncCache(0, awaits_cancelled=True)

    async def build(self, spec: BuildSpec, architecture: str | None) -> Build:
        if not architecture and any(map(is_cuda, spec.sources)):
            return Build(None, "error: the cpp back end has no GPU, so an extension cannot have CUDA sources")
        toolchain = find_toolchain(architecture is not None)
        recipe = Recipe.of(spec, toolchain, architecture, readable_folders(self._config))
        tuned = "native" in "".join([*spec.cflags, *spec.cuda_cflags, *spec.ldflags])
        setting = [architecture, self._config.fast_build, recipe.cflags, recipe.cuda_cflags, tuned and native_cpu()]
        key = cache_key(spec.digest, toolchain.fingerprint, own_code(), setting)
        return self._cache.get(key) or await self._builds.get(key, lambda: self._build(key, recipe, architecture))

    async def runtime(self, gpu: bool) -> Path:
        """The library that fast builds need when they are loaded. They do not need it to be built."""
        toolchain = find_toolchain(gpu)
        path = self._config.cache_dir / "runtimes" / f"{cache_key(toolchain.fingerprint, own_code(NATIVE))}.so"
        if not path.exists():
            await self._runtimes.get(path.name, lambda: self._build_runtime(toolchain, path))
        return path

    async def _build(self, key: str, recipe: Recipe, architecture: str | None) -> Build:
        async with self._slots:
            if build := self._cache.get(key):  # another process built it meanwhile
                return build
            start = time.monotonic()
            with self._workspace(self._config.build_timeout_s) as space:
                outcome = await BuildJob(recipe, space, self._slots, self._cache).run(self._config.fast_build)
                if outcome.suspect:
                    await self._require_compilers(recipe.toolchain, architecture)
                if outcome.repeatable:
                    self._cache.put(key, outcome.build)
            return replace(outcome.build, seconds=time.monotonic() - start)

    async def _build_runtime(self, toolchain: Toolchain, path: Path) -> None:
        async with self._slots:
            with self._workspace(_OWN_BUILD_SECONDS) as space:
                await _require(space, runtime_command(toolchain), "cannot build the runtime library")
                write_whole(path, [(space.folder / LIBRARY).read_bytes()])

    async def _require_compilers(self, toolchain: Toolchain, architecture: str | None) -> None:
        sources = {"main.cpp": "#include <cstdio>"} | ({"cuda.cu": "#include <cstdio>"} if architecture else {})
        spec = BuildSpec(sources=sources, with_cuda=bool(architecture))
        recipe = Recipe.of(spec, toolchain, architecture, ())
        with self._workspace(_OWN_BUILD_SECONDS) as space:
            space.write(sources)
            for argv in [*(recipe.compile(source, fast=False) for source in sources), *recipe.link(fast=False)]:
                await _require(space, argv, "the compilers cannot build an empty extension")

    def _workspace(self, seconds: float) -> AbstractContextManager[Workspace]:
        return open_workspace(self._config, self._commands, seconds)


async def _require(space: Workspace, argv: list[str], complaint: str) -> None:
    finished = await space.run(argv)
    if finished.returncode:
        cause = finished.exceeded or describe(parse_errors(finished.output, {})[:1], finished.output, {})
        raise MachineError(f"{complaint}: {' '.join(cause.split())}")
