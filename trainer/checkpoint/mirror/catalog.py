"""Names and lists what a mirror holds. It has the layout of a run directory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer.checkpoint.directory import STEP
from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.manifest import Manifest
from trainer.checkpoint.mirror.remote import Remote
from trainer.rundir.paths import RunDir

_CHECKPOINTS = "checkpoints"
FROZEN = f"{_CHECKPOINTS}/{manifests.FROZEN}"
"""The folder of the frozen tensors. A mirror has no link to them in each checkpoint."""


def records(run: RunDir) -> list[Path]:
    """List what a resume needs besides a checkpoint. The config is last, as it makes a run."""
    return [run.metrics, run.events, run.preprocessing, run.launch, run.config]


def outcomes(run: RunDir) -> list[Path]:
    """List what a run writes as it ends, and removes when it goes on."""
    return [run.model, run.encrypted_model, run.history, run.summary]


def resend_marker(run: RunDir, name: str) -> Path:
    """The file that marks the mirror's copy of a frozen file as damaged, and to be sent again."""
    return run.path / FROZEN / f"{name}.resend"


def folder(step: int) -> str:
    return f"{_CHECKPOINTS}/step-{step}"


def manifest_name(step: int) -> str:
    return f"{folder(step)}/{manifests.NAME}"


def steps(remote: Remote) -> list[int]:
    """List the mirror's steps in ascending order, including uploads that were cut short."""
    return sorted(int(match[1]) for n in remote.names(_CHECKPOINTS) if (match := STEP.fullmatch(n)))


def read_manifest(remote: Remote, step: int) -> Manifest | None:
    """Read a step's manifest. None means an unfinished upload, which is no damage."""
    try:
        content = b"".join(at_most(manifests.MAX_BYTES, remote.chunks(manifest_name(step))))
    except FileNotFoundError:
        return None
    manifest = manifests.parse_manifest(content, f"Step {step} in the mirror {remote}")
    if manifest.step != step:
        raise Damaged(f"{manifests.NAME} is that of step {manifest.step}")
    return manifest


def at_most(limit: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield chunks up to the one that passes `limit`, so that too long a file shows as such."""
    for chunk in chunks:
        yield chunk
        limit -= len(chunk)
        if limit < 0:
            return
