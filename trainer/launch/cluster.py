"""This process's place among hosts, from the config or from torchrun's or SLURM's environment."""

import errno
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import Problems, refuse
from trainer.spec.execution import ParallelSpec, split_address

TOKEN_VARIABLE = "TRAIN_TOKEN"
_SHORTEST_TOKEN = 8
_FIRST_SLURM_PORT = 20000


def is_surplus_task(environ: Mapping[str, str] = os.environ) -> bool:
    """A job launcher starts a task per worker; a host's first one runs them all, the rest exit."""
    return _launcher_counts(environ) is not None and _local_rank(environ) > 0


def placement(spec: ParallelSpec, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The `parallel` keys that the job launcher settles."""
    if (counts := _launcher_counts(environ)) is None:
        return {}
    tasks, nodes, node_rank = counts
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
    """A name that stays the same when the scheduler requeues the job."""
    return environ.get("SLURM_JOB_ID")


def _under_torchrun(environ: Mapping[str, str]) -> bool:
    return "LOCAL_WORLD_SIZE" in environ and "WORLD_SIZE" in environ


def _local_rank(environ: Mapping[str, str]) -> int:
    return int(environ.get("LOCAL_RANK" if _under_torchrun(environ) else "SLURM_LOCALID", 0))


def _launcher_counts(environ: Mapping[str, str]) -> tuple[int, int, int] | None:
    """Tasks, hosts and this host's number."""
    if _under_torchrun(environ):
        tasks = int(environ["WORLD_SIZE"])
        return tasks, tasks // int(environ["LOCAL_WORLD_SIZE"]), int(environ.get("GROUP_RANK", 0))
    # Only srun sets the step's variables. A batch script that runs `train` itself is one host.
    if "SLURM_STEP_NUM_TASKS" in environ:
        names = ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_NODEID")
        tasks, nodes, node_rank = (int(environ[name]) for name in names)
        return tasks, nodes, node_rank
    return None


def _launcher_rendezvous(environ: Mapping[str, str]) -> str:
    if _under_torchrun(environ):
        # torchrun's own store has MASTER_PORT.
        return f"{environ['MASTER_ADDR']}:{int(environ['MASTER_PORT']) + 1}"
    first = re.split(r",(?![^\[]*\])", environ["SLURM_STEP_NODELIST"])[0]
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first)
    return f"{host}:{_FIRST_SLURM_PORT + int(environ['SLURM_JOB_ID']) % 10000}"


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
    """The rendezvous socket, if this host is the one that owns the address."""
    assert spec.rendezvous is not None
    if spec.node_rank not in ("auto", 0):
        return None
    try:
        family, *_, address = socket.getaddrinfo(
            *split_address(spec.rendezvous), type=socket.SOCK_STREAM
        )[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        if spec.node_rank == "auto" and error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE):
            return None
        raise refuse(
            "parallel.rendezvous", f"This host cannot listen there: {error.strerror}."
        ) from None
