"""Takes local paths, the user's name and internal addresses out of what is published."""

import getpass
import ipaddress
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

# These are alike on every machine, and kernels name them in their build flags.
_SYSTEM = r"(?:usr|lib|lib64|bin|sbin|etc|dev|proc|sys|opt/(?:cuda|nvidia|intel|rocm))\b"
_PERSONAL = "(?:home|Users|root|tmp|mnt|media|scratch|nfs|work|workspace|data|models|srv)"
_PART = r"/[\w.@+~%-]+"
# A slash after a name or a bracket is a division, or belongs to a URL or a comment.
_PATH_START = r"(?:(?<![\w./*)\]<>}])|(?<=-[IL])|(?<=file://))"
_SOURCE_FILE = re.compile(r"[\w-]+\.(?:py|cpp|cc|c|cu|cuh|h|hpp|so|o)")
_URL = re.compile(r"://(?:(?P<login>[^\s/@]{1,256})@)?(?P<host>\[[\da-fA-F:]+\]|[\w.-]+)[^\s\"'`<>)\]\\]*")
_INTERNAL_LABELS = {"internal", "local", "localdomain", "localhost", "lan", "corp", "intranet", "svc", "private"}
_BARE_ADDRESS = re.compile(
    r"(?<![\w.-])(?:\d{1,3}(?:\.\d{1,3}){3}:\d+"
    r"|[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.(?:internal|local|lan|corp|svc):\d+)"
)
# Accounts that name nobody, or that code also uses as words.
_COMMON_NAMES = {
    *("admin", "agent", "build", "debian", "docker", "guest", "kernel", "model", "nvidia", "python", "runner"),
    *("torch", "train", "triton", "ubuntu", "worker"),
}
_SHORTEST_NAME = 5
_LINE_CHARS = 500
_BLOCK = re.compile(r"^(`{3,})(?P<label>\w*).*?(?:^\1|\Z)", re.MULTILINE | re.DOTALL)
_CODE_KEYS = {"code", "problem", "ground_truth"}
_MODEL_KEYS = {"model", "idea_model", "chosen_model", "rejected_model", "models", "name_or_path", "_name_or_path"}


class Scrubber:
    """`folders` are private wherever they lie, as are the home and the working folder."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.removed: Counter[str] = Counter()
        own = {
            str(form)
            for folder in (Path.home(), Path.cwd(), *folders)
            for form in (folder.absolute(), folder.resolve())
        }
        known = "|".join(rf"{re.escape(folder)}(?![\w-])" for folder in sorted(own - {"/"}, key=len, reverse=True))
        anywhere = rf"/{_PERSONAL}{_PART}|/(?!{_SYSTEM})[A-Za-z][\w.-]+(?:{_PART}){{2}}"
        self._path = re.compile(rf"(?=/){_PATH_START}(?:(?P<own>{known or '(?!)'})|{anywhere})(?:{_PART})*")
        self._user = ""
        with suppress(OSError, KeyError):
            self._user = getpass.getuser()
        is_word = len(self._user) < _SHORTEST_NAME or self._user in _COMMON_NAMES
        self._name = re.compile(rf"\b{re.escape(self._user)}" + (r"(?=@[A-Za-z])" if is_word else r"\b"))

    def __call__(self, value: Any, key: str = "") -> Any:
        """Text, or anything that JSON can hold."""
        if isinstance(value, dict):
            return {name: self(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [self(inner, key) for inner in value]
        if not isinstance(value, str):
            return value
        if key in _MODEL_KEYS and value.startswith(("/", "./", "../", "~")):
            value = self._note("paths", value.rstrip("/").rpartition("/")[2])
        if key in _CODE_KEYS:
            return self._text(value, is_code=True)
        parts, end = [], 0
        for block in _BLOCK.finditer(value):
            prose, end = value[end : block.start()], block.end()
            parts += [self._text(prose, is_code=False), self._text(block[0], is_code=block["label"] != "text")]
        return "".join(parts) + self._text(value[end:], is_code=False)

    def _text(self, text: str, *, is_code: bool) -> str:
        text = _URL.sub(self._url, text)
        text = self._path.sub(partial(self._without_folder, is_code), text)
        if re.search(r":\d\d", text):
            text = _BARE_ADDRESS.sub(partial(self._without_address, is_code), text)
        if self._user and self._user in text:
            text = self._name.sub(lambda _: self._note("user names", "user"), text)
        return text

    def _without_folder(self, is_code: bool, path: re.Match[str]) -> str:
        name = path[0].rpartition("/")[2]
        if _SOURCE_FILE.fullmatch(name):
            return self._note("paths", f"/PATH/{name}")
        is_own = (path["own"] or "").count("/") > 1 or path[0].startswith(("/home/", "/Users/"))
        return path[0] if is_code and not is_own and _is_expression(path) else self._note("paths", "/PATH")

    def _without_address(self, is_code: bool, address: re.Match[str]) -> str:
        is_slice = is_code and not address[0][0].isdigit() and _is_expression(address)
        return address[0] if is_slice else self._note("addresses", "internal.invalid")

    def _url(self, url: re.Match[str]) -> str:
        return self._note("addresses", "://internal.invalid") if url["login"] or _is_internal(url["host"]) else url[0]

    def _note(self, kind: str, replacement: str) -> str:
        self.removed[kind] += 1
        return replacement


def _is_expression(match: re.Match[str]) -> bool:
    """Outside strings and comments, `n /w/h/c` is a division and `x[a.local:16]` a slice."""
    line = match.string[max(0, match.start() - _LINE_CHARS) : match.start()].rpartition("\n")[2]
    return not re.search(r"""["'#]|//|/\*|-[IL]$""", line)


def _is_internal(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host.strip("[]")))
    labels = host.lower().strip(".").split(".")
    return len(labels) == 1 or not _INTERNAL_LABELS.isdisjoint(labels)
