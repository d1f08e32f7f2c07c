import os

import pytest
from torch.utils import cpp_extension

from rlkernel.grading.build.builder import Builder
from rlkernel.grading.build.intercept import intercept, load_extension, load_runtime
from rlkernel.grading.build.recipe import NATIVE
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.commands import Commands

# Holds the stock headers to what the tests here expect of the slim ones. It takes minutes.
STOCK = bool(os.environ.get("RLKERNEL_TEST_STOCK"))


@pytest.fixture(scope="session")
def specify():
    """Calls the intercepted `load_inline` or `load`, and gives the spec that it asked for."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("load_inline", "load"):
            patch.setattr(cpp_extension, name, getattr(cpp_extension, name))
        intercept(lambda spec: spec)
        functions = {"load_inline": cpp_extension.load_inline, "load": cpp_extension.load}
    return lambda *args, name="example", via="load_inline", **options: functions[via](name, *args, **options)


@pytest.fixture(scope="session")
def builder(cache_dir):
    return Builder(GraderConfig(cache_dir=cache_dir, fast_build=not STOCK), Commands(), workers=2)


@pytest.fixture(scope="session")
def compiled(builder, tmp_path_factory):
    """Builds a spec and loads it into this process."""

    async def compiled(spec, architecture=None, *, fast=True):
        build = await builder.build(spec, architecture)
        assert build.library, build.errors
        assert build.fast == (fast and not STOCK)
        if build.fast:
            load_runtime(await builder.runtime(bool(architecture)))
        path = tmp_path_factory.mktemp("extension") / "library.so"
        path.write_bytes(build.library)
        return load_extension(spec, path, build.fast)

    return compiled


class WentToStock(Exception):
    pass


class SlimOnly(Commands):
    async def run(self, argv, *rest):
        if "-c" in argv and str(NATIVE) not in argv:
            raise WentToStock
        return await super().run(argv, *rest)


@pytest.fixture(scope="session")
def slim_only(cache_dir):
    """Raises `WentToStock` in place of a stock build."""
    return Builder(GraderConfig(cache_dir=cache_dir), SlimOnly(), workers=1)
