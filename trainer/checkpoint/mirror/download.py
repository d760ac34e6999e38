"""Copies from a mirror back to a run. It needs no key, as the hashes are of the stored bytes."""

from contextlib import suppress

from trainer.checkpoint.directory import CheckpointDirectory, write_synced
from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.manifest import Manifest, StoredFile
from trainer.checkpoint.mirror import catalog, ownership
from trainer.checkpoint.mirror.remote import Remote
from trainer.checkpoint.writer import Emit
from trainer.errors import RunError
from trainer.rundir.files import replacing
from trainer.rundir.paths import RunDir


def recover(run: RunDir, remote: Remote, emit: Emit) -> bool:
    """Download a whole run. False if the mirror holds none."""
    owner = ownership.read_owner(remote, run)
    present = remote.names("")
    if owner is None or run.config.name not in present:
        return False
    run.path.mkdir(parents=True, exist_ok=True)
    fetched = _fetch(run, remote, emit, only_newest=False)
    ownership.adopt(run, owner)
    for path in [*catalog.outcomes(run), *catalog.records(run)]:
        if path.name in present:
            with replacing(path) as file:
                file.writelines(remote.chunks(path.name))
    step = fetched[0].step if fetched else None
    reached = f"up to step {step}" if fetched else "which has no checkpoint yet"
    message = f"Recovered the run from the mirror {remote}, {reached}."
    emit("mirror_recovered", step=step, message=message)
    return True


def fetch_newest(run: RunDir, remote: Remote, emit: Emit) -> bool:
    """Download the newest good state. False if the mirror has none."""
    if ownership.read_owner(remote, run) is None:
        return False
    fetched = _fetch(run, remote, emit, only_newest=True)
    for manifest in fetched:
        message = f"Fetched the checkpoint of step {manifest.step} from the mirror {remote}."
        emit("mirror_recovered", step=manifest.step, message=message)
    return bool(fetched)


def fetch_frozen(run: RunDir, remote: Remote, name: str, stored: StoredFile) -> None:
    """Download one file of frozen tensors. Raises `Damaged` if the mirror has no good copy."""
    if name not in remote.names(catalog.FROZEN):
        raise Damaged("it is missing there")
    chunks = catalog.at_most(stored.size, remote.chunks(f"{catalog.FROZEN}/{name}"))
    try:
        CheckpointDirectory(run.checkpoints).put_frozen(name, stored, chunks)
    except Damaged:
        catalog.resend_marker(run, name).touch()
        raise


def _fetch(run: RunDir, remote: Remote, emit: Emit, only_newest: bool) -> list[Manifest]:
    """Download all good checkpoints, newest first, or only the newest that can be resumed."""
    checkpoint_dir = CheckpointDirectory(run.checkpoints)
    checkpoint_dir.sweep()
    fetched, damaged = [], False
    for step in reversed(catalog.steps(remote)):
        try:
            manifest = catalog.read_manifest(remote, step)
            if manifest is None or (only_newest and not manifest.resumable):
                continue
            _download(run, remote, manifest)
        except Damaged as damage:
            damaged = True
            message = f"Step {step} in the mirror {remote} is damaged: {damage}."
            emit("checkpoint_damaged", step=step, message=message)
            continue
        fetched.append(manifest)
        if only_newest:
            break
    if damaged and not any(manifest.resumable for manifest in fetched):
        raise RunError(
            f"No checkpoint is good, in {run.checkpoints} or in the mirror {remote}, "
            "so the run cannot be resumed."
        )
    return fetched


def _download(run: RunDir, remote: Remote, manifest: Manifest) -> None:
    checkpoint_dir, folder = CheckpointDirectory(run.checkpoints), catalog.folder(manifest.step)
    present = remote.names(folder)
    with checkpoint_dir.staging(manifest.step) as staged:
        for name, stored in manifest.files.items():
            if manifest.is_frozen(name):
                tried = (checkpoint_dir.frozen / name, catalog.resend_marker(run, name))
                # The checkpoint is good without it: loading may find the tensors elsewhere.
                with suppress(Damaged):
                    if not any(path.exists() for path in tried):
                        fetch_frozen(run, remote, name, stored)
                checkpoint_dir.link_frozen(name, staged)
                continue
            if name not in present:
                raise Damaged(f"{name} is missing")
            chunks = catalog.at_most(stored.size, remote.chunks(f"{folder}/{name}"))
            manifests.check_hash(name, write_synced(staged / name, chunks).sha256, stored)
        write_synced(staged / manifests.NAME, [manifest.encode()])
        checkpoint_dir.commit(staged, manifest)
