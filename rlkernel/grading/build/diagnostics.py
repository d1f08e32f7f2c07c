"""Reads what g++, nvcc, ptxas and the linker print."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_MOST_ERRORS = 4
_MOST_SPILLS = 3
_MESSAGE_CHARS = 280
_LINE_CHARS = 160
_SCANNED_CHARS = 2000  # of a line that is no quotation
_PLAIN_QUOTES = {0x2018: "'", 0x2019: "'"}

_PLACE = re.compile(r"(?<![^\s:()])([^\s:()]+)(?::(\d+)(?::\d+)?[:,]|\((\d+)\))")
_ERROR = re.compile(r"(?:^|[:;] |^\w+ )(?:fatal |catastrophic )?(?:[eE]rror|fatal)(?: #[\w-]+)? *: +(.*)")
_LINKER = re.compile(r"\S*\bld(?:\.\w+)?: (?!warning)(?!.*: in function)(.*)|.*\): (multiple definition of [^;]*)")
_WARNING = re.compile(r": (?:warning|remark)\b|^ptxas (?:info|warning)")
_CONTEXT = re.compile(r"\S+: In (?:instantiation|substitution) |\S+:\d+:\d+: {3}")
_NOISE = re.compile(
    r" *\d* \||In file included from |\s+from \S+:\d|\S+: (?:In|At) |.*(?:ld returned \d|assembly aborted)"
)
_SPILL = re.compile(r"Function properties for (\S+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads")


@dataclass
class Diagnostic:
    """One error."""

    message: str
    text: str  # all that the compiler said of it, without the source lines that it quoted
    in_own_file: bool  # the error itself lies in one of the kernel's files
    file: str | None = None  # the nearest place in one of the kernel's files
    line: int = 0
    expanded: str = ""  # the line as nvcc quoted it, with its macros expanded


def parse_errors(output: str, files: Mapping[str, str]) -> list[Diagnostic]:
    errors: list[Diagnostic] = []
    context: list[str] = []  # g++ says how it got to an error before the error
    current: Diagnostic | None = None
    for whole in output.translate(_PLAIN_QUOTES).splitlines():
        line = whole if whole.startswith(" ") else whole[:_SCANNED_CHARS]
        if _CONTEXT.match(line):
            context.append(line)
        elif _NOISE.match(line):
            continue
        elif not line.startswith(" ") and _WARNING.search(line):
            context, current = [], None
        elif not line.startswith(" ") and (found := _LINKER.match(line) or _ERROR.search(line)):
            place = _PLACE.match(line)
            own = bool(place and place[1].removeprefix("./") in files)
            current = Diagnostic(found[found.lastindex or 0], "\n".join([line, *context]), own)
            errors.append(current)
            context = []
        elif current and line.strip() == "^" and "\n" in current.text:
            current.text, _, quoted = current.text.rpartition("\n")
            current.expanded += quoted
        elif current:
            current.text += f"\n{line}"
    for error in errors:
        places = (
            (file.removeprefix("./"), int(a or b)) for file, a, b in _PLACE.findall(error.text[: 10 * _SCANNED_CHARS])
        )
        callers = ((file, int(number)) for number, file in re.findall(r"at line (\d+) of (\S+)", error.text))
        error.file, error.line = next((place for place in (*places, *callers) if place[0] in files), (None, 0))
    return errors


def describe(errors: list[Diagnostic], output: str, files: Mapping[str, str]) -> str:
    """The first errors, each with its source line, and no path of this machine."""
    errors = list({(error.file, error.line, error.message): error for error in errors}.values())
    if not errors:
        return _tidy(output.strip()[-_SCANNED_CHARS:])[-2 * _MESSAGE_CHARS :] or "the compiler failed without a message"
    parts = []
    for error in errors[:_MOST_ERRORS]:
        place = f"{error.file}:{error.line}: " if error.file else ""
        parts.append(f"{place}error: {_tidy(error.message)[:_MESSAGE_CHARS]}")
        if quoted := "".join(files.get(error.file or "", "").split("\n")[error.line - 1 : error.line]).strip():
            parts.append(f"    {quoted[:_LINE_CHARS]}")
    if len(errors) > _MOST_ERRORS:
        parts.append(f"({len(errors) - _MOST_ERRORS} more)")
    return "\n".join(parts)


def spill_notes(output: str) -> tuple[str, ...]:
    spills = [(name, stores, loads) for name, stores, loads in _SPILL.findall(output) if int(stores)]
    return tuple(
        f"{_plain_name(name)} spills registers: {stores} bytes of stores and {loads} bytes of loads."
        for name, stores, loads in sorted(spills, key=lambda spill: -int(spill[1]))[:_MOST_SPILLS]
    )


def _tidy(text: str) -> str:
    text = re.sub(r"(?<![\w.])/(?:[\w.+@-]+/)+", "", text)
    return text.replace("slim::", "")


def _plain_name(symbol: str) -> str:
    """The last part of a mangled name."""
    name, rest = symbol, re.sub(r"^_ZN?L?", "", symbol)
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:]
        if not symbol.startswith("_ZN"):
            break
    return name[:_LINE_CHARS]
