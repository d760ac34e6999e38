"""Waiting for several sockets in one thread."""

import selectors
import socket
from collections.abc import Callable

from trainer.console import streams
from trainer.process.channel import Channel, Message

TICK_SECONDS = 0.05


class EventLoop:
    """Calls a handler for each socket that is readable."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, source: socket.socket | Channel, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def listen(
        self, channel: Channel, on_message: Callable[[Message], None], on_end: Callable[[], None]
    ) -> None:
        def read() -> None:
            messages = channel.receive()
            if messages is None:
                self.drop(channel)
                on_end()
            for message in messages or ():
                on_message(message)

        self.watch(channel, read)

    def drop(self, source: socket.socket | Channel) -> None:
        """Stop watching a socket, and close it."""
        if source.fileno() >= 0:
            self._selector.unregister(source)
            source.close()

    def turn(self) -> None:
        """Handle what is ready, or wait one tick for it."""
        streams.send_waiting()
        for key, _ in self._selector.select(TICK_SECONDS):
            if self._selector.get_map().get(key.fd) is key:  # an earlier handler may drop it
                key.data()
