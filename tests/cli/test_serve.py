"""The real command with the real grader."""

import asyncio
import json
import os
import signal
import sys

import psutil
import pytest

from rlkernel.cli.main import main
from rlkernel.errors import MachineError
from rlkernel.grading import AsyncClient
from rlkernel.training.rewards import KernelReward
from rlkernel.types import Rules
from scripts.bench_soak import KINDS, PROBLEM, kernel


async def test_a_server_grades_and_leaves_nothing_behind(cache_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RLKERNEL_TOKEN", "a-token-of-enough-length")
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "p.py").write_text(PROBLEM)
    (tmp_path / "k.py").write_text(kernel("right", 0))
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "rlkernel", "serve", "port=0", "backend=cpp", "grace_s=600"),
        f"grader.cache_dir={cache_dir}",
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": ""},
    )
    try:
        url = (await server.stdout.readline()).decode().split()[-1]
        client = AsyncClient(url, patience_s=0)
        kinds = ["segfault", "right", "typo"]
        verdicts = await client.grade_many((PROBLEM, kernel(kind, 0)) for kind in kinds)
        assert [verdict.status for verdict in verdicts] == [KINDS[kind][1] for kind in kinds]
        assert (await client.vet(PROBLEM.replace("x * 2", "x * 0"))).fault
        with pytest.raises(MachineError, match="no NVIDIA GPU"):
            await client.grade(PROBLEM, "", Rules(backend="cuda"))

        line = ["grade", f"problem={tmp_path}/p.py", f"kernel={tmp_path}/k.py", "backend=cpp", "output=json"]
        assert await asyncio.to_thread(main, [*line, f"grader.url={url}"]) == 0
        assert json.loads(capsys.readouterr().out) == verdicts[1].model_dump()
        replies = [f"```python{kernel(kind, 0)}```" for kind in kinds]
        rewards = await asyncio.to_thread(KernelReward(url), replies, replies, problem=[PROBLEM] * 3)
        assert rewards[0] == rewards[2] == 0 < rewards[1]

        hanging = asyncio.ensure_future(client.grade(PROBLEM, kernel("sleep_with_child", 0)))
        while not (await client.health()).queued:
            await asyncio.sleep(0.05)
        helpers = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGTERM)
        assert b"stopping" in await server.stderr.readline()
        server.send_signal(signal.SIGINT)
        with pytest.raises(MachineError, match="stopping"):
            await hanging
        assert (await server.stderr.read(), await server.wait()) == (b"", 0)
    finally:
        if server.returncode is None:
            server.kill()
    assert helpers and not [one for one in helpers if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("override", "cause"),
    [("host=0.0.0.0", "RLKERNEL_TOKEN"), ("grader=remote", "host= and port="), ("port=70000", "port")],
)
def test_a_bad_setting_stops_it_at_once(monkeypatch, capsys, override, cause):
    monkeypatch.delenv("RLKERNEL_TOKEN", raising=False)
    assert main(["serve", override]) == 2
    assert cause in capsys.readouterr().err
