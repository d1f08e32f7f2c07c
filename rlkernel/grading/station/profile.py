"""Measures how much of a kernel's time is spent in its own code."""

import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from rlkernel.grading.jobs import Job
from rlkernel.grading.messages import Launch, Trace
from rlkernel.grading.sandbox.child import Child
from rlkernel.grading.station.outcomes import parsed

RUNTIME_FILE = "runtime.so"
# Namespaces of the header-only libraries, whose kernels are compiled into an extension.
_TEMPLATE_LIBRARIES = re.compile(r"_ZN\d+(cutlass|cub|thrust|cute|at_cuda_detail)")
_SAMPLES, _SAMPLE_SECONDS = 60, 3e-4
_DISPATCH_MS = 0.004  # what PyTorch may take to allocate a tensor
_OWN_MATHS = re.compile(r"/lib(m|mvec)[.-]")
_PLUMBING = re.compile(
    r"/(python[\d.]*|lib(python3|torch_python|c10|c|stdc\+\+|gcc_s|gomp|pthread)\b.*|ld-.*)$|/lib-dynload/|^\["
)


@dataclass(frozen=True)
class Profile:
    custom_share: float | None
    has_own_code: bool
    library_calls: list[str]  # that compute, as against those that fill or copy
    launches: list[tuple[Launch, bool]] = field(default_factory=list)  # slowest first, and whether each is its own


def profile_gpu(runner: Child, job: Job) -> Profile:
    launches = [(launch, _is_own(launch, job)) for launch in parsed(runner, list[Launch], runner.call("launches"))]
    # Clearing an output is part of making it, whoever does so.
    counted = [(launch, own) for launch, own in launches if own or "FillFunctor" not in launch.symbol]
    total_ms = sum(launch.ms for launch, _ in counted)
    return Profile(
        custom_share=sum(launch.ms for launch, own in counted if own) / total_ms if total_ms else 0.0,
        has_own_code=any(own for _, own in launches),
        library_calls=[launch.name for launch, own in counted if not own and "_copy_kernel" not in launch.symbol],
        launches=launches,
    )


def _is_own(launch: Launch, job: Job) -> bool:
    if launch.symbol.startswith("_ZN2at6native"):
        return False
    if not job.rules.libraries and _TEMPLATE_LIBRARIES.match(launch.symbol):
        return False
    if any(launch.symbol.encode(errors="replace") in (build.library or b"") for build in job.builds.values()):
        return True
    name = re.escape(launch.name.partition("<")[0].rpartition("::")[2])  # compiled by Triton or NVRTC
    return bool(name and re.search(rf"\b(def|void)\s+(__launch_bounds__\([^)]*\)\s*)?{name}\s*\(", job.kernel))


def profile_cpu(runner: Child, trace: Trace, kernel_ms: float) -> Profile:
    """Stops the runner at random moments, and looks whose code each of its threads is in."""
    try:
        counts, has_library = _sample(runner)
    except PermissionError:  # this machine, or the kernel, forbids a look at its threads
        return Profile(0.0 if trace.compute_ops else None, True, [])
    library = sum(count for owner, count in counts.items() if owner not in ("own", "plumbing"))
    if not trace.compute_ops:
        allocating = (trace.fill_ms * 2 + trace.ops * _DISPATCH_MS) / kernel_ms * counts.total()
        library = max(0, library - round(allocating))
    if not trace.compute_ops and library <= counts.total() // 10:
        return Profile(float(has_library), has_library, [])
    names = [owner for owner, _ in counts.most_common() if owner not in ("own", "plumbing")]
    unseen = not trace.compute_ops and not trace.copies  # the library was reached around PyTorch's dispatcher
    has_own_code = has_library and (counts["own"] > 0 or not unseen)
    share = counts["own"] / (counts["own"] + library) if library else float(has_library)
    return Profile(share, has_own_code, names[:1] if unseen else [])


def _sample(runner: Child) -> tuple[Counter[str], bool]:
    process = Path(f"/proc/{runner.group.leader}")
    addresses: list[int] = []
    runner.ask("spin", 2 * _SAMPLES * _SAMPLE_SECONDS)
    while not runner.channel.ready() and len(addresses) < 20 * _SAMPLES:
        time.sleep(random.uniform(0.5, 1.5) * _SAMPLE_SECONDS * (1 + len(addresses) / _SAMPLES))
        runner.pause()
        for file in process.glob("task/*/syscall"):
            try:
                words = file.read_text().split()
            except (FileNotFoundError, ProcessLookupError):
                continue
            if words[0] == "-1":  # in no system call: the stack pointer and the program counter follow
                addresses.append(int(words[2], 16))
        runner.resume()
        runner.enforce()
    parsed(runner, type(None), runner.answer())
    mappings = []
    for line in (process / "maps").read_text(errors="replace").splitlines():
        span, access, _, _, _, *name = line.split(maxsplit=5)
        if "x" in access:
            mappings.append((range(*(int(end, 16) for end in span.split("-"))), "".join(name)))

    def owner(file: str) -> str:
        if file.startswith(f"{runner.scratch}/"):
            return "plumbing" if file.endswith(RUNTIME_FILE) else "own"
        if not file or _OWN_MATHS.search(file):
            return "own" if has_library else "plumbing"
        return "plumbing" if _PLUMBING.search(file) else Path(file).name

    has_library = any(file.startswith(f"{runner.scratch}/") and not file.endswith(RUNTIME_FILE) for _, file in mappings)
    files = (next((file for span, file in mappings if address in span), "[gone]") for address in addresses)
    return Counter(map(owner, files)), has_library
