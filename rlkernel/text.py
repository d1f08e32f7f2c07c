"""Makes text that came from a model, a kernel or a service fit to store and to show."""

import re


def storable(text: str) -> str:
    """Without lone surrogates, which JSON can carry but UTF-8, and so SQLite and Parquet, cannot."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """It cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def one_line(text: str, limit: int = 600) -> str:
    """Its start, for an error message."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:limit]).split())


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def normalized(text: str) -> str:
    """Without a BOM, and with plain newlines."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def fenced(text: str, label: str = "python") -> str:
    """As a Markdown block that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{label}\n{text.strip()}\n{fence}"


def counted(count: int, noun: str) -> str:
    """For a noun whose plural only adds an s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
