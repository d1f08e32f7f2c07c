"""Several device workers on one device, with the real grader."""

import asyncio
import fcntl
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from rlkernel.grading.config import GraderConfig
from rlkernel.grading.device.devices import Gpu
from rlkernel.grading.scheduling.local import LocalGrader
from rlkernel.grading.worker.turns import _Lock
from rlkernel.types import Rules, Status
from tests.grading.http.served import until
from tests.grading.scheduling.test_local import LENIENT, kernel, problem

WORKER = """
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from rlkernel.grading.worker.turns import Turns

def say(word):
    with open(sys.argv[2], "a") as log:
        log.write(f"{sys.argv[3]} {word}\\n")

@contextmanager
def stopped():
    say("stopped")
    yield
    say("resumed")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
turns, entered = Turns(Path(sys.argv[1]), stopped, lambda: say("evicted")), []
for line in sys.stdin:
    if line.strip() == "leave":
        say("left")
        entered.pop().__exit__(None, None, None)
    elif line.strip() == "deafen":
        signal.signal(signal.SIGURG, signal.SIG_IGN)
    elif line.startswith("turns."):
        entered.append(eval(line))
        entered[-1].__enter__()
        say(line.strip())
    print(turns.had_company(), flush=True)
"""


class Worker:
    def __init__(self, folder, name):
        command = [sys.executable, "-c", WORKER, folder / "turns", folder / "log", name]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.do("")

    def tell(self, line):
        self.process.stdin.write(f"{line}\n")

    def answer(self):
        return self.process.stdout.readline().strip() == "True"

    def do(self, line):
        self.tell(line)
        return self.answer()


def is_free(file, lock):
    with file.open() as opened, suppress(BlockingIOError):
        fcntl.lockf(opened, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, lock)
        return True
    return False


@pytest.fixture
def pair(tmp_path):
    workers = [Worker(tmp_path, name) for name in "ab"]
    yield *workers, lambda: (tmp_path / "log").read_text().splitlines()
    for worker in workers:
        worker.process.kill()
        worker.process.communicate()


def test_a_neighbour_is_stopped_for_as_long_as_one_times_or_lives(pair):
    a, b, log = pair
    a.do("turns.others_stopped()")
    assert log() == ["b stopped", "a turns.others_stopped()"]
    a.process.kill()
    b.do("turns.others_stopped()")
    assert log()[2:] == ["b resumed", "b turns.others_stopped()"]


async def test_a_worker_that_is_told_to_end_does_not_wait_for_the_one_that_times(pair, tmp_path):
    a, b, log = pair
    b.do("deafen")  # so that it asks for a turn of its own before it hears of a's
    a.tell("turns.others_stopped()")
    await until(lambda: not is_free(tmp_path / "turns", _Lock.RUN_QUEUE))
    b.tell("turns.others_stopped()")
    a.answer()
    b.process.send_signal(signal.SIGINT)
    assert b.process.wait(timeout=30) == -signal.SIGINT
    assert "b turns.others_stopped()" not in log()


def test_a_job_alone_waits_for_the_neighbours_job_and_its_memory(pair):
    a, b, log = pair
    b.do("turns.job(alone=False)")
    a.tell("turns.job(alone=True)")
    b.do("leave")
    assert not a.answer()
    assert log()[1:] == ["b left", "b evicted", "a turns.job(alone=True)"]
    b.tell("turns.job(alone=False)")
    a.do("leave")
    b.answer()
    assert log()[4:] == ["a left", "a evicted", "b turns.job(alone=False)"]


def test_a_job_knows_of_one_that_came_and_went(pair):
    a, b, _ = pair
    assert not a.do("turns.job(alone=False)")
    assert b.do("turns.job(alone=False)")
    b.do("leave")
    assert a.do("")


async def test_a_kernel_that_sleeps_holds_up_nobody():
    config = GraderConfig(workers=2, timeout_s=600, build_timeout_s=600)
    sleeper = kernel("__import__('time').sleep(600)")
    async with LocalGrader(config) as grader:
        asleep = asyncio.create_task(grader.grade(problem(), sleeper, LENIENT))
        others = [kernel(), kernel("x"), kernel("__import__('os').abort()"), kernel("self.weight * x")]
        verdicts = [await grader.grade(problem(), one, LENIENT) for one in others]
        assert [one.status for one in verdicts] == [Status.OK, Status.WRONG, Status.RUNTIME_ERROR, Status.OK]
        assert not asleep.done()
        asleep.cancel()


async def test_a_kernel_that_runs_out_of_its_share_of_memory_is_tried_again_alone(monkeypatch):
    monkeypatch.setattr("rlkernel.grading.machine.memory_bytes", lambda: 4 << 30)  # 2 GiB alone, and 1 beside another
    greedy = kernel("(globals().setdefault('kept', []) or kept.append(torch.ones(300 << 20)), x * self.weight)[1]")
    async with LocalGrader(GraderConfig(workers=2)) as grader:
        assert (await grader.grade(problem(), greedy, LENIENT)).status is Status.OK


async def test_a_kernel_that_the_system_kills_beside_another_is_tried_again_alone():
    """It names its process and waits in its first call, until the test has killed one and woken the next."""
    waiting = """
import ctypes, functools, signal
@functools.cache
def wait():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    ctypes.CDLL(None).prctl(15, b"victim")
    signal.sigwait([signal.SIGUSR1])
"""

    def victims():
        ours = {process.pid for process in psutil.Process().children(recursive=True)}
        return [one for one in psutil.process_iter(["name"]) if one.pid in ours and one.info["name"] == "victim"]

    async with LocalGrader(GraderConfig(workers=2)) as grader:
        graded = asyncio.create_task(grader.grade(problem(), kernel("wait() or x * self.weight", waiting), LENIENT))
        await until(victims)
        await grader.vet(problem("x + 1"), LENIENT)
        (first,) = victims()
        first.kill()
        await until(lambda: graded.done() or set(victims()) - {first})
        for second in victims():
            second.send_signal(signal.SIGUSR1)
        assert (await graded).status is Status.OK


@pytest.mark.gpu
def test_a_card_is_not_idle_while_a_stopped_process_has_work_on_it():
    source = "import torch; torch.cuda._sleep(int(8e9)); print(flush=True); torch.cuda.synchronize()"
    device = Gpu()
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            neighbour.send_signal(signal.SIGSTOP)
            assert not any(device.falls_idle(0.05) for _ in range(20))
            assert device.falls_idle(60)
        finally:
            neighbour.kill()


@pytest.mark.gpu
async def test_no_neighbour_on_the_card_changes_a_status():
    def hog(share):
        size = f"int(torch.cuda.mem_get_info()[0] * {share})"
        return kernel(before=f"import torch\nkept = torch.empty({size}, dtype=torch.uint8, device='cuda')")

    large = problem(inputs="torch.rand(1 << 18, 256)")
    cases = {
        kernel("torch.cuda._sleep(1 << 40) or x"): Status.TIMEOUT,
        kernel("x[torch.tensor([1 << 30], device=x.device)]"): Status.RUNTIME_ERROR,
        hog(1.5): Status.RUNTIME_ERROR,
        hog(0.9): Status.OK,
        **{kernel(before=f"# {number}"): Status.OK for number in range(6)},
    }
    async with LocalGrader(GraderConfig(workers=4, timeout_s=5)) as grader:
        verdicts = await asyncio.gather(*(grader.grade(large, one, Rules(require_kernel=False)) for one in cases))
    assert [one.status for one in verdicts] == list(cases.values()), [one.feedback for one in verdicts]
