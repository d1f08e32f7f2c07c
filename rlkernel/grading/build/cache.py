"""Keeps builds and vocabularies on disk. Each is one file, renamed into place, so sharing needs no locks."""

import asyncio
import hashlib
import json
import os
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

from rlkernel.files import write_whole
from rlkernel.grading.build.types import Build

_BLOCK_BYTES = 4096
_KEPT_SHARE = 0.9  # of the limit after a sweep, so that sweeps are rare


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def own_code(folder: Path = Path(__file__).parent) -> str:
    """A new rlkernel may build differently, so it does not reuse an older one's builds."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cpp", ".def"))
    return cache_key(*(path.read_bytes() for path in files))


class BuildCache:
    """Drops the entries that were used longest ago when it outgrows its limit."""

    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._room_bytes = 0.0  # that this process may fill before it looks at the folder again
        self._making: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def making(self, key: str) -> asyncio.Lock:
        """Held while an entry is looked for and made, so that builds which start together make it once."""
        return self._making.setdefault(key, asyncio.Lock())

    def get(self, key: str) -> Build | None:
        if (entry := self.read(key)) is None:
            return None
        header, _, library = entry.partition(b"\n")
        errors, fast, notes = json.loads(header)
        return Build(library or None, errors, fast=fast, notes=tuple(notes))

    def put(self, key: str, build: Build) -> None:
        self.write(key, json.dumps([build.errors, build.fast, build.notes]).encode() + b"\n" + (build.library or b""))

    def read(self, key: str) -> bytes | None:
        """A damaged entry is a miss."""
        try:
            checksum, _, entry = (self._folder / key).read_bytes().partition(b"\n")
            if int(checksum) != zlib.crc32(entry):
                return None
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(self._folder / key)
        return entry

    def write(self, key: str, entry: bytes) -> None:
        write_whole(self._folder / key, [b"%d\n" % zlib.crc32(entry), entry])
        self._room_bytes -= max(len(entry), _BLOCK_BYTES)
        if self._room_bytes < 0:
            self._sweep()

    def _sweep(self) -> None:
        entries = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= _KEPT_SHARE * self._limit_bytes:
                break
            path.unlink(missing_ok=True)
            total -= size
        self._room_bytes = (1 - _KEPT_SHARE) * self._limit_bytes
