"""What every request goes through: who may ask, how many at once, and how much."""

import asyncio
import hmac
import ipaddress
import json
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from trainer.rundir.files import strict_json
from trainer.serving.errors import RequestError

HEALTH = "/health"

_SECONDS_FOR_A_BODY = 60
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(strict_json(content), status, _HEADERS.get(status), "application/json")


async def json_body(request: Request, most_bytes: int) -> Any:
    """Read a request's JSON. One that is too large is refused before it is all here."""
    body, stated = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                if max(len(body), stated) > most_bytes:
                    raise RequestError(
                        413, f"The body is larger than serve.max_bytes={most_bytes}."
                    )
        return json.loads(body)
    except TimeoutError:
        raise RequestError(408, f"The body took over {_SECONDS_FOR_A_BODY} s to come.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"The body is not JSON: {error}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    """Lets a request in if it has the token, and if not too many are under way."""

    def __init__(self, app: ASGIApp, token: bytes, most_waiting: int) -> None:
        self._app, self._token, self._room = app, token, most_waiting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH:
            await self._app(scope, receive, send)
        elif refusal := self._refusal(Request(scope)):
            await json_response(refusal.body, refusal.status)(scope, receive, send)
        else:
            self._room -= 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._room += 1

    def _refusal(self, request: Request) -> RequestError | None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
            if scheme.lower() != "bearer" or not is_right:
                return RequestError(401, "Send the server's token: Authorization: Bearer TOKEN.")
        # A web page could otherwise reach the server, by a name that it points at loopback.
        elif not is_loopback(request.url.hostname or ""):
            return RequestError(403, "Without a token, the server answers only as localhost.")
        return None if self._room else RequestError(503, "Too many requests are waiting.")
