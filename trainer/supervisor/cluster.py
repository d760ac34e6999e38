"""This process's place among hosts, from the config or from torchrun's or SLURM's environment."""

import errno
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import Problems, refuse
from trainer.schema.parallel import ParallelSpec, split_address

TOKEN_VARIABLE = "TRAIN_TOKEN"
_SHORTEST_TOKEN = 8
_FIRST_SLURM_PORT = 20000


def is_surplus_task(environ: Mapping[str, str] = os.environ) -> bool:
    """Tell whether this task should exit: a host's first task runs all of its workers."""
    return _launcher_counts(environ) is not None and _local_rank(environ) > 0


def placement(spec: ParallelSpec, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Return the `parallel` keys that the job launcher settles."""
    if (counts := _launcher_counts(environ)) is None:
        return {}
    tasks, nodes, node_rank = counts
    if spec.nodes not in (1, nodes):
        raise refuse("parallel.nodes", f"The job has {nodes}. Leave the key to the job launcher.")
    if tasks % nodes:
        raise refuse(
            "parallel.workers", f"The job's {tasks} tasks do not divide among {nodes} hosts."
        )
    values: dict[str, Any] = {"parallel.nodes": nodes, "parallel.node_rank": node_rank}
    if tasks > nodes:
        values["parallel.workers"] = tasks // nodes
    if nodes > 1 and spec.rendezvous is None:
        values["parallel.rendezvous"] = _launcher_rendezvous(environ)
    return values


def job_name(environ: Mapping[str, str] = os.environ) -> str | None:
    """Return the scheduler's name for the job, which stays the same when it is requeued."""
    return environ.get("SLURM_JOB_ID")


def _under_torchrun(environ: Mapping[str, str]) -> bool:
    return "LOCAL_WORLD_SIZE" in environ and "WORLD_SIZE" in environ


def _local_rank(environ: Mapping[str, str]) -> int:
    return _number(environ, "LOCAL_RANK" if _under_torchrun(environ) else "SLURM_LOCALID")


def _text(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise refuse(f"${name}", "The job launcher's other variables are set, but not this one.")
    return environ[name]


def _number(environ: Mapping[str, str], name: str, least: int = 0) -> int:
    text = _text(environ, name)
    if not text.isdecimal() or int(text) < least:
        raise refuse(f"${name}={text}", f"Expected a whole number, {least} or more.")
    return int(text)


def _launcher_counts(environ: Mapping[str, str]) -> tuple[int, int, int] | None:
    """Return the numbers of tasks and hosts, and this host's. None for a single task."""
    if _under_torchrun(environ):
        tasks, nodes, node_rank = "WORLD_SIZE", "GROUP_WORLD_SIZE", "GROUP_RANK"
    elif "SLURM_STEP_NUM_TASKS" in environ:
        # Only srun sets the step's variables. A batch script that runs `train` itself is one host.
        tasks, nodes, node_rank = "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_NODEID"
    else:
        return None
    if (count := _number(environ, tasks, least=1)) == 1:
        return None
    return count, _number(environ, nodes, least=1), _number(environ, node_rank)


def _launcher_rendezvous(environ: Mapping[str, str]) -> str:
    if _under_torchrun(environ):
        # torchrun's own store has MASTER_PORT.
        return f"{_text(environ, 'MASTER_ADDR')}:{_number(environ, 'MASTER_PORT') + 1}"
    first = re.split(r",(?![^\[]*\])", _text(environ, "SLURM_STEP_NODELIST"))[0]
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first)
    return f"{host}:{_FIRST_SLURM_PORT + _number(environ, 'SLURM_JOB_ID') % 10000}"


def read_token(spec: ParallelSpec, environ: Mapping[str, str] = os.environ) -> bytes:
    """Check the keys for several hosts, and return their secret. One host needs none."""
    problems, token = Problems(), b""
    if spec.nodes == 1:
        if spec.rendezvous is not None:
            problems.add("parallel.rendezvous", "It is for several hosts. Set parallel.nodes too.")
    else:
        if spec.rendezvous is None:
            problems.add("parallel.rendezvous", "Several hosts need the first one's HOST:PORT.")
        with problems.collect():
            token = _token(spec.token_file, environ)
    if spec.node_rank != "auto" and spec.node_rank >= spec.nodes:
        problems.add("parallel.node_rank", f"It must be below parallel.nodes={spec.nodes}.")
    problems.raise_if_any()
    return token


def _token(file: str | None, environ: Mapping[str, str]) -> bytes:
    try:
        token = Path(file).read_bytes() if file else os.fsencode(environ.get(TOKEN_VARIABLE, ""))
    except OSError as error:
        raise refuse("parallel.token_file", f"It cannot be read: {error.strerror}.") from None
    token = token.removeprefix(b"\xef\xbb\xbf").strip()
    if len(token) < _SHORTEST_TOKEN:
        raise refuse(
            "parallel.token_file",
            f"Several hosts need a shared secret of {_SHORTEST_TOKEN} characters or more, in this "
            f"file or in ${TOKEN_VARIABLE}. `openssl rand -hex 16` makes one.",
        )
    return token


def listen_if_first(spec: ParallelSpec) -> socket.socket | None:
    """Open the rendezvous socket, if this host owns the address. Otherwise return None."""
    assert spec.rendezvous is not None
    if spec.node_rank not in ("auto", 0):
        return None
    host, port = split_address(spec.rendezvous)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise refuse("parallel.rendezvous", f"This host knows no address for {host}.") from None
    _check_reachable(host, str(address[0]))
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if spec.node_rank == "auto" and error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
            return None
        raise refuse(
            "parallel.rendezvous", f"This host cannot listen there: {error.strerror}."
        ) from None


def _check_reachable(host: str, address: str) -> None:
    found = ipaddress.ip_address(address)
    # Many systems map their own name to loopback, where the other hosts would never find them.
    if found.is_unspecified or (found.is_loopback and host not in (address, "localhost")):
        meaning = "" if host == address else f" is {address} here, which"
        raise refuse(
            "parallel.rendezvous",
            f"{host}{meaning} is no address that other hosts can reach. "
            "Give the first host's address on their network, as ADDRESS:PORT.",
        )
