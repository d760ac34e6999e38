"""Letting further hosts join. Each side proves that it knows the token, which is never sent."""

import hmac
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from trainer.process.channel import Channel, Message
from trainer.supervisor.supervisor import Supervisor

PING_SECONDS = 0.2

_UNTRUSTED_BYTES = 4096
_UNTRUSTED_SECONDS = 10.0
_MOST_UNTRUSTED = 256
_SEND_SECONDS = 5.0
_HEAD_START_SECONDS = 1.0


def proof(token: bytes, role: str, challenge: str) -> str:
    """Answer a challenge with an HMAC under the token."""
    return hmac.new(token, f"{role}:{challenge}".encode(errors="replace"), "sha256").hexdigest()


def is_valid_proof(message: Message, token: bytes, role: str, challenge: str) -> bool:
    offered = message.get("proof")
    return (
        isinstance(offered, str)
        and offered.isascii()
        and hmac.compare_digest(offered, proof(token, role, challenge))
    )


def open_channel(connection: socket.socket) -> Channel:
    """Open a channel that takes only short messages, until its other end is authenticated."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(_SEND_SECONDS)
    return Channel(connection, limit=_UNTRUSTED_BYTES)


class RemoteHost:
    """Another machine's workers, reached through its agent."""

    def __init__(self, channel: Channel, name: str) -> None:
        self.channel = channel
        self.name = name
        self.challenge = secrets.token_hex(16)
        self.heard_at = time.monotonic()
        self.trusted = False
        self.joined = False

    def start(self, worker: int) -> None:
        self.channel.send("start", worker=worker)

    def send(self, worker: int, type: str, /, **fields: Any) -> None:
        self.channel.send("relay", worker=worker, message={"type": type, **fields})

    def end(self, worker: int, with_stack: bool) -> None:
        self.channel.send("end", worker=worker, with_stack=with_stack)


class Rendezvous:
    """Accepts and authenticates hosts, and connects them to the supervisor."""

    def __init__(
        self,
        listener: socket.socket,
        token: bytes,
        supervisor: Supervisor,
        briefing: Message,
        silence_seconds: float,
        emit: Callable[..., None],
    ) -> None:
        """`briefing` is what a host needs to build the same plan."""
        self._listener = listener
        self._token = token
        self._supervisor = supervisor
        self._briefing = briefing
        # A silent host is given up before its workers are, or each would be blamed for a hang.
        self._silence_seconds = max(silence_seconds - _HEAD_START_SECONDS, silence_seconds / 2)
        self._emit = emit
        self._hosts: list[RemoteHost] = []
        self._refused: set[str] = set()
        self._pinged_at = time.monotonic()
        listener.setblocking(False)
        supervisor.event_loop.watch(listener, self._accept)

    def tick(self) -> None:
        """Ping the hosts, and drop those that have been silent for too long."""
        now = time.monotonic()
        if now - self._pinged_at < PING_SECONDS:
            return
        # Silence is counted up to the last ping, in case this process has stood still since.
        since, self._pinged_at = self._pinged_at, now
        for host in list(self._hosts):
            silence = since - host.heard_at
            if host.joined and silence > self._silence_seconds:
                self._drop(host, f"has been silent for {silence:.0f} s")
            elif host.joined:
                host.channel.send("ping")
            elif not host.trusted and silence > _UNTRUSTED_SECONDS:
                self._drop(host, "")

    def close(self, exit_status: int | None) -> None:
        """Disconnect the hosts. With no exit status they stay, and wait for the run to return."""
        for host in self._hosts:
            if host.trusted and exit_status is not None:
                host.channel.send("over", exit_status=exit_status)
                host.channel.hang_up()
            self._supervisor.event_loop.drop(host.channel)
        self._supervisor.event_loop.drop(self._listener)

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
            host = RemoteHost(open_channel(connection), address[0])
        except OSError:
            return
        untrusted = [other for other in self._hosts if not other.trusted]
        if len(untrusted) >= _MOST_UNTRUSTED:
            self._drop(untrusted[0], "")
        self._hosts.append(host)
        self._supervisor.event_loop.listen(
            host.channel,
            lambda message: self._receive(host, message),
            lambda: self._drop(host, "closed its connection"),
        )
        host.channel.send("challenge", challenge=host.challenge)

    def _receive(self, host: RemoteHost, message: Message) -> None:
        if host not in self._hosts:
            return
        host.heard_at = time.monotonic()
        if not host.trusted:
            self._authenticate(host, message)
        elif message["type"] == "brief":
            host.channel.send("briefing", **self._briefing)
        elif message["type"] == "join":
            host.joined = self._supervisor.add_host(host)
            if not host.joined:
                # It may be a lost host whose old connection has yet to time out; it tries again.
                host.channel.send("full")
                self._drop(host, "")
        elif message["type"] == "unfit":
            text = f"Host {host.name} cannot join. {message['reason']}"
            self._emit("host_refused", host=host.name, message=text)
        elif message["type"] == "relay":
            self._supervisor.receive(message["worker"], message["message"])
        elif message["type"] == "signal":
            self._supervisor.request_stop(message["number"])

    def _authenticate(self, host: RemoteHost, message: Message) -> None:
        theirs = message.get("challenge")
        if isinstance(theirs, str) and is_valid_proof(message, self._token, "host", host.challenge):
            host.trusted = True
            host.channel.trust()
            host.channel.send("proof", proof=proof(self._token, "first", theirs))
            return
        # Once for each address, so that outsiders cannot fill the log.
        if host.name not in self._refused and len(self._refused) < _MOST_UNTRUSTED:
            self._refused.add(host.name)
            text = f"Refused {host.name}: it does not have the token."
            self._emit("host_refused", host=host.name, message=text)
        host.channel.send("refused")
        self._drop(host, "")

    def _drop(self, host: RemoteHost, reason: str) -> None:
        self._hosts.remove(host)
        self._supervisor.event_loop.drop(host.channel)
        if host.joined:
            self._supervisor.lose_host(host, reason)
