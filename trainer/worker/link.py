"""A worker's connection to the supervisor: orders in, reports and heartbeats out."""

import base64
import itertools
import os
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from trainer.distributed.group import Group, GroupBrokenError
from trainer.errors import EXIT_FAILED
from trainer.process.channel import Channel, Message
from trainer.process.heartbeat import Heartbeat
from trainer.torch_internals import Store

HEARTBEAT_SECONDS = 0.2


@dataclass(frozen=True)
class Order:
    """A rank in a new worker group, and what to do there. It ends the group before it."""

    generation: int
    rank: int
    size: int
    goal: Literal["train", "save"]
    compiled: bool
    compile_mishap: bool
    """The step is eager for a cause outside the config, such as a missing compiler."""
    nondeterministic: str | None
    """An operator of the run that has no deterministic kernel, once one is known."""
    tainted: bool
    """A corruption was found, so no live state can be trusted."""
    skip: list[int]
    """Steps whose batch is to be passed over."""


class Link:
    """Receives the supervisor's messages in one thread, and sends heartbeats in another."""

    def __init__(self, channel: Channel, heartbeat: Heartbeat) -> None:
        self.stop_requested = False
        self.signal_received: int | None = None
        """Set by a signal handler, and passed on with the next heartbeat."""
        self._channel = channel
        self._heartbeat = heartbeat
        self._changed = threading.Condition()
        self._order: Order | None = None
        self._followed: Order | None = None
        self._group: Group | None = None
        self._published: dict[str, bytes] = {}
        self._posted: dict[str, list[Any]] = {}
        self._replies: dict[int, Any] = {}
        self._questions = itertools.count()
        self.send = channel.send
        heartbeat.announce = self._beat
        heartbeat.account = lambda name, seconds: self.send("spent", activity=name, seconds=seconds)
        for task in (self._listen, self._keep_beating):
            threading.Thread(target=task, name=task.__name__, daemon=True).start()

    def next_order(self) -> Order:
        """Wait for an order that this worker has not followed yet."""
        with self._heartbeat, self._changed:
            self._changed.wait_for(lambda: self._order is not self._followed)
            assert self._order is not None
            self._followed = self._order
            return self._order

    def attach(self, group: Group, order: Order) -> None:
        """Have the next order interrupt `group`."""
        with self._changed:
            self._group = group
            if self._order is not order:
                group.interrupt()

    def ask(self, question: str, **fields: Any) -> Any:
        """Send a question to the supervisor, and wait for its answer."""
        number = next(self._questions)
        self.send(question, number=number, **fields)
        with self._heartbeat, self._changed:
            self._changed.wait_for(lambda: number in self._replies)
            return self._replies.pop(number)

    def publish(self, order: Order, key: str, value: bytes) -> None:
        text = base64.b64encode(value).decode()
        self.send("publish", generation=order.generation, key=key, value=text)

    def look_up(self, order: Order, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._published or self._order is not order)
            if self._order is not order:
                raise RuntimeError("the group was given up while it formed")
            return self._published[key]

    def has_published(self, keys: list[str]) -> bool:
        return self._published.keys() >= set(keys)

    def collect(self, order: Order, topic: str) -> list[Any]:
        """Wait for the values that all other ranks post to the leader under `topic`."""

        def complete() -> bool:
            return len(self._posted.get(topic, ())) == order.size - 1

        with self._changed:
            self._changed.wait_for(lambda: complete() or self._order is not order)
            whole, values = complete(), self._posted.pop(topic, [])
        if not whole:
            raise GroupBrokenError("interrupted")
        return values

    def _listen(self) -> None:
        while (messages := self._channel.receive()) is not None:
            with self._changed:
                for message in messages:
                    self._take(message)
                self._changed.notify_all()
        os._exit(EXIT_FAILED)  # a worker never outlives its supervisor

    def _take(self, message: Message) -> None:
        match message.pop("type"):
            case "order":
                self._order = Order(**message)
                self._published = {}
                if self._group:
                    self._group.interrupt()
            case "published":
                self._published[message["key"]] = base64.b64decode(message["value"])
            case "mail":
                self._posted.setdefault(message["topic"], []).append(message["value"])
            case "reply":
                self._replies[message["number"]] = message["answer"]
            case "stop":
                self.stop_requested = True

    def _keep_beating(self) -> None:
        while True:
            self._beat()
            time.sleep(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        heartbeat = self._heartbeat
        self.send(
            "beat",
            ticks=heartbeat.ticks,
            # A new order ends every wait, so one that goes on all the same is a hang.
            waiting=heartbeat.waiting and self._order is self._followed,
            activity=heartbeat.activity,
            signal=self.signal_received,
        )


@dataclass(frozen=True)
class SupervisorRelay:
    """A `LeaderChannel` whose values pass through the supervisor."""

    link: Link
    order: Order

    def post(self, topic: str, value: Any) -> None:
        self.link.send("mail", generation=self.order.generation, topic=topic, value=value)

    def collect(self, topic: str) -> list[Any]:
        return self.link.collect(self.order, topic)


class LinkStore(Store):
    """The store in which a group's ranks meet. It opens no port, and a new order aborts it."""

    def __init__(self, link: Link, order: Order) -> None:
        super().__init__()
        self._link = link
        self._order = order

    def set(self, key: str, value: str | bytes) -> None:
        self._link.publish(self._order, key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._link.look_up(self._order, key)

    def check(self, keys: list[str]) -> bool:
        return self._link.has_published(keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
