"""Processes that read a user's dataset side by side.

An example depends only on its index and key, so it makes no difference which process reads it.
"""

import json
import mmap
import os
import selectors
import signal
import socket
import struct
import sys
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.data.sources import Arrays
from trainer.data.sources.user_dataset import (
    EVALUATION,
    HASH,
    KEY,
    ExampleError,
    Job,
    UserDataset,
    isolated,
)
from trainer.errors import InputError, refuse
from trainer.process.children import ForkedProcess
from trainer.process.heartbeat import Heartbeat

_MOST_AT_ONCE = 64
_PIECES_PER_READER = 2
_POLL_SECONDS = 0.05
_LENGTH = struct.Struct("<Q")


class ReaderDiedError(ExampleError):
    """A reader process ended, as by a crash in native code or for lack of memory."""


class ReaderPool:
    """Reads examples in `size` processes once it is started, and until then in the caller's."""

    def __init__(self, dataset: UserDataset, size: int) -> None:
        self.dataset, self.size = dataset, size
        with isolated():
            self._first_hash = _first_hash(dataset)
        self._readers: list[_Reader] = []
        self._heartbeat: Heartbeat | None = None
        self._lock = threading.Lock()
        self._ready = True
        self._failure: ExampleError | None = None

    @property
    def in_background(self) -> bool:
        return bool(self._readers)

    def start(self, heartbeat: Heartbeat | None = None) -> None:
        """Fork the readers, from the main thread. Each example ticks a worker's `heartbeat`."""
        self._heartbeat, self._ready = heartbeat, False
        serve = partial(_serve, self.dataset, self._first_hash)
        self._readers = self._readers or [_Reader(serve) for _ in range(self.size)]

    def close(self) -> None:
        """End the readers. The pool can be started again."""
        for reader in self._readers:
            reader.close()
        self._readers, self._ready, self._failure = [], True, None

    def read(self, job: Job, indices: NDArray[Any], keys: NDArray[Any] | None = None) -> Arrays:
        """Read some examples, of which there must be one at least."""
        seeds = [EVALUATION] * len(indices) if keys is None else keys.tolist()
        try:
            with self._lock:
                # With a reader dead, a worker still needs a few examples to save its state.
                if not self._readers or (self._failure and keys is None):
                    return self._read_here(job, indices.tolist(), seeds)
                return self._read_there(job, indices.tolist(), seeds)
        except ExampleError as error:
            raise self.fault(error) from None

    def fault(self, error: ExampleError) -> Exception:
        """Bad input before training. In a worker it is a fault, which may pass if tried again."""
        return error if self._heartbeat else refuse(KEY, str(error))

    def _loading(self) -> AbstractContextManager[None]:
        return self._heartbeat.slow_work("loading") if self._heartbeat else nullcontext()

    def _tick(self, index: int = 0) -> None:
        if self._heartbeat:
            self._heartbeat.ticks += 1

    def _read_here(self, job: Job, indices: list[int], keys: list[int]) -> Arrays:
        with isolated():
            if not self._ready or self._failure:
                with self._loading():
                    _check_instance(self.dataset, self._first_hash)
                self._ready = True
            return self.dataset.read(job, indices, keys, self._tick)

    def _read_there(self, job: Job, indices: list[int], keys: list[int]) -> Arrays:
        if self._failure:
            raise self._failure
        size = min(_MOST_AT_ONCE, -(-len(indices) // (_PIECES_PER_READER * self.size)))
        pieces = (slice(start, start + size) for start in range(0, len(indices), size))
        requests = [{"job": job, "indices": indices[p], "keys": keys[p]} for p in pieces]
        try:
            if not self._ready:
                with self._loading():
                    greetings = [reader.receive() for reader in self._readers]
                self._ready = True
                if errors := [reply for reply in greetings if isinstance(reply, str)]:
                    raise ExampleError(errors[0])
            replies = self._distribute(requests)
        except ExampleError as error:
            self._failure = error
            raise
        parts = []
        for reply in replies:
            if isinstance(reply, str):
                raise ExampleError(reply)
            parts.append(reply)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _distribute(self, requests: list[dict[str, Any]]) -> list[Arrays | str]:
        """Give each request to the next free reader, and return the replies up to an error."""
        waiting, idle = deque(enumerate(requests)), list(self._readers)
        replies: dict[int, Arrays | str] = {}
        begun = 0
        with selectors.DefaultSelector() as busy:
            while waiting or busy.get_map():
                while waiting and idle:
                    (place, request), reader = waiting.popleft(), idle.pop()
                    reader.send(request)
                    busy.register(reader.connection, selectors.EVENT_READ, (place, reader))
                for event, _ in busy.select(_POLL_SECONDS):
                    place, reader = event.data
                    busy.unregister(reader.connection)
                    replies[place] = reader.receive()
                    idle.append(reader)
                    if isinstance(replies[place], str):
                        waiting.clear()
                # A slow dataset keeps the worker alive, and a stuck reader does not.
                if begun != (begun := sum(reader.begun for reader in self._readers)):
                    self._tick()
        return [replies[place] for place in sorted(replies)]


class _Reader:
    """One process of the pool, as its parent sees it."""

    def __init__(self, serve: "partial[int]") -> None:
        self.connection, theirs = socket.socketpair()
        # Shared with the process: the example that it is reading or -1, and how many it has begun.
        self._progress = np.frombuffer(mmap.mmap(-1, 16), np.int64)
        self._progress[0] = -1
        with theirs:
            self._process = ForkedProcess(
                partial(serve, theirs, self._progress), keep=[theirs.fileno()]
            )
        self.close = weakref.finalize(self, _end, os.getpid(), self._process, self.connection)

    @property
    def begun(self) -> int:
        return int(self._progress[1])

    def send(self, request: dict[str, Any]) -> None:
        with suppress(OSError):  # `receive` tells why
            _send(self.connection, request)

    def receive(self) -> Arrays | str:
        """The next reply: some arrays, or the message of an error."""
        try:
            header, arrays = _receive(self.connection)
        except (EOFError, OSError):
            status, index = self._process.kill(), int(self._progress[0])
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            where = f" while it read example {index:,}" if index >= 0 else ""
            raise ReaderDiedError(f"A reader of the dataset ended with {how}{where}.") from None
        return str(header["error"]) if "error" in header else arrays


def _end(parent: int, process: ForkedProcess, connection: socket.socket) -> None:
    if os.getpid() == parent:
        with suppress(ChildProcessError, ProcessLookupError):
            process.kill()
        connection.close()


def _serve(
    dataset: UserDataset, first_hash: int, connection: socket.socket, progress: NDArray[np.int64]
) -> int:
    """The main function of a reader: build the dataset, say so, and answer requests."""

    def note(index: int) -> None:
        progress[0] = index
        progress[1] += 1

    torch.set_num_threads(1)
    request = None
    with suppress(EOFError, ConnectionError):
        while True:
            header, arrays = {}, None
            try:
                if request is None:
                    _check_instance(dataset, first_hash)
                else:
                    arrays = dataset.read(**request, on_example=note)
            except (ExampleError, InputError) as error:
                header["error"] = str(error)
            progress[0] = -1
            with suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()  # what the dataset printed
            _send(connection, header, arrays)
            request, _ = _receive(connection)
    return 0


def _first_hash(dataset: UserDataset) -> int:
    return int(dataset.read("summary", [0], [EVALUATION])[HASH][0])


def _check_instance(dataset: UserDataset, first_hash: int) -> None:
    """Build this process's instance, and see that it is like the one that was split."""
    if len(dataset.instance()) != len(dataset) or _first_hash(dataset) != first_hash:
        raise ExampleError(
            f"Built again, {dataset.spec.target} has other examples than at the start. Its files "
            "must not change during a run, and it must open them itself, and not on import."
        )


def _send(connection: socket.socket, header: dict[str, Any], arrays: Arrays | None = None) -> None:
    arrays = arrays or {}
    forms = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    text = json.dumps([header, forms]).encode()
    connection.sendall(_LENGTH.pack(len(text)) + text)
    for array in arrays.values():
        connection.sendall(array.reshape(-1).view(np.uint8).data)


def _receive(connection: socket.socket) -> tuple[dict[str, Any], Arrays]:
    def fill(array: NDArray[Any]) -> NDArray[Any]:
        rest = array.reshape(-1).view(np.uint8).data
        while len(rest):
            # In one call, as each return to Python must win the interpreter back from the step.
            if not (count := connection.recv_into(rest, len(rest), socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return array

    (length,) = _LENGTH.unpack(fill(np.empty(_LENGTH.size, np.uint8)).tobytes())
    header, forms = json.loads(fill(np.empty(length, np.uint8)).tobytes())
    return header, {name: fill(np.empty(shape, dtype)) for name, dtype, shape in forms}
