"""Tells an error that the stock headers would give too from one that the slim headers may have caused.

A doubt costs a stock build, and a wrong certainty costs a good kernel its reward, so every rule leans to doubt.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rlkernel.grading.build.diagnostics import Diagnostic

_TOKEN = re.compile(
    r"""^#define (\w+)|^#.*|R"(\w*)\((?s:.*?)\)\2"|"(?:\\.|[^"\\\n])*"|'\\?.'"""
    r"|template\s*<[^<>(){};]*>|((?:\(\s*\*\s*)?[A-Za-z_]\w*|[(){};])",
    re.MULTILINE,
)
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_Q = "['\"\u2018\u2019]"
_UNDECLARED = re.compile(rf"identifier {_Q}(\w+){_Q} is undefined$|{_Q}(\w+){_Q} (?:was not|has not been) declared")
_NO_MEMBER = re.compile(
    rf".* has no member (?:named )?{_Q}(\w+){_Q}|{_Q}(\w+){_Q} (?:is not a member of|in namespace .* does not name)"
)
_LIBRARY = re.compile(r"\b(?:at|c10|torch|caffe2|py|pybind11|std|rlkernel|thrust)(?:::|" + _Q + r")|slim|incomplete")
_API_WORD = re.compile(r"\b(?:at|c10|torch|caffe2|py|pybind11|std)\s*::\s*(\w+)|(?:\.|->)\s*(\w+)\s*[(<]")
# The slim headers declare these just as PyTorch does.
_EXACT = {
    *("Tensor", "data_ptr", "size", "sizes", "stride", "numel", "dim", "options", "contiguous", "is_cuda"),
    *("is_contiguous", "scalar_type", "empty", "empty_like", "zeros", "zeros_like"),
}


@dataclass(frozen=True)
class Vocabulary:
    """The names in some preprocessed headers. Each set may hold too much, and never too little."""

    words: frozenset[str]
    unqualified: frozenset[str]  # macros, and what the global namespace declares


def read_vocabulary(preprocessed: str) -> Vocabulary:
    words = frozenset(_WORD.findall(preprocessed))
    unqualified: set[str] = set()
    hiding: list[bool] = []  # for each open bracket, whether it hides its names
    hidden, head = 0, []
    for macro, _, token in _TOKEN.findall(preprocessed):
        if macro:
            unqualified.add(macro)
        elif token in (")", "}"):
            if not hiding:
                return Vocabulary(words, words)
            hidden -= hiding.pop()
            head = head if token == ")" else []
        elif token.startswith(("(", "{")):
            if not hidden and len(token) > 1:  # a pointer to a function
                unqualified.add(token.lstrip("(* \t\n"))
            opens = token == "{" and not hidden and _is_transparent(head)
            hiding.append(not opens)
            hidden += not opens
            head = [] if opens else head
        elif token == ";":
            if head[:2] == ["using", "namespace"]:
                return Vocabulary(words, words)
            head = []
        elif token and not hidden:
            unqualified.add(token)
            head.append(token)
    return Vocabulary(words, words if hiding else frozenset(unqualified))


def is_beyond_headers(error: Diagnostic) -> bool:
    """From a stage that reads no header: the driver's options, the assembler or the linker."""
    return bool(re.match(r"(?:\S*/)?(?:ptxas|nvcc fatal|ld\b|[\w+-]*(?:g\+\+|c\+\+|gcc): )", error.text))


def is_kernels_own(error: Diagnostic, codes: Mapping[str, str], stock: Vocabulary, slim: Vocabulary) -> bool:
    """`codes` are the kernel's files, without comments."""
    if not (error.in_own_file and error.file):
        return False
    lines = codes[error.file].split("\n")
    before = "\n".join(lines[: error.line])
    if found := _NO_MEMBER.match(error.message):
        if (found[1] or found[2]) not in stock.words:
            return True
    elif "No such file or directory" in error.message:
        return True
    # Something that only the stock headers declare could have thrown the compiler off.
    if (stock.unqualified - slim.unqualified).intersection(_WORD.findall(before)):
        return False
    if found := _UNDECLARED.match(error.message):
        name = found[1] or found[2]
        # A call is also looked up in its arguments' namespaces.
        reaches_further = re.search(rf"\b{name}\s*[(<]|::\s*{name}\b|\busing\s+namespace\s+(?!nvcuda)", before)
        return name not in (stock.words if reaches_further else stock.unqualified)
    start = max(0, *("\n".join(lines[: error.line - 1]).rfind(mark) for mark in ";{}"))
    statement = before[start:] + "\n".join(lines[error.line :]).partition(";")[0] * (
        not before.rstrip().endswith(tuple(";{}"))
    )
    used = {qualified or member for qualified, member in _API_WORD.findall(statement)}
    return not _LIBRARY.search(error.text) and used & stock.words <= _EXACT


def _is_transparent(head: list[str]) -> bool:
    """Whether the names inside a brace belong to the scope around it."""
    if "enum" in head:
        return "class" not in head
    return head[-1:] in (["extern"], ["namespace"]) or head[:2] == ["inline", "namespace"]
