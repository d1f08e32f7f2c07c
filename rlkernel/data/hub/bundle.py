"""The files of one commit to the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CARD_NAME = "README.md"


@dataclass(frozen=True)
class Bundle:
    repo_type: Literal["dataset", "model"]
    card: str
    files: dict[str, Path]  # by their path in the repository; without the card
    replaces: list[str]  # patterns: a file there that matches one, and is not in `files`, is from an earlier push
