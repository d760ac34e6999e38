"""Listening: the address, the token that it may need, and stopping."""

import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from trainer.errors import refuse
from trainer.schema.serve import TOKEN_VARIABLE, ServeSpec
from trainer.serving.http import is_loopback

_FEWEST_TOKEN_BYTES = 12
_BACKLOG = 2048


def read_token(spec: ServeSpec) -> bytes:
    """The token that clients must send. Empty if there is none."""
    try:
        file = spec.token_file
        token = Path(file).read_bytes() if file else os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))
    except OSError as error:
        raise refuse("serve.token_file", f"It cannot be read: {error.strerror}.") from None
    token = token.removeprefix(b"\xef\xbb\xbf").strip()
    if (token or file) and len(token) < _FEWEST_TOKEN_BYTES:
        reason = f"A token needs at least {_FEWEST_TOKEN_BYTES} characters."
        raise refuse("serve.token_file" if file else TOKEN_VARIABLE, reason)
    if not token and not is_loopback(spec.host):
        reason = (
            f"Others could reach it, so it needs a token: set {TOKEN_VARIABLE} or serve.token_file."
        )
        raise refuse("serve.host", reason)
    return token


def listen(spec: ServeSpec) -> socket.socket:
    family = socket.AF_INET6 if ":" in spec.host else socket.AF_INET
    try:
        listener = socket.create_server((spec.host, spec.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = f"{spec.host} cannot listen on port {spec.port}: {error.strerror}."
        raise refuse("serve.port", reason) from None
    # Accepted sockets inherit it. Or a body would wait for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_until_stopped(
    app: ASGIApp, listener: socket.socket, on_start: Callable[[], None]
) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests that are under way."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    # uvicorn raises the signal again when it is done, and finds these.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    on_start()
    server.run([listener])
