import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from rlkernel.errors import MachineError
from rlkernel.grading.build.builder import Builder
from rlkernel.grading.build.toolchain import find_toolchain
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.commands import Commands

ENDLESS = "constexpr long spin() { for (;;) {} } constexpr long never = spin();"
ENDLESS_FLAGS = ["-fconstexpr-loop-limit=2147483647", "-fconstexpr-ops-limit=99999999999999"]


class Watched(Commands):
    def __init__(self):
        super().__init__()
        self.compiled, self.preprocessed, self.running, self.most = [], 0, 0, 0

    async def run(self, argv, jail, *rest):
        if "-c" in argv:
            self.compiled.append((jail.scratch / argv[argv.index("-c") + 1]).read_text())
        self.preprocessed += "-E" in argv
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            return await super().run(argv, jail, *rest)
        finally:
            self.running -= 1


@pytest.fixture
def commands():
    return Watched()


@pytest.fixture
def fresh(tmp_path, commands):
    return lambda workers=1, **settings: Builder(GraderConfig(cache_dir=tmp_path, **settings), commands, workers)


@pytest.fixture
def plain(specify):
    """A spec without PyTorch's headers, which builds in a moment."""
    return lambda source, **options: specify(source, no_implicit_headers=True, is_python_module=False, **options)


@pytest.fixture
def compiler(monkeypatch):
    def use(name):
        monkeypatch.setenv("CXX", name)
        find_toolchain.cache_clear()

    yield use
    find_toolchain.cache_clear()


def test_the_builder_does_not_import_torch():
    code = "import sys, rlkernel.grading.build.builder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_the_cache_goes_by_content_and_holds_failures(fresh, plain, commands):
    first, failed = [await fresh().build(plain(source, name="one"), None) for source in ("int a;", "int a")]
    again, failed_again = [await fresh().build(plain(source, name="two"), None) for source in ("int a;", "int a")]
    assert first.seconds > 0 == again.seconds == failed_again.seconds
    assert first.library == again.library
    assert failed.errors == failed_again.errors != ""
    for other in (plain("int b;", name="one"), plain("int a;", name="one", extra_cflags=["-O2"])):
        assert (await fresh().build(other, None)).seconds > 0
    assert len(commands.compiled) == 4


async def test_a_build_for_one_cpu_is_not_given_to_another(fresh, plain, monkeypatch):
    specs = [plain("int a;"), plain("int a;", extra_cflags=["-march=native"])]
    for spec in specs:
        assert (await fresh().build(spec, None)).library
    monkeypatch.setattr("rlkernel.grading.build.builder.native_cpu", lambda: "another")
    assert [(await fresh().build(spec, None)).seconds > 0 for spec in specs] == [False, True]


async def test_builds_are_shared_and_take_turns(fresh, plain, commands):
    builder, sources = fresh(workers=1), ["int a;", "int b;", "int a;", "int c;"]
    builds = await asyncio.gather(*(builder.build(plain(source), None) for source in sources))
    assert all(build.library for build in builds)
    assert (commands.compiled, commands.most) == (["int a;", "int b;", "int c;"], 1)


async def test_two_sources_never_exceed_the_workers(fresh, specify, commands, tmp_path):
    specs = []
    for name in "abc":
        files = [tmp_path / f"{name}{index}.cpp" for index in range(3)]
        for file in files:
            file.write_text(f"int {file.stem};")
        specs.append(specify([str(file) for file in files], via="load", is_python_module=False))
    builder = fresh(workers=2)
    assert (await builder.build(specs[0], None)).library
    assert commands.most == 2
    assert all(build.library for build in await asyncio.gather(*(builder.build(spec, None) for spec in specs[1:])))
    assert commands.most == 2


async def test_cancelling_ends_the_compiler_with_its_last_waiter(fresh, plain, commands):
    def compilers():
        return [child for child in psutil.Process().children(recursive=True) if child.name() == "cc1plus"]

    builder, spec = fresh(), plain(ENDLESS, extra_cflags=ENDLESS_FLAGS)
    waiters = [asyncio.create_task(builder.build(spec, None)) for _ in range(2)]
    while not (running := compilers()):
        await asyncio.sleep(0.02)
    for waiter, still_running in zip(waiters, (1, 0), strict=True):
        waiter.cancel()
        await asyncio.wait([waiter])
        assert commands.running == still_running
    while running[0].is_running() and running[0].status() != psutil.STATUS_ZOMBIE:
        await asyncio.sleep(0.02)
    assert (await builder.build(plain("int a;"), None)).library


async def test_a_time_out_is_not_cached(fresh, plain, commands):
    for _ in range(2):
        build = await fresh(build_timeout_s=0.3).build(plain(ENDLESS, extra_cflags=ENDLESS_FLAGS), None)
        assert (build.library, build.timed_out) == (None, True)
    assert len(commands.compiled) == 2


async def test_a_compiler_reads_none_of_the_users_files(fresh, plain, tmp_path):
    (secret := tmp_path / "secret.h").write_text("hunter2")
    build = await fresh().build(plain(f'#include "{secret}"'), None)
    assert "Permission denied" in build.errors
    assert "hunter2" not in build.errors


async def test_include_folders_that_the_sandbox_hides_are_left_out(fresh, plain, tmp_path):
    (tmp_path / "cstdio").write_text("#error unreadable")
    spec = plain("#include <cstdio>").model_copy(update={"include_paths": (str(tmp_path), "/no/such/folder")})
    assert (await fresh().build(spec, None)).library


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_ldflags": ["-lnothing_of_the_kind"]}, "cannot find -lnothing_of_the_kind"),
        ({"extra_cflags": ["--use_fast_math"]}, "unrecognized command-line option"),
        ({"extra_ldflags": ["--version"]}, "the linker made no library"),
        ({"cuda_sources": "int b;"}, "the cpp back end has no GPU"),
    ],
)
async def test_bad_options_are_the_kernels_fault(fresh, plain, options, message):
    build = await fresh().build(plain("int a;", **options), None)
    assert build.library is None
    assert message in build.errors


@pytest.mark.parametrize(
    ("name", "message"), [("no-such-compiler", r"no C\+\+ compiler"), ("false", "empty extension")]
)
async def test_a_broken_compiler_is_the_machines_fault(fresh, plain, compiler, tmp_path, name, message):
    compiler(name)
    with pytest.raises(MachineError, match=message):
        await fresh().build(plain("int a;"), None)
    assert not list(tmp_path.rglob("*"))


async def test_a_full_disk_is_the_machines_fault(fresh, plain, monkeypatch):
    usage = psutil.disk_usage(os.curdir)._replace(free=0)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(MachineError, match="is full"):
        await fresh().build(plain("int a"), None)


async def test_a_cache_that_cannot_be_written_is_the_machines_fault(fresh, plain, tmp_path):
    (tmp_path / "builds").touch()
    with pytest.raises(MachineError, match="cannot build here"):
        await fresh().build(plain("int a;"), None)


async def test_fast_build_false_uses_the_stock_headers(fresh, specify):
    # The guard keeps the slow header unread, and the build is still a fast one wherever that is allowed.
    spec = specify("#if 0\n#include <torch/extension.h>\n#endif", no_implicit_headers=True)
    assert [(await fresh(fast_build=fast).build(spec, None)).fast for fast in (True, False)] == [True, False]


async def test_builds_that_start_together_read_each_set_of_headers_once(fresh, specify, commands):
    builder = fresh(workers=3)
    specs = [specify(f"int f() {{ return {number}; }}", functions=["f"]) for number in range(3)]
    builds = await asyncio.gather(*(builder.build(spec, None) for spec in specs))
    assert all(build.fast and build.library for build in builds)
    assert commands.preprocessed == 2  # the stock ones and the slim ones
