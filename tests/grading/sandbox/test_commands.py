import asyncio
import os
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.group import ProcessGroup
from rlkernel.grading.sandbox.jail import Jail, Limits

LIMITS = Limits(seconds=60, memory_bytes=1 << 30)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "scratch").mkdir()

    def python(code, *, enabled=True, **limits):
        jail = Jail(tmp_path / "scratch", enabled=enabled)
        return Commands().run([sys.executable, "-S", "-c", code], jail, replace(LIMITS, **limits))

    return python


async def test_scratch_can_be_written(run, tmp_path):
    assert (await run("open('made', 'w').write('x')")).returncode == 0
    assert (tmp_path / "scratch" / "made").read_text() == "x"


@pytest.mark.parametrize(
    "act", ["open(p).read()", "open(p, 'a')", "os.truncate(p, 0)", "os.unlink(p)", "os.link(p, 'l')"]
)
async def test_other_files_are_out_of_reach(run, tmp_path, act):
    (tmp_path / "secret").write_text("key")
    code = f"import os; p = {str(tmp_path / 'secret')!r}; {act}"
    assert "Error" in (await run(code)).output
    assert (tmp_path / "secret").read_text() == "key"
    assert (await run(code, enabled=False)).returncode == 0


async def test_there_is_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()!r})"
        assert "PermissionError" in (await run(code)).output
        assert (await run(code, enabled=False)).returncode == 0


async def test_the_environment_is_clean(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    assert "sk-secret" not in (await run("import os; print(os.environ)")).output
    assert "PermissionError" in (await run("import os; open(f'/proc/{os.getppid()}/environ').read()")).output


@pytest.mark.parametrize(
    ("code", "limits", "words"),
    [
        ("x = b'1' * (300 << 20); time.sleep(50)", {"memory_bytes": 100 << 20}, "memory"),
        ("[os.fork() for _ in range(4)]; time.sleep(50)", {"processes": 8}, "processes"),
        ("print('x' * (2 << 20), flush=True); time.sleep(50)", {"output_bytes": 1 << 20}, "printed output"),
        ("[open(str(i), 'w') for i in range(99)]; time.sleep(50)", {"scratch_files": 50}, "files"),
    ],
)
async def test_limits_end_a_command(run, code, limits, words):
    assert words in (await run(f"import os, time; {code}", **limits)).exceeded


async def test_an_endless_command_times_out(run):
    assert (await run("while True: pass", seconds=0.3)).timed_out


async def test_a_daemon_does_not_outlive_its_command(run):
    code = "import os, time\nif pid := os.fork(): print(pid)\nelse: os.setsid(); time.sleep(600)"
    pid = int((await run(code)).output)
    async with asyncio.timeout(30):
        while psutil.pid_exists(pid) and "zombie" not in str(
            next((p for p in psutil.process_iter() if p.pid == pid), "")
        ):
            await asyncio.sleep(0.05)


def test_a_process_that_is_let_go_during_a_pause_is_woken(tmp_path):
    commands = Commands()
    with (
        (tmp_path / "output").open("w") as output,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process,
    ):
        with commands.pausing(ProcessGroup(process.pid, tmp_path, output.fileno())):
            commands.pause(True)
        try:
            assert process.communicate(b"awake", timeout=60)[0] == b"awake"
        finally:
            process.kill()


async def test_a_nice_command_gives_way_and_its_caller_does_not(tmp_path):
    before = os.nice(0)
    code = "import os, time\nwhile os.nice(0) < 19: time.sleep(0.01)"
    finished = await Commands(niceness=19).run(
        [sys.executable, "-S", "-c", code], Jail(tmp_path, enabled=False), LIMITS
    )
    assert (finished.returncode, os.nice(0)) == (0, before)
