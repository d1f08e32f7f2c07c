import re
import subprocess
from pathlib import Path

import pytest

from rlkernel.errors import MachineError, UsageError
from rlkernel.grading import machine
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.jail import Jail, Limits
from rlkernel.grading.scheduling import resources


@pytest.mark.parametrize("count", [5, 16, 64])
def test_each_card_times_on_a_core_that_nothing_else_uses(monkeypatch, count):
    monkeypatch.setattr(machine, "cores", lambda: list(range(count)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    parts, build_cores = resources.divide(GraderConfig(gpus=[1, 3], workers=1), gpu=True)
    assert [part.card for part in parts] == ["5", "7"]
    timing = {core for part in parts for core in part.timing_cores}
    assert len(timing) == 2
    assert timing.isdisjoint([*build_cores, *(core for part in parts for core in part.clock_cores)])
    for one, other in (parts, parts[::-1]):
        assert set(one.timing_cores).isdisjoint([*other.working_cores, *other.support_cores])


@pytest.mark.parametrize(
    ("count", "gigabytes", "workers"), [(16, 80, 4), (64, 80, 4), (8, 80, 2), (16, 24, 1), (2, 80, 1)]
)
def test_a_card_has_as_many_workers_as_cores_and_memory_allow(monkeypatch, count, gigabytes, workers):
    monkeypatch.setattr(machine, "cores", lambda: list(range(count)))
    monkeypatch.setattr(machine, "describe_gpu", lambda card: ("GPU-a", gigabytes << 30))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    parts, build_cores = resources.divide(GraderConfig(), gpu=True)
    timing = {core for part in parts for core in part.timing_cores}
    assert (len(parts), len(timing)) == (workers, 1)
    assert len({part.turns_file for part in parts}) == 1
    assert timing.isdisjoint(build_cores)


@pytest.mark.parametrize("pid", [0, 3, 13])
@pytest.mark.parametrize("apart", [1, 8])
def test_no_build_shares_the_timing_cores_hardware(monkeypatch, tmp_path, pid, apart):
    for core in range(16):
        (tmp_path / f"cpu{core}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{core}/topology/thread_siblings_list").write_text(f"{core & ~apart},{core | apart}\n")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "cores", lambda: list(range(16)))
    monkeypatch.setattr("os.getpid", lambda: pid)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (part,), build_cores = resources.divide(GraderConfig(workers=1), gpu=True)
    assert part.clock_cores == [part.timing_cores[0] ^ apart]
    assert sorted(build_cores + part.clock_cores + part.timing_cores) == list(range(16))


def test_what_the_machine_lacks_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(MachineError, match="backend=cpp"):
        resources.divide(GraderConfig(), gpu=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UsageError, match="card 2"):
        resources.divide(GraderConfig(gpus=[2]), gpu=True)
    with pytest.raises(UsageError, match="threads"):
        resources.divide(GraderConfig(threads=10_000), gpu=False)


@pytest.mark.parametrize(
    ("listing", "files", "count"),
    [
        ("0::/job", {"job/cpu.max": "400000 100000", "cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "250000", "cpu/job/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_a_quota_of_either_version_of_cgroups_limits_the_cores(monkeypatch, tmp_path, listing, files, count):
    for name, text in (files | {"own": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    assert len(machine.cores()) == count


@pytest.mark.parametrize(
    ("named", "listing", "cards"),
    [
        (None, "GPU 0: H100 (UUID: GPU-a)\nGPU 1: H100 (UUID: GPU-b)", ["0", "1"]),
        (
            None,
            "GPU 0: H100 (UUID: GPU-a)\n  MIG 3g.40gb     Device  0: (UUID: MIG-x)\n"
            "  MIG 3g.40gb     Device  1: (UUID: MIG-y)\nGPU 1: H100 (UUID: GPU-b)",
            ["MIG-x", "MIG-y", "GPU-b"],
        ),
        ("MIG-y, 2,-1,0", "", ["MIG-y", "2"]),
    ],
)
def test_each_mig_slice_is_a_card(monkeypatch, tmp_path, named, listing, cards):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if named:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    assert machine.visible_gpus() == cards


@pytest.mark.parametrize(
    ("card", "own"), [("GPU-b", ["nvidia12"]), ("GPU-bc", ["nvidia1"]), ("MIG-x", ["nvidia1", "nvidia12"])]
)
def test_a_process_may_open_only_its_own_card(monkeypatch, tmp_path, card, own):
    for bus, uuid, minor in (("0000:18:00.0", "GPU-b", 12), ("0000:2a:00.0", "GPU-bc", 1)):
        (tmp_path / "gpus" / bus).mkdir(parents=True)
        text = f"Model: \t\t NVIDIA H100\nGPU UUID: \t {uuid}\nBus Location: \t {bus}\nDevice Minor: \t {minor}\n"
        (tmp_path / "gpus" / bus / "information").write_text(text)
    for name in ("nvidia1", "nvidia12", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine, "_DRIVER", tmp_path)
    walls = Jail(tmp_path, gpu=True, variables={"CUDA_VISIBLE_DEVICES": card}).walls(Limits(1, 1))
    names = {Path(path).name for path in walls["writable"]}
    assert {name for name in names if name.startswith("nvidia")} == {*own, "nvidiactl", "nvidia-uvm"}


@pytest.mark.gpu
def test_the_first_card_is_named_as_the_driver_lists_it():
    card = machine.first_card()
    (own,) = [file for file in machine.device_files(card) if file[-1].isdigit()]
    listed = subprocess.check_output(["nvidia-smi", "-q", f"--id={card}"], text=True)
    assert card.startswith("GPU-") and own == "/dev/nvidia" + re.search(r"Minor Number\s*: (\d+)", listed)[1]
