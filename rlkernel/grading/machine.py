"""This job's share of the machine: its cores, memory and cards."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

MIN_DRIVER = 555  # the first with cuCtxRecordEvent, by which one timer covers every stream
_CPUS = Path("/sys/devices/system/cpu")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_DEVICES, _DRIVER = Path("/dev"), Path("/proc/driver/nvidia")
_ASK_UUID = """
import ctypes, uuid
cuda, device, whole, own = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), *map(ctypes.create_string_buffer, (16, 16))
assert not (cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0))
assert not (cuda.cuDeviceGetUuid(whole, device) or cuda.cuDeviceGetUuid_v2(own, device))
assert whole.raw == own.raw  # they differ on a MIG slice
print(f"GPU-{uuid.UUID(bytes=own.raw)}")
"""


def cores() -> list[int]:
    """Those that the job may run on, no more of them than its CPU quota pays for."""
    allowed = sorted(os.sched_getaffinity(0))
    version_1 = zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), _cgroup_values("cpu", "cpu.cfs_period_us"), strict=True)
    limits = [*_cgroup_values("", "cpu.max"), *(quota + period for quota, period in version_1)]
    quotas = [int(quota) / int(period) for quota, period in limits if quota not in ("max", "-1")]
    return allowed[: max(1, int(min([len(allowed), *quotas])))]


def physical_cores(logical: list[int]) -> list[list[int]]:
    """Groups those that are hardware threads of one core, and so slow each other down."""
    groups: dict[str | int, list[int]] = {}
    for core in logical:
        siblings = _CPUS / f"cpu{core}/topology/thread_siblings_list"
        groups.setdefault(siblings.read_text() if siblings.exists() else core, []).append(core)
    return list(groups.values())


def memory_bytes() -> int:
    limits = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for (limit,) in limits if limit != "max")])


def waited_ms(pid: int) -> float:
    """How long a process's main thread has been ready to run, but without a core."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e6
    except OSError:  # Linux can be built without it
        return 0.0


def first_card() -> str:
    """A value of CUDA_VISIBLE_DEVICES for the first visible card alone, which holds where the others are closed off.

    Only CUDA knows its own numbers. Asking it also makes /dev/nvidia-uvm after a boot, which a confined process cannot.
    """
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    asked = subprocess.run([sys.executable, "-ISc", _ASK_UUID], capture_output=True, text=True, check=False)
    return named if asked.returncode else asked.stdout.strip()


def device_files(card: str) -> list[str]:
    """What CUDA needs for a value of CUDA_VISIBLE_DEVICES. If that is one card's UUID, they leave out other cards'."""
    files = list(_DEVICES.glob("nvidia*"))
    for listing in _DRIVER.glob("gpus/*/information"):
        if own := re.search(
            rf"(?s)UUID:[ \t]+{re.escape(card)}\n.*Minor:\s+(\d+)", listing.read_text(errors="replace")
        ):
            files = [file for file in files if file.name == f"nvidia{own[1]}" or not file.name[-1].isdigit()]
    return [*map(str, files), "/dev/dxg"]


def visible_gpus() -> list[str]:
    """One value of CUDA_VISIBLE_DEVICES for each card that the job may use. A MIG slice counts as a card."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cards = filter(None, map(str.strip, named.split(",")))
        return list(takewhile(lambda card: not card.startswith("-"), cards))  # CUDA stops at a negative number
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    # Each card's own UUID, and then those of its slices. Once there are slices, CUDA's numbers are not nvidia-smi's.
    uuids = [re.findall(r"\(UUID: ([^)]+)\)", card) for card in re.split(r"(?m)^GPU ", listing)[1:]]
    if any(card[1:] for card in uuids):
        return [uuid for card in uuids for uuid in card[1:] or card]
    return [str(index) for index in range(len(uuids))]


def describe_gpu(card: str) -> tuple[str, int | None]:
    """For one of `visible_gpus`: the name that every job knows it by, and its bytes if they are listed."""
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    listing = (
        subprocess.run(query, capture_output=True, text=True, check=False).stdout if shutil.which(query[0]) else ""
    )
    listed = re.match(r"(GPU-[\w-]+), (\d+)", listing)
    return (listed[1], int(listed[2]) << 20) if listed and not card.startswith("MIG") else (card, None)


def _cgroup_values(controller: str, name: str) -> list[list[str]]:
    """The words of one control file, in our cgroup and in each above it."""
    values = []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                files = [_CGROUPS / controller / folder / name for folder in (own, *own.parents)]
                values += [file.read_text().split() for file in files if file.exists()]
    return values
