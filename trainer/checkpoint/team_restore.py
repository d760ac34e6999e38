"""Resuming a split model from any checkpoint: one holder reads each row, and the others receive."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from trainer.checkpoint.damage import Damaged
from trainer.checkpoint.encryption import matching_key
from trainer.checkpoint.manifest import Manifest
from trainer.checkpoint.reader import Reader
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.streaming import Form, ReadTarget
from trainer.checkpoint.team import Team, rows_in
from trainer.checkpoint.tensors import untie
from trainer.errors import RunError
from trainer.runtime.collectives import announce, poll, raw
from trainer.state import Snapshot


def restore_into(
    tensors: Mapping[str, Tensor], store: CheckpointStore, team: Team
) -> Snapshot | None:
    """A collective `store.restore`, straight into this rank's `tensors`.

    The snapshot has those of them that were stored. If this raises, they hold garbage.
    """
    group = team.group

    def attempt(step: int, names: list[str]) -> tuple[dict[str, Tensor], str | None]:
        stored = {name: tensors[name] for name in names if name in tensors}
        distinct, damage = untie(stored)[0], None
        try:
            _read_share(distinct, store, team, step)
        except Damaged as error:
            damage = str(error)
        if not (damage := next(filter(None, poll(group, damage)), None)):
            _pass_on(distinct, team)
        return stored, damage

    def lead(directory: Path, manifest: Manifest) -> Snapshot:
        if manifest.key_id:
            matching_key(store.key, manifest.key_id, directory)
        names = [n for n in team.layout.placements if manifest.owner(n) in manifest.tensors]
        stored, damage = attempt(*announce(group, [manifest.step, names]))
        if damage:
            raise Damaged(damage)
        return Snapshot(manifest.step, stored, manifest.progress)

    if group.leads:
        snapshot = store.restore(lead)
        announce(group, None)
        announce(group, snapshot and [snapshot.step, snapshot.progress])
        return snapshot
    stored: dict[str, Tensor] = {}
    while order := announce(group, None):
        stored, _ = attempt(*order)
    found = announce(group, None)
    return Snapshot(found[0], stored, found[1]) if found else None


def _read_share(
    tensors: Mapping[str, Tensor], store: CheckpointStore, team: Team, step: int
) -> None:
    views, slices = team.share(tensors)
    if not views:
        return
    reader = Reader(
        store.checkpoint_dir.directory(step), store.checkpoint_dir.manifest(step), store.key
    )
    for name, view in views.items():
        if reader.form(name) != Form(view.dtype, slices[name].shape):
            raise RunError(
                f"The state of step {step} does not fit this run: it has no {name} "
                f"of shape {list(slices[name].shape)} and type {view.dtype}."
            )
    reader.fill({name: ReadTarget(slices[name].region, view) for name, view in views.items()})


def _pass_on(tensors: Mapping[str, Tensor], team: Team) -> None:
    for holders, division in team.divisions(tensors):
        if len(holders) > 1:
            peers = team.group.subgroup(holders)
            for reader, share in division.items():
                for name, rows in share.items():
                    peers.broadcast(raw(rows_in(tensors[name], rows)), holders.index(reader))
