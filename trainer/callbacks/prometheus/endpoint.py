"""The supervisor's side of the HTTP endpoint."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainer.errors import refuse
from trainer.process.children import HelperProcess

HOST = "127.0.0.1"


@contextmanager
def opening(port: int) -> Iterator[None]:
    """Refuse the port if the block cannot open it."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise refuse(
            "callbacks.prometheus.port",
            f"{HOST}:{port} cannot be opened: {reason}. Choose another, or auto.",
        ) from None


def check_port(port: int) -> None:
    with opening(port):
        socket.create_server((HOST, port)).close()


class Endpoint:
    """Serves a page over HTTP from a helper process, as the supervisor may start no thread."""

    def __init__(self, port: int) -> None:
        """Start to serve, on a free port if `port` is 0."""
        self._child = HelperProcess("trainer.callbacks.prometheus")
        port = self._child.ask({"port": port}, lambda event, /, **fields: None)
        self.url = f"http://{HOST}:{port}/metrics"
        process = self._child.process
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin.fileno(), process.stdout.fileno()
        os.set_blocking(self._requests, False)
        os.set_blocking(self._replies, False)
        self._unsent = b""

    def publish(self, page: bytes) -> None:
        """Send a new page without waiting. It is dropped if an earlier one is still on its way."""
        self._unsent = self._unsent or json.dumps({"page": page.decode()}).encode() + b"\n"
        with suppress(BlockingIOError):
            os.read(self._replies, 2**16)
        with suppress(BlockingIOError, BrokenPipeError):
            self._unsent = self._unsent[os.write(self._requests, self._unsent) :]

    def close(self) -> None:
        self._child.close()
