"""A group of several workers on torch.distributed: Gloo for the CPU, NCCL for GPUs.

The backends are used directly, not through `init_process_group`, whose global state does not
survive a failed attempt. Only tensors are exchanged, so nothing is unpickled.
"""

import contextlib
import hashlib
import os
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.distributed.group import Group, GroupBrokenError, Wait
from trainer.process.heartbeat import Heartbeat
from trainer.torch_internals import PrefixStore, Store

_CONNECT_TIMEOUT = timedelta(seconds=60)
# The supervisor decides when a wait has been too long, and interrupts it.
_NO_TIMEOUT = timedelta(days=7)
_WAIT_SLICE = timedelta(seconds=0.2)
_NCCL_SETTINGS = {
    # By default torch ends the whole process when a peer fails.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # Its threads would then sleep for up to eight minutes, and freeing a backend waits for them.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
}

_stuck_backends: list[Any] = []
"""Backends with an operation that will never end. Freeing one would wait for it."""


class TorchGroup(Group):
    """A `Group` whose collectives can be interrupted when a peer fails."""

    def __init__(self, rank: int, size: int, heartbeat: Heartbeat) -> None:
        self.rank = rank
        self.size = size
        self._heartbeat = heartbeat
        self._gloo: Any = None
        self._nccl: Any = None
        self._nccl_lanes: list[Any] = []
        self._subgroups: dict[tuple[int, ...], TorchGroup] = {}
        self._under_way: dict[int, Any] = {}
        """Collectives by their numbers. Whoever held one would keep its connections open."""
        self._numbers = count()
        self._connect_ended = threading.Event()
        self._foreign_sockets = _connections()
        self._own_sockets: set[int] | None = None

    def connect(self, store: Store, address: str, device: torch.device) -> None:
        """Meet the other ranks through `store`, listening on `address` only."""
        self._connection = store, address, device
        failures: list[str] = []  # not the errors, whose tracebacks would keep the sockets open

        def attempt() -> None:
            try:
                self._gloo = _open_gloo(store, self.rank, self.size, address)
                self._own_sockets = _connections() - self._foreign_sockets
                if device.type == "cuda":
                    self._connect_gpus(store, address, device)
            except Exception as error:
                failures.append(str(error))
            self._connect_ended.set()

        # Nothing can abort a backend that connects to a dead peer, so it is left in a thread.
        threading.Thread(target=attempt, name="connect", daemon=True).start()
        with self._heartbeat:
            self._connect_ended.wait()
        if self.interrupted or failures:
            raise GroupBrokenError(failures[0] if failures else "interrupted")

    def _connect_gpus(self, store: Store, address: str, device: torch.device) -> None:
        torch.cuda.set_device(device)  # each thread has its own
        # NCCL runs transfers in order, so two ranks that both send first need a lane each.
        stores = store, PrefixStore("down", store), PrefixStore("up", store)
        backends = [_open_nccl(each, self.rank, self.size, address) for each in stores]
        # Or else the first collective would connect, where nothing can interrupt it.
        backends[0].eager_connect_single_device(device)
        self._nccl, *self._nccl_lanes = backends

    def subgroup(self, ranks: Sequence[int]) -> Group:
        members = tuple(ranks)
        if members == tuple(range(self.size)):
            return self
        if members == (self.rank,):
            return Group()
        if members not in self._subgroups:
            part = TorchGroup(members.index(self.rank), len(members), self._heartbeat)
            self._subgroups[members] = part
            if self.interrupted:
                part.interrupt()
            store, address, device = self._connection
            name = hashlib.sha256(repr(members).encode()).hexdigest()[:16]
            part.connect(PrefixStore(name, store), address, device)
        return self._subgroups[members]

    def sum(self, tensor: Tensor) -> None:
        self._start(tensor, lambda backend: backend.allreduce([tensor]))()

    def gather(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty((self.size, *tensor.shape))
        self._start(tensor, lambda backend: backend.allgather([list(stacked)], [tensor]))()
        return stacked

    def broadcast(self, tensor: Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self._start(tensor, lambda backend: backend.broadcast([tensor], options))()

    def start_gather(self, whole: Tensor, part: Tensor) -> Wait:
        return self._start(part, lambda on: on._allgather_base(whole.view(-1), part.view(-1)))

    def start_scatter_sum(self, part: Tensor, whole: Tensor) -> Wait:
        if part.is_cuda:
            return self._start(whole, lambda on: on._reduce_scatter_base(part, whole))
        wait = self._start(whole, lambda on: on.allreduce([whole]))  # as Gloo's own, on a copy

        def finish() -> None:
            wait()
            part.copy_(whole.view(self.size, *part.shape)[self.rank])

        return finish

    def start_send(self, tensor: Tensor, rank: int) -> Wait:
        return self._transfer(tensor, self.rank < rank, lambda on: on.send([tensor], rank, 0))

    def start_receive(self, tensor: Tensor, rank: int) -> Wait:
        return self._transfer(tensor, rank < self.rank, lambda on: on.recv([tensor], rank, 0))

    def interrupt(self) -> None:
        self.interrupted = True
        for part in list(self._subgroups.values()):
            part.interrupt()
        self._connect_ended.set()
        # Only a dead rank's neighbours get an error from Gloo; the rest must be cut loose.
        own = self._own_sockets
        for inode, connection in _tcp_sockets():
            if inode in own if own is not None else inode not in self._foreign_sockets:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        backends, groups = [], (*self._subgroups.values(), self)
        for group in groups:
            backends += [group._nccl, *group._nccl_lanes] if group._nccl else []
        _abort_together(backends)
        for group in groups:
            if group._under_way and not group._nccl:
                group._await_gloo(group._under_way.popitem()[1])  # Gloo runs them in order
            group._gloo = group._nccl = None
            group._nccl_lanes, group._under_way = [], {}

    def _transfer(self, tensor: Tensor, upward: bool, start: Callable[[Any], Any]) -> Wait:
        number = self._launch(
            lambda: start(self._nccl_lanes[upward] if tensor.is_cuda else self._gloo)
        )
        if tensor.is_cuda:
            return partial(self._finish, number, on_gpu=True)
        return partial(self._await_transfer, _Transfer(self._under_way.pop(number), self._gloo))

    def _await_transfer(self, transfer: "_Transfer") -> None:
        with self._heartbeat:
            while not transfer.ended.wait(_WAIT_SLICE.total_seconds()):
                if self.interrupted:
                    raise GroupBrokenError("interrupted")
        if transfer.failure is not None:
            raise GroupBrokenError(transfer.failure)

    def _start(self, tensor: Tensor, start: Callable[[Any], Any]) -> Wait:
        on_gpu = tensor.is_cuda
        inputs_ready = torch.cuda.current_stream().record_event() if on_gpu else None
        number = self._launch(lambda: start(self._nccl if on_gpu else self._gloo))
        return partial(self._finish, number, on_gpu, inputs_ready)

    def _launch(self, start: Callable[[], Any]) -> int:
        """Start an operation, and return its number."""
        if self.interrupted:
            raise GroupBrokenError("interrupted")
        number = next(self._numbers)
        try:
            with self._heartbeat:
                self._under_way[number] = start()
            return number
        except RuntimeError as error:
            failure = str(error)
        raise GroupBrokenError(failure)

    def _finish(self, number: int, on_gpu: bool, inputs_ready: Any = None) -> None:
        # Apart from the operation: a fault of this GPU is this worker's, not the group's.
        while inputs_ready is not None and not inputs_ready.query():
            if self.interrupted:  # an earlier kernel may be a transfer that a dead peer never ends
                raise GroupBrokenError("interrupted")
            time.sleep(0)
        with self._heartbeat:
            failure = self._failure_of(self._under_way.pop(number), on_gpu)
        # Raised from here, as a traceback that held the work would keep its connections open.
        if failure is not None:
            raise GroupBrokenError(failure)

    def _failure_of(self, work: Any, on_gpu: bool) -> str | None:
        """Wait for an operation, and return why it failed, if it did."""
        try:
            if not (self._await_nccl(work) if on_gpu else self._await_gloo(work)):
                return "interrupted"
            work.wait()
        except RuntimeError as error:
            return str(error)
        return None

    def _await_nccl(self, work: Any) -> bool:
        while not work.is_completed():
            if self.interrupted:
                return False
            time.sleep(0)
        return True

    def _await_gloo(self, work: Any) -> bool:
        """Wait for `work`. False if interrupted: Gloo can miss a closed connection, and hang."""
        while not work.is_completed():
            last_chance = self.interrupted
            with contextlib.suppress(RuntimeError):
                work.wait(_WAIT_SLICE)
            if last_chance and not work.is_completed():
                _stuck_backends.append(self._gloo)
                return False
        return True


class _Transfer:
    """Waits in a thread for a Gloo send or receive, which cannot be polled and may never end."""

    def __init__(self, work: Any, backend: Any) -> None:
        self.ended = threading.Event()
        self.failure: str | None = None
        threading.Thread(target=self._wait, args=(work, backend), daemon=True).start()

    def _wait(self, work: Any, _kept_alive: Any) -> None:
        try:
            work.wait(_NO_TIMEOUT)
        except RuntimeError as error:
            self.failure = str(error)
        self.ended.set()


def _open_gloo(store: Store, rank: int, size: int, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address, lazy_init=False)]
    options._timeout = _CONNECT_TIMEOUT
    options._threads = 1
    backend = gloo(PrefixStore("gloo", store), rank, size, options)
    backend.set_timeout(_NO_TIMEOUT)
    return backend


def _open_nccl(store: Store, rank: int, size: int, address: str) -> Any:
    os.environ.update(_NCCL_SETTINGS)
    if address == "127.0.0.1":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _NO_TIMEOUT
    return nccl(PrefixStore("nccl", store), rank, size, options)


def _abort_together(backends: Sequence[Any]) -> None:
    """Abort NCCL backends in one group of calls. One at a time, they can wait for each other."""
    if backends:
        backends[0]._group_start()
        for backend in backends:
            backend.abort()
        backends[0]._group_end()


def _connections() -> set[int]:
    return {inode for inode, _ in _tcp_sockets()}


def _tcp_sockets() -> Iterator[tuple[int, socket.socket]]:
    """Yield this process's TCP connections with their inodes. Each is valid until the next."""
    for entry in Path("/dev/fd").iterdir():
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(int(entry.name)).st_mode):
                continue
            # Only the duplicate is looked at: another thread may reuse the number at any time.
            duplicate = os.dup(int(entry.name))
            status = os.fstat(duplicate)
            if not stat.S_ISSOCK(status.st_mode):
                os.close(duplicate)
                continue
            with socket.socket(fileno=duplicate) as connection:
                listens = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if connection.family in (socket.AF_INET, socket.AF_INET6) and not listens:
                    yield status.st_ino, connection
