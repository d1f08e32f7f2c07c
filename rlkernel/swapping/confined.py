"""Runs a comparison in the sandbox, since it runs model-written kernels."""

import asyncio
import importlib.util
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from huggingface_hub import snapshot_download
from pydantic import ValidationError

import rlkernel
from rlkernel.errors import MachineError, UsageError
from rlkernel.files import expand_home
from rlkernel.grading import machine
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.confine import obstacle
from rlkernel.grading.sandbox.jail import Jail, Limits, remove_scratch
from rlkernel.grading.scheduling.local import INDUCTOR_SETTINGS
from rlkernel.problems.model.paths import function_in
from rlkernel.swapping.config import SwapConfig, SwapReport
from rlkernel.swapping.exports import find_kernels, write_choice
from rlkernel.text import one_line, printable

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_PASSED_ON = ("OMP_NUM_THREADS", "TORCH_CUDA_ARCH_LIST")
_MOST_REPORT_BYTES = 1 << 22


def measure_swaps(config: SwapConfig) -> SwapReport:
    """Stores its choice beside the kernels. Raises `UsageError` or `MachineError`."""
    kernels = find_kernels(config.kernels)
    if len({(kernel.backend == "cpp", kernel.mode) for kernel in kernels}) > 1:
        raise UsageError(f"{config.kernels} mixes kernels for a CPU and a GPU, or for training and evaluation")
    if config.sandbox and (reason := obstacle()):
        raise MachineError(
            f"this machine cannot confine untrusted code: {reason}. "
            "On a machine that holds nothing of value, sandbox=false runs it unconfined"
        )
    gpu = kernels[0].backend != "cpp"
    card = machine.first_card() if gpu else ""
    scratch = Path(tempfile.mkdtemp(prefix="rlkernel-"))
    try:
        files, path, has_weights = _model_files(config)
        # The confined process may read these few files, and not their neighbours, such as a file of keys.
        readable = _link(files, scratch) + _link({"rlkernel": Path(rlkernel.__file__).parent}, scratch / ".packages")
        readable += _link({kernel.name: kernel.folder for kernel in kernels}, scratch / ".kernels")
        if (library := importlib.util.find_spec("transformers")) and library.origin:
            readable.append(str(Path(library.origin).parent.parent))
        inside = {
            "kernels": scratch / ".kernels",
            "problems": config.problems.model_copy(update={"path": path, "revision": None}),
            "random_weights": not has_weights,
        }
        (scratch / ".config").write_text(config.model_copy(update=inside).model_dump_json(), encoding="utf-8")
        report = _run(Jail(scratch, gpu=gpu, enabled=config.sandbox, readable=tuple(readable)), card, config)
    finally:
        remove_scratch(scratch)
    if config.choose:
        write_choice(kernels, report.eager.kept, report.compile.kept if report.compile else None)
    return report


def _model_files(config: SwapConfig) -> tuple[dict[str, Path], str, bool]:
    """Its files by the names that they get in the scratch folder, its path there, and whether it has weights."""
    problems = config.problems
    if missing := [path for path in config.reads if not path.exists()]:
        raise UsageError(f"reads: there is no {missing[0]}")
    files = {os.path.relpath(path): path for path in config.reads}
    if named := function_in(problems.path or ""):
        folder = named[0].parent
        beside = [named[0], *folder.glob("*.py"), *(file.parent for file in folder.glob("*/__init__.py"))]
        place = Path(os.path.relpath(folder))
        place = Path(".function") if ".." in place.parts else place
        return files | {str(place / path.name): path for path in beside}, f"{place / named[0].name}:{named[1]}", True
    patterns = ["config.json", *["*.py"] * bool(problems.trust_remote_code)]
    patterns += [] if config.random_weights else ["*.index.json", *_WEIGHTS]
    folder = expand_home(problems.path or "")
    if folder.is_file():
        return files | {".checkpoint/config.json": folder}, ".checkpoint", False
    if not folder.is_dir():
        folder = _download(problems.path or "", problems.revision, patterns)
    found = [path for pattern in patterns for path in folder.glob(pattern)]
    if not (folder / "config.json").is_file():
        raise UsageError(f"problems.path: {problems.path} has no config.json")
    has_weights = any(path.match(pattern) for path in found for pattern in _WEIGHTS)
    return files | {f".checkpoint/{path.name}": path for path in found}, ".checkpoint", has_weights


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Weights in PyTorch's own format are fetched only where there are no safetensors."""
    try:
        for wanted in ([pattern for pattern in patterns if pattern != _WEIGHTS[1]], patterns):
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
            if wanted == patterns or any(folder.glob(_WEIGHTS[0])):
                break
    except Exception as error:
        raise UsageError(f"cannot load the model {name}: {one_line(str(error), 400)}") from error
    return folder


def _link(files: dict[str, Path], folder: Path) -> list[str]:
    """Returns their real paths. A name outside `folder`, or within one that is linked already, needs no link."""
    for name in sorted(files):
        link = folder / name
        if link.resolve().is_relative_to(folder.resolve()) and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(files[name].resolve())
    return [str(path.resolve()) for path in files.values()]


def _run(jail: Jail, card: str, config: SwapConfig) -> SwapReport:
    memory_bytes = machine.memory_bytes() * 9 // 10
    limits = Limits(
        config.timeout_s, memory_bytes, processes=256, threads=8192, scratch_bytes=16 << 30, scratch_files=200_000
    )
    paths = [str(jail.scratch / ".packages"), *map(os.path.abspath, filter(None, sys.path))]
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | INDUCTOR_SETTINGS
    variables |= {"CUDA_VISIBLE_DEVICES": card}
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-P", "-m", "rlkernel.swapping.comparison", ".config", ".report", ".error"]
    finished = asyncio.run(Commands().run(command, replace(jail, variables=variables), limits))
    if finished.timed_out or finished.exceeded:
        raise MachineError(f"the measurement passed {finished.exceeded or f'timeout_s={config.timeout_s:g}'}")
    if error := _read(jail.scratch / ".error"):
        raise UsageError(
            one_line(error.decode(errors="replace").replace(".checkpoint", config.problems.path or ""), 1000)
        )
    try:
        return SwapReport.model_validate_json(_read(jail.scratch / ".report"))
    except ValidationError:
        printed = printable("\n".join(line[:400] for line in finished.output.splitlines()[-25:]))
        is_unread = config.sandbox and ("PermissionError" in printed or "FileNotFoundError" in printed)
        hint = "\nIf your function opens files, name them with reads=[...]." * is_unread
        raise MachineError(f"the measurement ended with code {finished.returncode}:\n{printed}{hint}") from None


def _read(path: Path) -> bytes:
    if not path.is_file() or path.is_symlink():
        return b""
    with path.open("rb") as file:
        return file.read(_MOST_REPORT_BYTES)
