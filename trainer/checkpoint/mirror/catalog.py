"""What a mirror holds. It has the layout of a run directory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.checkpoint.directory import STEP
from trainer.checkpoint.format import encryption
from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.manifest import Manifest
from trainer.checkpoint.mirror.remote import Remote
from trainer.rundir.paths import RunDir

_CHECKPOINTS = "checkpoints"


def records(run: RunDir) -> list[Path]:
    """What a resume needs besides a checkpoint. The config is last: it makes a directory a run."""
    return [run.metrics, run.events, run.preprocessing, run.launch, run.config]


def outcomes(run: RunDir) -> list[Path]:
    """What a run writes as it ends, and removes when it goes on."""
    return [run.model, encryption.encrypted_path(run.model), run.history, run.summary]


def folder(step: int) -> str:
    return f"{_CHECKPOINTS}/step-{step}"


def manifest_name(step: int) -> str:
    return f"{folder(step)}/{manifests.NAME}"


def steps(remote: Remote) -> list[int]:
    """Ascending, with uploads that were cut short."""
    return sorted(int(match[1]) for n in remote.names(_CHECKPOINTS) if (match := STEP.fullmatch(n)))


def read_manifest(remote: Remote, step: int) -> Manifest | None:
    """None if there is none, which is an unfinished upload and no damage."""
    try:
        content = b"".join(at_most(manifests.MAX_BYTES, remote.chunks(manifest_name(step))))
    except FileNotFoundError:
        return None
    manifest = manifests.parse_manifest(content, f"Step {step} in the mirror {remote}")
    if manifest.step != step:
        raise Damaged(f"{manifests.NAME} is that of step {manifest.step}")
    return manifest


def at_most(limit: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Stops after the chunk that passes `limit`, so that too long a file still shows as one."""
    for chunk in chunks:
        yield chunk
        limit -= len(chunk)
        if limit < 0:
            return
