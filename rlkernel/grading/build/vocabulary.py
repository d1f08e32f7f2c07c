"""Finds which names some preprocessed headers declare.

That takes seconds, so each build runs it as a script, from one file to another. It imports only the standard library.
"""

import json
import re
import string
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

_HEAD_CHARS = 300  # before a brace
_DEEPEST_PARENTHESES = 6
_DIRECTIVE = re.compile(r"\n#.*")
_MACRO = re.compile(r"\n#define (\w+)(\([^)]*\))?(.*)")
_FILE = re.compile(r'\n# 1 "[^"\n]*/([^"/\n]+)"')
_LITERAL = re.compile(r""""(?:(?<=R")(\w*)\((?s:.*?)\)\1|[^"\\\n]*(?:\\.[^"\\\n]*)*)"|'\\?.'""")
_OPEN_SCOPE = re.compile(r"(?:\bextern|\bnamespace|\binline\s+namespace\b[^;]*|\benum\b(?!\s+class)[^;()]*)\s*$")
_LIBRARY_SCOPE = re.compile(r"\bnamespace\s+(std|at|c10|torch)\s*(?:__attribute__[^;]*)?$")
_TEMPLATE_HEAD = re.compile(r"template\s*<(?:[^<>;]|<[^<>;]*>)*>")
_PARENTHESES = re.compile(r"\((?:\s*\*\s*(\w+))?[^()]*\)")
_TENSOR_FUNCTION = re.compile(r"\b(\w+)\(\s*const (?:at::)?Tensor ?&")
_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))


@dataclass(frozen=True)
class Vocabulary:
    """Each set of declared names also holds a few that the scope only mentions."""

    words: frozenset[str]  # all that appear
    files: frozenset[str]  # without their folders
    macros: dict[str, str]  # with the words that each expands to
    in_global: frozenset[str]
    in_std: frozenset[str]
    in_pytorch: frozenset[str]  # at, c10 and torch, which use each other
    tensor_functions: frozenset[str]  # of those, the ones that a call finds through a tensor argument

    @classmethod
    def from_json(cls, text: bytes) -> "Vocabulary":
        stored = json.loads(text)
        fields: dict[str, Any] = {name: one if name == "macros" else frozenset(one) for name, one in stored.items()}
        return cls(**fields)

    @cached_property
    def unqualified(self) -> frozenset[str]:
        return self.in_global.union(self.macros)


def words_in(text: str) -> frozenset[str]:
    return frozenset(word for word in set(text.translate(_TO_SPACES).split()) if not word[0].isdigit())


def without_literals(code: str) -> str:
    return _LITERAL.sub("", code)


def read_vocabulary(preprocessed: str) -> Vocabulary | None:
    """Reads the output of `-E -dD`. None if it cannot tell what is global."""
    text = "\n" + preprocessed
    scopes = _scopes(without_literals(_DIRECTIVE.sub("", text)))
    if scopes is None or re.search(r"\busing\s+namespace\b", scopes[""]):
        return None
    pytorch = ";".join(scopes[name] for name in ("at", "c10", "torch"))
    return Vocabulary(
        words=words_in(text),
        files=frozenset(_FILE.findall(text)),
        macros={name: " ".join(words_in(body) - words_in(listed)) for name, listed, body in _MACRO.findall(text)},
        in_global=_declared(scopes[""]),
        in_std=_declared(scopes["std"]),
        in_pytorch=_declared(pytorch),
        tensor_functions=frozenset(_TENSOR_FUNCTION.findall(scopes["at"])),
    )


def _scopes(code: str) -> defaultdict[str, str] | None:
    """The text that lies directly in the global namespace (""), and in each library's. None if braces do not pair."""
    pieces = re.split(r"([{}])", code)
    texts: defaultdict[str, list[str]] = defaultdict(list)
    stack: list[str | None] = [""]  # None inside any other scope
    for text, brace in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        if (scope := stack[-1]) is not None:
            texts[scope].append(text)
        if brace == "{":
            head = text[-_HEAD_CHARS:].rpartition(";")[2]
            if scope is None or _OPEN_SCOPE.search(head):
                stack.append(scope)
            else:
                library = _LIBRARY_SCOPE.search(head)
                stack.append(library[1] if library and not scope else None)
        elif brace:
            stack.pop()
            if not stack:
                return None
    return defaultdict(str, {scope: ";".join(parts) for scope, parts in texts.items()}) if len(stack) == 1 else None


def _declared(scope: str) -> frozenset[str]:
    declarations = _TEMPLATE_HEAD.sub(" ", scope)
    for _ in range(_DEEPEST_PARENTHESES):  # parameters go, and the name of a pointer to a function stays
        declarations = _PARENTHESES.sub(r" \1 ", declarations)
    imported = re.findall(r"\busing\s[\w:\s]{0,200}::(\w+)\s*;", declarations)
    parameters = re.findall(r"\btemplate\s*<\s*(?:typename|class)\s+(\w+)", scope)
    return words_in(re.sub(r"::\w+|\bpublic\b", " ", declarations)).difference(parameters).union(imported)


if __name__ == "__main__":
    if not (found := read_vocabulary(Path(sys.argv[1]).read_text(errors="replace"))):
        sys.exit(1)
    Path(sys.argv[2]).write_text(json.dumps(asdict(found), default=list))
