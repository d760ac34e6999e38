"""Messages between processes: a line of JSON each, over a stream socket."""

import contextlib
import json
import socket
import threading
import time
from typing import Any

Message = dict[str, Any]

LOOPBACK = "127.0.0.1"

_MAX_MESSAGE_BYTES = 256 * 2**20
_HANG_UP_SECONDS = 2.0


class Channel:
    """One end of a connection. A message is a JSON object with a `type`."""

    def __init__(self, connection: socket.socket, limit: int = _MAX_MESSAGE_BYTES) -> None:
        self.connection = connection
        self._limit = limit
        self._unread = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def trust(self) -> None:
        """Lift the limit on a message's length."""
        self._limit = _MAX_MESSAGE_BYTES

    def send(self, type: str, /, **fields: Any) -> None:
        """Send a message, from any thread. A failure shows in `receive`, as the channel's end."""
        line = json.dumps({"type": type, **fields}).encode() + b"\n"
        with self._sending:
            try:
                self.connection.sendall(line)
            except OSError:
                with contextlib.suppress(OSError):
                    self.connection.shutdown(socket.SHUT_RDWR)

    def receive(self) -> list[Message] | None:
        """Wait for bytes, and return the messages that they complete. None at the end."""
        try:
            chunk = self.connection.recv(2**18)
            self._unread += chunk
            if not chunk or len(self._unread) > self._limit:
                return None
            if b"\n" not in chunk:
                return []
            *lines, self._unread = self._unread.split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return None
        return messages if all(isinstance(m, dict) and "type" in m for m in messages) else None

    def hang_up(self) -> None:
        """Wait briefly for the other end to close. Unread bytes would reset our last message."""
        deadline = time.monotonic() + _HANG_UP_SECONDS
        with contextlib.suppress(OSError):
            self.connection.settimeout(_HANG_UP_SECONDS)
            while self.connection.recv(2**16) and time.monotonic() < deadline:
                pass

    def close(self) -> None:
        self.connection.close()
