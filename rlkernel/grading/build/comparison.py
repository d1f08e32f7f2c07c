"""Compares the slim headers with the installed stock ones for each source file, and writes the slim ones."""

import asyncio
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from rlkernel.errors import MachineError
from rlkernel.grading.build import vocabulary
from rlkernel.grading.build.cache import BuildCache, cache_key, own_code
from rlkernel.grading.build.clashes import Reserved, reserve
from rlkernel.grading.build.recipe import Recipe, is_cuda
from rlkernel.grading.build.slim import Unit, plan
from rlkernel.grading.build.vocabulary import Vocabulary
from rlkernel.grading.build.workspace import Workspace

_MAX_VOCABULARY_BYTES = 16 << 20
_RESERVED = "rlkernel_reserved.h"
_parsed = lru_cache(16)(Vocabulary.from_json)


class Comparison(NamedTuple):
    stock: Vocabulary
    slim: Vocabulary
    reserved: Reserved


async def write_slim_headers(recipe: Recipe, space: Workspace, cache: BuildCache) -> dict[str, Comparison] | None:
    """None if the extension needs the stock headers."""
    units = await asyncio.to_thread(plan, recipe.spec, recipe.toolchain.torch)
    comparisons = {}
    for source, unit in (units or {}).items():
        if not (comparison := await _HeaderReader(recipe.for_probing(), space, cache, source).compare(unit)):
            return None
        comparisons[source] = comparison
    return comparisons or None


@dataclass(frozen=True)
class _HeaderReader:
    recipe: Recipe
    space: Workspace
    cache: BuildCache
    source: str

    async def compare(self, unit: Unit) -> Comparison | None:
        if not (stock := await self.vocabulary(unit.pytorch_includes, {})):
            return None
        shared = unit.headers(stock.files) | dict.fromkeys([*unit.operators, _RESERVED], "")
        slim = await self.vocabulary(unit.includes, shared)
        if not slim or not (reserved := await asyncio.to_thread(reserve, unit, stock, slim)):
            return None
        self.write(shared | unit.operators | {_RESERVED: reserved.header()})
        return Comparison(stock, slim, reserved)

    def write(self, slim_headers: Mapping[str, str]) -> None:
        folder = self.recipe.slim_folder(self.source)
        self.space.write({f"{folder}/{name}": text for name, text in slim_headers.items()})

    async def vocabulary(self, includes: tuple[str, ...], slim_headers: Mapping[str, str]) -> Vocabulary | None:
        """Of the stock headers, unless slim ones are given. The stock ones take seconds, so all are cached."""
        recipe, spec, cuda = self.recipe, self.recipe.spec, is_cuda(self.source)
        setting = [cuda, recipe.cuda_cflags if cuda else recipe.cflags, spec.with_cuda, spec.headers]
        key = cache_key(recipe.toolchain.fingerprint, own_code(), setting, includes, slim_headers)
        async with self.cache.making(key):
            if not (stored := self.cache.read(key)) and (stored := await self._read(includes, slim_headers)):
                self.cache.write(key, stored)
        return _parsed(stored) if stored else None

    async def _read(self, includes: tuple[str, ...], slim_headers: Mapping[str, str]) -> bytes | None:
        stem = self.recipe.slim_folder(self.source)
        file, keep_macros = (f"{stem}.cu", "-Xcompiler=-dD") if is_cuda(self.source) else (f"{stem}.cpp", "-dD")
        self.write(slim_headers)
        self.space.write(
            {file: "".join(f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in includes)}
        )
        compiler = self.recipe.compiler(self.source, fast=bool(slim_headers))
        preprocess = [*compiler, "-E", keep_macros, file, "-o", f"{stem}.text"]
        try:
            for argv in (preprocess, [sys.executable, "-I", "-S", vocabulary.__file__, f"{stem}.text", f"{stem}.json"]):
                if (await self.space.run(argv)).returncode:
                    return None
        except MachineError:  # this file is the largest of a build, so the stock build may still fit under a ulimit
            return None
        return self.space.read(f"{stem}.json", _MAX_VOCABULARY_BYTES)
