"""Picks ids by name, number or range."""

import difflib
import re
from collections.abc import Collection, Sequence

from rlkernel.errors import UsageError

_RANGE = re.compile(r"(?:(.*)/)?(\d{1,18})(?:-(\d{1,18}))?")
_NUMBERED = re.compile(r"(?:(.*)/)?(\d{1,18})(?:_.*)?")


def select(ids: Collection[str], wanted: Sequence[str] | None, key: str = "problems.ids") -> list[str]:
    """The ids that `wanted` names, in their own order. `19`, `L1/19` and `L1/10-20` all name `L1/19_ReLU`."""
    if wanted is None:
        return list(ids)
    chosen: set[str] = set()
    for word in wanted:
        if not (matches := named_by(word, ids)):
            close = difflib.get_close_matches(word, ids, n=1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise UsageError(f"{key}: there is no problem {word!r}{hint}")
        chosen.update(matches)
    return [id_ for id_ in ids if id_ in chosen]


def named_by(word: str, ids: Collection[str]) -> list[str]:
    return [word] if word in ids else [id_ for id_ in ids if _names(word.casefold(), id_.casefold())]


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2_x` before `10_x`."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def _names(word: str, id_: str) -> bool:
    if word.removesuffix(".py") == id_:
        return True
    span, numbered = _RANGE.fullmatch(word), _NUMBERED.fullmatch(id_)
    if not span or not numbered or span[1] not in (None, numbered[1]):
        return False
    return int(span[2]) <= int(numbered[2]) <= int(span[3] or span[2])
