"""JSON messages over a Unix socket, each with at most one file descriptor."""

import json
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MAX_MESSAGE_BYTES = 64 << 20
_HEADER = struct.Struct("<I")


class Channel:
    """Raises `EOFError` once the other side has gone, and `ValueError` for what is not a message.

    While it waits, it calls `watch` each time that the socket's timeout passes, and between parts of a long message.
    """

    def __init__(self, connection: socket.socket, watch: Callable[[], None] = lambda: None) -> None:
        self._connection, self._watch = connection, watch
        self.descriptor: int | None = None  # came with the last message, and is the receiver's to close

    def send(self, message: Any, descriptor: int | None = None) -> None:
        body = json.dumps(message).encode()
        rest, descriptors = memoryview(_HEADER.pack(len(body)) + body), [] if descriptor is None else [descriptor]
        while True:
            try:
                rest, descriptors = rest[socket.send_fds(self._connection, [rest], descriptors) :], []
            except TimeoutError:
                pass
            except OSError as error:
                raise EOFError from error
            if not rest:
                return
            self._watch()

    def receive(self, *, descriptor: bool = False) -> Any:
        """The kernel discards a descriptor that is not asked for."""
        self.descriptor = None
        (size,) = _HEADER.unpack(self._read(_HEADER.size, descriptor))
        if size > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message of {size} bytes")
        try:
            return json.loads(self._read(size, descriptor=False))
        except RecursionError as error:
            raise ValueError("a message that is nested too deeply") from error

    def ready(self) -> bool:
        """Whether there is anything to read."""
        return bool(select.select([self._connection], [], [], 0)[0])

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int, descriptor: bool) -> bytearray:
        data = bytearray()
        while len(data) < size:
            with suppress(TimeoutError):
                data += self._read_part(min(size - len(data), 1 << 20), descriptor and not data)
            if len(data) < size:
                self._watch()
        return data

    def _read_part(self, size: int, descriptor: bool) -> bytes:
        try:
            part, descriptors, _, _ = socket.recv_fds(self._connection, size, int(descriptor))
        except ConnectionError as error:
            raise EOFError from error
        if not part:
            raise EOFError
        for extra in descriptors[1:]:
            os.close(extra)
        if descriptors:
            self.descriptor = descriptors[0]
        return part
