"""Who may join a run, and what the run lets others reach."""

import ipaddress
import json
import random
import shutil
import socket
from contextlib import suppress

import psutil

from tests.launcher import TRAIN
from tests.supervisor.machines import TOKEN
from tests.supervisor.recipe import RECIPE, outcome
from tests.support import DIGITS, events, summary, wait_for

JUNK = [
    b"GET / HTTP/1.1\r\n\r\n",
    b"x" * 100_000,
    b"[" * 4000 + b"\n",
    b'{"type": "proof", "challenge": "", "proof": ' + b"[" * 980 + b"]" * 980 + b"}\n",
    b'{"type": "proof", "challenge": "", "proof": "\\ud800\\u00e9"}\n',
    b'{"type": {}}\n',
    b'{"type": "brief"}\n{"type": "join"}\n',
    b'{"type": "signal", "number": 15}\n',
    *(random.Random(seed).randbytes(300) for seed in range(10)),
]


def answer_to(junk, machines):
    """All that the run says to it, up to hanging up."""
    answer = b""
    with socket.create_connection((machines.address, machines.port), timeout=30) as connection:
        with suppress(OSError):
            connection.sendall(junk)
            connection.shutdown(socket.SHUT_WR)
        with suppress(ConnectionError):
            while chunk := connection.recv(4096):
                answer += chunk
    return answer


def test_only_a_matching_host_with_the_token_gets_in(machines, on_one_host):
    token_file = machines.homes[0] / "token"
    token_file.write_text(f"{TOKEN}\n")
    machines.leash.allow(500)
    first = machines.train(0, f"parallel.token_file={token_file}", TRAIN_TOKEN="")
    wait_for((machines.run / "events.jsonl").exists)

    stranger = machines.train(1, TRAIN_TOKEN="another-secret")
    assert "has another token" in stranger.ends_with(2)

    dissenter = machines.train(1, "optimizer.lr=0.5", "seed=3", "parallel.workers=2")
    refusal = dissenter.ends_with(2)
    assert "3 problems" in refusal
    assert all(key in refusal for key in ("optimizer.lr=0.5", "seed=3", "parallel.workers=2"))

    copy = machines.homes[1] / "copy.csv"
    copy.write_text("".join(DIGITS.read_text().splitlines(keepends=True)[:-1]))
    assert "data.path" in machines.train(1, f"data.path={copy}").ends_with(2)

    shutil.copy(DIGITS, copy)
    place = [word for word in machines.words(1) if word.startswith("parallel.")]
    second = machines.execute(1, [*TRAIN, f"data.path={copy}", "data.label=label", *place])
    with socket.create_connection((machines.address, machines.port)):  # and says nothing
        machines.wait_for_step(1)
        for junk in JUNK:
            said = {json.loads(line)["type"] for line in answer_to(junk, machines).splitlines()}
            assert said <= {"challenge", "refused"}
        machines.leash.allow(None)
        first.ends_with(0)

    assert "steps=600" in second.ends_with(0), "it says what it took from the first host"
    assert outcome(machines.run) == on_one_host
    assert summary(machines.run)["faults"] == 0
    assert len(events(machines.run, "host_refused")) == 3
    for path in machines.run.rglob("*"):
        assert path.is_dir() or TOKEN.encode() not in path.read_bytes()


def test_one_host_listens_on_loopback_only(machines):
    words = [*RECIPE, "parallel.workers=2", "run_dir=run"]
    machines.leash.allow(0)
    supervisor = psutil.Process(machines.execute(0, [*TRAIN, *words]).pid)
    machines.wait_for_step(1)
    addresses = [
        connection.laddr.ip
        for process in [supervisor, *supervisor.children(recursive=True)]
        for connection in process.net_connections("inet")
    ]
    assert len(addresses) >= 2
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
