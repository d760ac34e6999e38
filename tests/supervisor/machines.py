"""Two hosts on one machine: a directory each and, on request, a network namespace each."""

import contextlib
import functools
import os
import secrets
import shutil
import socket
import subprocess
from dataclasses import dataclass

import pytest

from tests.launcher import TRAIN, Command, Leash, enter_network_namespace
from tests.supervisor.recipe import RECIPE
from tests.support import events, rows, wait_for

TOKEN = "correct-horse-battery"
_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples; the namespaces have no way out


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@dataclass
class Link:
    namespaces: list[str]

    def cut(self):
        """Packets vanish, and neither side is told."""
        _ip("-n", self.namespaces[1], "link", "set", "cable", "down")

    def mend(self):
        _ip("-n", self.namespaces[1], "link", "set", "cable", "up")


@contextlib.contextmanager
def linked_namespaces():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root, and ip from iproute2")
    first, second = names = [f"train-test-{secrets.token_hex(4)}" for _ in _ADDRESSES]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                _ip("netns", "add", name)
                cleanup.callback(_ip, "netns", "delete", name)
            peer = ["peer", "name", "cable", "netns", second]
            _ip("-n", first, "link", "add", "cable", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for name, address in zip(names, _ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                _ip("-n", name, "link", "set", device, "up")
        yield Link(names)


@contextlib.contextmanager
def _reserved_port():
    """Bound but not listening: the run can listen on it, and nothing else is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _rig(namespace, leash):
    if namespace:
        enter_network_namespace(namespace)
    leash.attach()


class Machines(contextlib.ExitStack):
    def __init__(self, root, link=None):
        super().__init__()
        self.link = link
        self.address = _ADDRESSES[0] if link else "127.0.0.1"
        self.port = 29400 if link else self.enter_context(_reserved_port())
        self.leash = Leash(root / "leash")
        self.homes = [root / "first", root / "second"]
        self.run = self.homes[0] / "run"
        self._commands = []
        for home in self.homes:
            home.mkdir()

    def execute(self, host, words, **environment):
        log = self.homes[host].parent / f"command-{len(self._commands)}.log"
        namespace = self.link and self.link.namespaces[host]
        place = {"cwd": self.homes[host], "env": {"TRAIN_TOKEN": TOKEN} | environment, "log": log}
        if words[: len(TRAIN)] == TRAIN:
            rig = functools.partial(_rig, namespace, self.leash)
            command = Command(*words[len(TRAIN) :], prepare=rig, **place)
        else:
            inside = ["ip", "netns", "exec", namespace] if namespace else []
            command = Command(program=[*inside, *words], **place)
        self._commands.append(self.enter_context(command))
        return command

    def words(self, host):
        # On a shared loopback both hosts own the address, so they are told which is the first.
        rank = [] if self.link else [f"parallel.node_rank={host}"]
        place = ["parallel.nodes=2", f"parallel.rendezvous={self.address}:{self.port}", *rank]
        return [*RECIPE, *place, "run_dir=run"]

    def train(self, host, *keys, **environment):
        """A key that is given twice takes its later value."""
        words = {word.partition("=")[0]: word for word in [*self.words(host), *keys]}
        return self.execute(host, [*TRAIN, *words.values()], **environment)

    def step(self):
        logged = rows(self.run / "metrics.jsonl")
        return logged[-1]["step"] if logged else 0

    def wait_for_steps(self, count):
        self.wait_for_step(self.step() + count)

    def wait_for_step(self, step):
        self._wait(lambda: self.step() >= step)

    def wait_for_event(self, name, count=1):
        self._wait(lambda: len(events(self.run, name)) >= count)

    def _wait(self, condition):
        try:
            wait_for(condition, timeout=90)
        except AssertionError:
            pytest.fail("\n----\n".join(command.output for command in self._commands))
