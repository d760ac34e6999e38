"""One page over HTTP on the loopback, served without a thread and without ever waiting."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trainer.errors import refuse

_HOST = "127.0.0.1"
_MOST_CLIENTS = 32
_LONGEST_REQUEST = 2**14
_PATIENCE_SECONDS = 10.0
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def listen(port: int) -> socket.socket:
    """On a free port, for 0."""
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise refuse(
            "callbacks.prometheus.port",
            f"{_HOST}:{port} cannot be opened: {reason}. Choose another, or auto.",
        ) from None


@dataclass
class _Client:
    connection: socket.socket
    deadline: float
    request: bytearray = field(default_factory=bytearray)
    unsent: memoryview | None = None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # a fork may still hold it
        self.connection.close()


class Endpoint:
    def __init__(self, port: int) -> None:
        self._listener = listen(port)
        self._listener.setblocking(False)
        self._clients: list[_Client] = []
        self.url = f"http://{_HOST}:{self._listener.getsockname()[1]}/metrics"

    def serve(self, page: Callable[[], bytes]) -> None:
        """Do what can be done at once."""
        with contextlib.suppress(OSError):
            for _ in range(_MOST_CLIENTS):
                connection, _address = self._listener.accept()
                connection.setblocking(False)
                self._clients.append(_Client(connection, time.monotonic() + _PATIENCE_SECONDS))
        for client in list(self._clients):
            if _advance(client, page) or time.monotonic() > client.deadline:
                self._clients.remove(client)
                client.close()
        # The oldest go, so that silent clients cannot lock a scraper out.
        while len(self._clients) > _MOST_CLIENTS:
            self._clients.pop(0).close()

    def close(self) -> None:
        for client in self._clients:
            client.close()
        self._listener.close()


def _advance(client: _Client, page: Callable[[], bytes]) -> bool:
    """True once there is no more to do for it."""
    try:
        while client.unsent is None:
            chunk = client.connection.recv(_LONGEST_REQUEST)
            client.request += chunk
            if not chunk or len(client.request) > _LONGEST_REQUEST:
                return True
            if b"\r\n\r\n" in client.request or b"\n\n" in client.request:
                client.unsent = memoryview(_response(bytes(client.request), page))
        while client.unsent:
            client.unsent = client.unsent[client.connection.send(client.unsent) :]
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


def _response(request: bytes, page: Callable[[], bytes]) -> bytes:
    method, _, rest = request.partition(b" ")
    path = rest.partition(b" ")[0].partition(b"?")[0]
    if method not in (b"GET", b"HEAD"):
        status, body = "405 Method Not Allowed", b""
    elif path not in (b"/", b"/metrics"):
        status, body = "404 Not Found", b"The metrics are at /metrics.\n"
    else:
        status, body = "200 OK", page()
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: {_CONTENT_TYPE}\r\nContent-Length: {len(body)}\r\n"
        "Allow: GET, HEAD\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if method == b"HEAD" else body)
