"""The folder of one exported kernel: what it says of the winner, and the code that guards it."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rlkernel.data.card import TEMPLATES
from rlkernel.data.views.shipped.guard.graded import source_digest
from rlkernel.grading.languages import LANGUAGES
from rlkernel.problems.licenses import all_of
from rlkernel.problems.matching import GRADED_NAME, WINNER_NAME
from rlkernel.types import Verdict, Vetting

KERNELS_NAME = "kernels"

_SHIPPED = Path(__file__).with_name("shipped")
_OF_VETTING = {"threads", "mode", "workloads", "size_ranges", "writes", "remembers"}
_OF_VERDICT = {"right_on_any_stream", "right_in_cuda_graph", "baseline_used"}
_OF_VERDICT |= {"error", "error_bound", "worst_error", "worst_error_bound", "reference_error"}
_OF_VERDICT |= {"speedup_low", "speedup_high"}
_OF_ROW = ("problem_id", "backend", "hardware", "precision", "backward", "grader_version")


def findings(vetting: Vetting | None, verdict: Verdict) -> dict[str, Any]:
    """What the guard and the README need, beyond a row's columns."""
    vetting = vetting or Vetting(hardware="", precision="fp32", grader_version="")
    found = vetting.model_dump(include=_OF_VETTING) | verdict.model_dump(include=_OF_VERDICT)
    timings = [timing.model_dump() for timing in verdict.workloads or ()]
    eager_ms = verdict.baseline_ms if (verdict.baseline_used or verdict.baseline) == "eager" else None
    return found | {"mode": verdict.mode or vetting.mode or "train", "timings": timings, "eager_ms": eager_ms}


def with_files(row: dict[str, Any]) -> dict[str, Any]:
    """Adds `graded`, and the hashes by which a later export knows this one's files, whatever it would write itself."""
    sources = {"problem.py": row["problem"], WINNER_NAME: row["code"]}
    graded = {name: row[name] for name in _OF_ROW} | row["findings"]
    graded["sha256"] = {name: source_digest(source) for name, source in sources.items()}
    row = row | {"graded": json.dumps(graded, indent=2) + "\n"}
    return row | {"file_hashes": json.dumps({name: _hash(content) for name, content in _contents(row).items()})}


def files_of(row: dict[str, Any]) -> Iterator[tuple[Path, bytes]]:
    """By path under the view's folder."""
    return ((Path(row["file"]).parent / name, content) for name, content in _contents(row).items())


def hashes_of(row: dict[str, Any]) -> Iterator[tuple[Path, str]]:
    """Of the files that were written for a row. In format 1, those were the bare winner and its problem."""
    bare = {"kernel.py": _hash(row["code"].encode()), "problem.py": _hash(row["problem"].encode())}
    if re.fullmatch(rf"{KERNELS_NAME}/[\w-]*/?kernel\.py", row["file"]):
        for name, digest in (json.loads(row["file_hashes"]) if "file_hashes" in row else bare).items():
            if re.fullmatch(r"(guard/)?\w+\.\w+", name):
                yield Path(row["file"]).parent / name, digest


def has_hash(file: Path, digest: str) -> bool:
    return file.is_file() and _hash(file.read_bytes()) == digest


def _contents(row: dict[str, Any]) -> dict[str, bytes]:
    graded = json.loads(row["graded"])
    texts = {
        "problem.py": row["problem"],
        WINNER_NAME: row["code"],
        GRADED_NAME: row["graded"],
        "README.md": TEMPLATES.get_template("kernel_readme.md.jinja").render(
            row=row, graded=graded, language=LANGUAGES[row["backend"]]
        ),
        "__init__.py": "from .kernel import ModelNew, layers, problem  # noqa: F401\n",
        "metadata.json": _hub_metadata(row),
    }
    return {name: text.encode() for name, text in texts.items()} | _shipped()


def _hub_metadata(row: dict[str, Any]) -> str:
    """What Hugging Face `kernels` reads. It takes two folders with one `id` for the same."""
    words = re.findall(r"[a-z\d]+", Path(row["file"]).parent.name.lower())
    digest = _hash(row["graded"].encode() + b"".join(_shipped().values()))[:16]
    metadata: dict[str, Any] = {
        "name": "-".join(["rlkernel", *words]),
        "id": f"_rlkernel_{digest}",
        "version": 1,
        "license": all_of(row["problem_license"], row.get("kernel_license")) or "unknown",
        "python-depends": [],
        "backend": {"type": "cpu" if row["backend"] == "cpp" else "cuda"},
    }
    return json.dumps(metadata, indent=2) + "\n"


@cache
def _shipped() -> dict[str, bytes]:
    files = [*sorted(_SHIPPED.glob("guard/*.py")), _SHIPPED / "kernel.py"]
    return {file.relative_to(_SHIPPED).as_posix(): file.read_bytes() for file in files}


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
