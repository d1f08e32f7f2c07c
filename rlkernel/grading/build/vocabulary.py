"""Finds which names some preprocessed headers declare."""

import re
import string
from dataclasses import dataclass

_HEAD_CHARS = 300  # before a brace
_DEEPEST_PARENTHESES = 6
_DIRECTIVE = re.compile(r"\n#(?:define (\w+))?.*")
_LITERAL = re.compile(r""""(?:(?<=R")(\w*)\((?s:.*?)\)\1|[^"\\\n]*(?:\\.[^"\\\n]*)*)"|'\\?.'""")
_OPEN_SCOPE = re.compile(r"(?:\bextern|\bnamespace|\binline\s+namespace\b[^;]*|\benum\b(?!\s+class)[^;()]*)\s*$")
_TEMPLATE_HEAD = re.compile(r"template\s*<(?:[^<>;]|<[^<>;]*>)*>")
_PARENTHESES = re.compile(r"\((?:\s*\*\s*(\w+))?[^()]*\)")
_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))


@dataclass(frozen=True)
class Vocabulary:
    words: frozenset[str]  # all that appear
    unqualified: frozenset[str]  # macros and what the global namespace declares, with a few that it only mentions


def words_in(text: str) -> frozenset[str]:
    return frozenset(word for word in set(text.translate(_TO_SPACES).split()) if not word[0].isdigit())


def read_vocabulary(preprocessed: str) -> Vocabulary | None:
    """Reads the output of `-E -dD`. None if it cannot tell what is global."""
    macros = filter(None, _DIRECTIVE.findall("\n" + preprocessed))
    pieces = re.split(r"([{}])", _LITERAL.sub("", _DIRECTIVE.sub("", "\n" + preprocessed)))
    visible: list[str] = []
    hiding: list[bool] = []  # for each open brace, whether the names inside it are out of reach
    for text, brace in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        if not (hidden := bool(hiding) and hiding[-1]):
            visible.append(text)
        if brace == "{":
            hiding.append(hidden or not _OPEN_SCOPE.search(text[-_HEAD_CHARS:].rpartition(";")[2]))
        elif brace and not hiding:
            return None
        elif brace:
            hiding.pop()
    declarations = _TEMPLATE_HEAD.sub(" ", ";".join(visible))
    if hiding or re.search(r"\busing\s+namespace\b", declarations):
        return None
    for _ in range(_DEEPEST_PARENTHESES):  # parameters go, and the name of a pointer to a function stays
        declarations = _PARENTHESES.sub(r" \1 ", declarations)
    imported = re.findall(r"\busing\s[\w:\s]{0,200}::(\w+)\s*;", declarations)
    parameters = re.findall(r"\btemplate\s*<\s*(?:typename|class)\s+(\w+)", ";".join(visible))
    declared = words_in(re.sub(r"::\w+|\bpublic\b", " ", declarations)).difference(parameters)
    return Vocabulary(words_in(preprocessed), declared.union(macros, imported))
