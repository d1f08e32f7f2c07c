"""Puts runs, styles and scripts into one file."""

import base64
import hashlib
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from rlkernel.data.database import storable
from rlkernel.data.journal import read_journal
from rlkernel.errors import UsageError
from rlkernel.report.html.chunks import Chunks, as_json
from rlkernel.report.html.runs import describe_run
from rlkernel.report.html.scores import search_scores
from rlkernel.report.html.trees import MAX_PAGE_NODES

REPORT_NAME = "report.html"
MAX_RUNS = 64
DEFAULT_CODE_MB = 40

_HERE = Path(__file__).parent
# They run as one module, in this order.
_SCRIPTS = ("dom", "words", "data", "charts", "code", "attempt", "tree", "problem", "lessons", "run", "compare", "main")


def write_report(
    run_dirs: Sequence[Path], out: Path, *, names: Sequence[str] = (), code_mb: float = DEFAULT_CODE_MB
) -> list[dict[str, Any]]:
    """Replaces `out` in one step, and returns what the page says of each run. Safe while the runs are going on."""
    if len(run_dirs) > MAX_RUNS:
        raise UsageError(f"a report holds at most {MAX_RUNS} runs, not {len(run_dirs)}")
    if names and len(names) != len(run_dirs):
        raise UsageError(f"give a name for each run: there are {len(names)} names for {len(run_dirs)} runs")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UsageError(f"{out} cannot be the report: name a file that ends in .html")
    chunks = Chunks()
    room = MAX_PAGE_NODES // len(run_dirs), int(code_mb * 1e6) // len(run_dirs)
    runs = [
        {"name": storable(name), **_describe(run_dir, chunks, *room)}
        for run_dir, name in zip(run_dirs, names or _folder_names(run_dirs), strict=True)
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        draft.write_text(_render(runs, chunks.finish()), encoding="utf-8")
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    return runs


def _describe(run_dir: Path, chunks: Chunks, max_nodes: int, max_chars: int) -> dict[str, Any]:
    with read_journal(run_dir) as journal:
        run = describe_run(journal, chunks, max_nodes, max_chars)
    return run | {"scores": search_scores([problem.get("best") for problem in run["problems"]])}


def _folder_names(run_dirs: Sequence[Path]) -> list[str]:
    """With as few of their parents as tell them apart: a page that is passed on should not give away paths."""
    folders = [run_dir.resolve().parts for run_dir in run_dirs]
    depth = 1
    while len({parts[-depth:] for parts in folders}) < len(set(folders)):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in folders]


def _render(runs: list[dict[str, Any]], chunks: list[str]) -> str:
    style = _read("static/report.css")
    script = "\n".join(_read(f"static/{name}.js") for name in _SCRIPTS)
    overview = as_json({"runs": runs, "written_at": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"})
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return template.from_string(_read("report.html.jinja")).render(
        title=", ".join(run["name"] for run in runs),
        # The browser then refuses every request, any script or style but these two, and markup made from strings.
        policy=f"default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; style-src {_digest(style)}; "
        f"script-src {_digest(script)}; require-trusted-types-for 'script'",
        style=style,
        script=script,
        overview=overview.decode().replace("<", r"\u003c"),  # so that no text can end its element
        chunks=chunks,
    )


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
