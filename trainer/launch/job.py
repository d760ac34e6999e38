"""The run directory of a command that names none, within a scheduler's job.

A job may run several commands, and be requeued. Each command must find its own run again.
"""

import fcntl
import hashlib
import json
import os
from pathlib import Path

from trainer.errors import refuse
from trainer.rundir.files import read_json
from trainer.schema.run import RunSpec
from trainer.schema.shape import dotted, leaves

JOB_MARKER = ".job"
"""Holds the digest of the settings that have the directory."""

# A script may work these out anew at each start, and they change no result.
_INCIDENTAL = (
    *("mode.", "run_dir.", "time_limit.", "checkpoint.", "logging."),
    *(f"parallel.{name}." for name in ("nodes", "node_rank", "rendezvous", "token_file")),
    *(f"callbacks.{name}." for name in ("mlflow", "prometheus", "summary", "on_request_exit")),
)
_DATA_FILES = ("data.path", "data.valid", "data.test")


def settings_digest(spec: RunSpec, *more: object) -> str:
    """Without the data's paths, as a requeued job may copy its files to another place."""
    settings = {
        name: value
        for key, value in leaves(spec.model_dump(mode="json"))
        if not f"{(name := dotted(key))}.".startswith(_INCIDENTAL)
        and not (name in _DATA_FILES and isinstance(value, str))
        and value is not None
    }
    return hashlib.sha256(json.dumps([settings, *more], sort_keys=True).encode()).hexdigest()


def claim_directory(first: Path, digest: str) -> Path:
    """`find_directory`, having taken `first` if it was free."""
    try:
        first.mkdir(parents=True, exist_ok=True)
        with (first / JOB_MARKER).open("a") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)  # a job's steps may start at once
            if not marker.seek(0, os.SEEK_END):
                json.dump({"settings": digest}, marker)
    except OSError as error:
        raise refuse("run_dir", f"{first} cannot be written to: {error.strerror}.") from None
    return find_directory(first, digest)


def find_directory(first: Path, digest: str) -> Path:
    """`first`, unless other settings have it. Then a name beside it that follows from `digest`."""
    own = first.with_name(f"{first.name}-{digest[:8]}")
    taken = read_json(first / JOB_MARKER).get("settings", digest) != digest
    return own if taken or own.exists() else first
