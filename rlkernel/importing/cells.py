"""Reads one cell: a kernel, a problem, a licence, a claimed speedup or a back end, however it was written."""

import math
import re
from pathlib import Path
from typing import Any

from rlkernel.data.tables import NOT_UTF8, Skip
from rlkernel.data.views.foreign import problem_in, unpacked
from rlkernel.errors import UsageError
from rlkernel.files import expand_home
from rlkernel.grading.config import MAX_SOURCE_BYTES
from rlkernel.grading.languages import LANGUAGES
from rlkernel.problems.files import read_source
from rlkernel.search.excerpts import DEFINES_KERNEL
from rlkernel.search.markup import parse_python, read_markup
from rlkernel.search.replies import kernel_in
from rlkernel.text import clipped, normalized, one_line, storable

MAX_LABEL_CHARS = 300

_NO_VALUE = {"", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "none", "null"}
_SPEEDUP = re.compile(
    r"[~\u2248]?\s*[x\u00d7]?\s*\+?(\d*[.,]?\d+(?:e[+-]?\d+)?)\s*(?:[x\u00d7]|times)?(?:\s+(?:faster|speedup))?"
)
_THOUSANDS = re.compile(r"(?<=\d)([,. ])(\d{3})(?=(?!\1)[.,]\d)")  # where a decimal mark follows
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_BACKEND_NAMES = {"c++": "cpp", "cpu": "cpp", "c": "cpp", "cu": "cuda", "cuda c": "cuda", "cuda c++": "cuda"}
_ANSWERERS = {"assistant", "gpt", "model"}
_NO_BACKEND = {"python", "py", "pytorch", "torch", "gpu", "unknown"}
_CUDA = re.compile(r"__global__|<<<|#\s*include\s*[<\"](?:cuda|cublas|cudnn|cutlass|cub/|thrust/|ATen/cuda|c10/cuda)")
_CPU = re.compile(r"pragma\s+omp|immintrin\.h|arm_neon\.h|at::parallel_for")
_EXTENSION = re.compile(r"cpp_sources|load_inline\s*\(")


def label(cell: Any) -> str | None:
    """A short name on one line, such as an author's."""
    if isinstance(cell, list):
        cell = ", ".join(filter(None, map(label, cell)))
    elif isinstance(cell, dict):
        cell = cell.get("name")
    elif isinstance(cell, float) and cell.is_integer():  # one empty cell makes a column of integers float
        cell = int(cell)
    text = clipped(one_line(str(cell), 2 * MAX_LABEL_CHARS), MAX_LABEL_CHARS)
    return None if text.casefold() in _NO_VALUE else text


def licenses_in(cell: Any) -> list[str]:
    if isinstance(cell := unpacked(cell), list):
        return [name for one in cell for name in licenses_in(one)]
    if isinstance(cell, dict):  # as GitHub gives it
        return licenses_in(cell.get("spdx_id") or cell.get("name") or list(cell.values()))
    return [name] if (name := label(cell)) else []


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str | float):
        return str(cell).strip().casefold() in _NO_VALUE
    return cell in (None, b"", [], {})


def is_file_name(cell: Any) -> bool:
    return (
        isinstance(cell, str) and len(cell) < 4096 and bool(re.fullmatch(r"[^\n\0]+\.py", cell.strip(), re.IGNORECASE))
    )


def text_of(cell: Any, what: str, folder: Path | None, class_name: str = "") -> str | Skip:
    """Of a problem or a kernel. It may be a chat, or, in a table on this machine, name a file from its `folder`."""
    if isinstance(chat := unpacked(cell), list) and all(isinstance(message, dict) for message in chat):
        cell = _said(chat, what, class_name)
    try:
        cell = cell.decode() if isinstance(cell, bytes) else cell
    except UnicodeDecodeError:
        return NOT_UTF8
    if is_empty(cell):
        return Skip(f"its {what} is missing or empty")
    if not isinstance(cell, str):
        return Skip(f"its {what} is not text")
    if folder and is_file_name(cell):
        return file_text(folder / expand_home(storable(cell.strip())), what)
    if (size := len(cell.encode(errors="replace"))) > MAX_SOURCE_BYTES:
        return _too_large(what, size)
    return storable(normalized(cell).replace("\r", "\n"))


def file_text(file: Path, what: str) -> str | Skip:
    try:
        if not file.is_file():
            return Skip(f"its {what}'s file is missing", str(file))
        if (size := file.stat().st_size) > MAX_SOURCE_BYTES:
            return _too_large(what, size)
        return text if (text := read_source(file)).strip() else Skip(f"its {what} is missing or empty")
    except (UsageError, OSError) as error:
        return Skip(f"its {what}'s file cannot be read", str(error))


def kernel_of(text: str, class_name: str = "") -> str | Skip:
    """Python stays as it is, even with a fence in a string. Anything else is read as a model's reply."""
    is_python = parse_python(text)
    if DEFINES_KERNEL.search(text):
        code, fault = (text, "") if is_python else kernel_in(text)
        return code or Skip("its kernel is not whole", fault)
    if _defines_renamed(text, class_name):
        for code in reversed([text] if is_python else read_markup(text).blocks):
            if _defines_renamed(code, class_name):
                return f"{code.rstrip()}\n\n\nModelNew = {class_name}New\n"
    return Skip("its kernel defines no ModelNew")


def claimed_speedup(cell: Any) -> float | None:
    """None where there is no claim, which some write as 0 or -1. Raises `ValueError` for one that is not clear."""
    text = (label(cell) or "0").casefold()
    if re.fullmatch(r"-\d+([.,]\d+)?x?", text):
        return None
    number = _SPEEDUP.fullmatch(_THOUSANDS.sub(r"\2", text))
    if not number or _THOUSANDS_OR_DECIMALS.fullmatch(number[1]):
        raise ValueError(text)
    if not math.isfinite(speedup := float(number[1].replace(",", "."))):
        raise ValueError(text)
    return speedup or None


def backends_of(code: str, stated: Any) -> list[str]:
    """Those that a kernel is for, by its row or else by its code. Empty where it could be for any."""
    name = (label(stated) or "unknown").casefold()
    if name not in _NO_BACKEND:
        return [_BACKEND_NAMES.get(name, clipped(name, 20))]
    on_gpu = ["cuda"] if _CUDA.search(code) else []
    on_gpu += [backend for backend, language in LANGUAGES.items() if language.is_imported_by(code)]
    is_cpp = _CPU.search(code) or (_EXTENSION.search(code) and "cuda" not in code.casefold())
    return on_gpu or (["cpp"] if is_cpp else [])


def _defines_renamed(text: str, class_name: str) -> bool:
    """KernelBook names a kernel's class after the problem's."""
    return class_name.isidentifier() and bool(re.search(rf"^class[ \t]+{class_name}New\b", text, re.MULTILINE))


def _said(messages: list[dict[str, Any]], what: str, class_name: str) -> str:
    """The last question that holds a problem, or the last answer after it that holds a kernel."""
    turns = [(str(one.get("role") or one.get("from")).casefold() in _ANSWERERS, _content(one)) for one in messages]
    problems = {at: problem_in(text, class_name) for at, (is_answer, text) in enumerate(turns) if not is_answer}
    asked = [at for at, source in problems.items() if source and not DEFINES_KERNEL.search(source)]
    if what == "problem":
        return turns[max(asked or problems)][1] if problems else ""
    answers = [text for is_answer, text in turns[max(asked, default=0) :] if is_answer]
    kernels = [text for text in answers if DEFINES_KERNEL.search(text) or _defines_renamed(text, class_name)]
    return (kernels or answers or [""])[-1]


def _content(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("value")
    parts = content if isinstance(content, list) else [content]  # an API gives a list
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


def _too_large(what: str, size_bytes: int) -> Skip:
    return Skip(f"its {what} is over {MAX_SOURCE_BYTES:,} bytes", f"it has {size_bytes:,}")
