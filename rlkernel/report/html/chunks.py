"""The bulk of a page's data, compressed in pieces that the browser unpacks only when it needs one."""

import base64
import gzip

from pydantic_core import to_json

CHUNK_BYTES = 1 << 20


def as_json(value: object) -> bytes:
    """JavaScript reads neither NaN nor Infinity."""
    return to_json(value, inf_nan_mode="null")


class Chunks:
    def __init__(self) -> None:
        self._packed: list[str] = []
        self._open: list[bytes] = []
        self._open_bytes = 0

    def add(self, value: object) -> tuple[int, int]:
        """Returns the number of its chunk, and its place in that chunk."""
        address = len(self._packed), len(self._open)
        self._open.append(as_json(value))
        self._open_bytes += len(self._open[-1])
        if self._open_bytes >= CHUNK_BYTES:
            self._pack()
        return address

    def finish(self) -> list[str]:
        """Each is a JSON array, in gzip and then base64."""
        if self._open:
            self._pack()
        return self._packed

    def _pack(self) -> None:
        packed = gzip.compress(b"[" + b",".join(self._open) + b"]", compresslevel=6, mtime=0)
        self._packed.append(base64.b64encode(packed).decode())
        self._open, self._open_bytes = [], 0
