"""Builds extensions in the sandbox, and alone writes the cache."""

import asyncio
import hashlib
import time
from dataclasses import replace
from pathlib import Path

from rlkernel.errors import MachineError
from rlkernel.grading.build.cache import BuildCache, write_atomically
from rlkernel.grading.build.diagnostics import describe, spill_notes
from rlkernel.grading.build.recipe import LIBRARY, Recipe, is_cuda
from rlkernel.grading.build.shared import SharedJobs
from rlkernel.grading.build.toolchain import find_toolchain, native_cpu
from rlkernel.grading.build.types import Build, BuildSpec
from rlkernel.grading.build.workspace import build_limits, open_workspace
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.jail import Jail


class Builder:
    def __init__(self, config: GraderConfig, commands: Commands, workers: int) -> None:
        self._config, self._commands = config, commands
        self._slots = asyncio.Semaphore(workers)
        self._cache = BuildCache(config.cache_dir / "builds", config.cache_gb * 2**30)
        self._builds: SharedJobs[Build] = SharedJobs()

    async def build(self, spec: BuildSpec, architecture: str | None) -> Build:
        if not architecture and any(map(is_cuda, spec.sources)):
            return Build(None, "error: the cpp back end has no GPU, so an extension cannot have CUDA sources")
        toolchain = find_toolchain(architecture is not None)
        walls = Jail(Path()).walls(build_limits(0)) or {}
        recipe = Recipe.of(spec, toolchain, architecture, walls["readable"] if self._config.sandbox else ["/"])
        key = hashlib.sha256(
            repr([spec.digest, toolchain.fingerprint, architecture, native_cpu()]).encode()
        ).hexdigest()
        return self._cache.get(key) or await self._builds.run(key, lambda: self._build(key, recipe))

    async def runtime(self, architecture: str | None) -> Path:
        path = self._config.cache_dir / "runtimes" / "empty.so"
        with open_workspace(self._config, self._commands, 60) as space:
            if (await space.run(["c++", "-shared", "-x", "c++", "/dev/null", "-o", LIBRARY])).returncode:
                raise MachineError("the C++ compiler does not work")
            write_atomically(path, (space.folder / LIBRARY).read_bytes())
        return path

    async def _build(self, key: str, recipe: Recipe) -> Build:
        async with self._slots:
            start, spec, output = time.monotonic(), recipe.spec, ""
            with open_workspace(self._config, self._commands, self._config.build_timeout_s) as space:
                space.write(spec.files)
                for argv in [*(recipe.compile(source, False) for source in spec.sources), *recipe.link(False)]:
                    finished = await space.run(argv)
                    output += finished.output
                    if finished.returncode:
                        build = Build(None, describe(finished.output, spec.files), finished.timed_out)
                        break
                else:
                    build = Build((space.folder / LIBRARY).read_bytes(), notes=recipe.notes + spill_notes(output))
                if not build.timed_out:
                    self._cache.put(key, build)
            return replace(build, seconds=time.monotonic() - start)
