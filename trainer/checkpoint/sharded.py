"""The ranks of a split model, which write and read each checkpoint together."""

import math
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import Key, matching_key
from trainer.checkpoint.format.manifest import Manifest
from trainer.checkpoint.format.regions import Slice, rows_of, whole
from trainer.checkpoint.format.streaming import Form, ReadTarget
from trainer.checkpoint.format.tensors import DTYPES, dtype_name, untie
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.reader import Reader
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import announce, poll, raw
from trainer.distributed.group import Group
from trainer.errors import Problems, RunError
from trainer.layout.holders import Holders, divide, tensor_groups
from trainer.layout.placement import Layout, shape_of
from trainer.rundir.paths import RunDir
from trainer.state import MODEL, Snapshot
from trainer.wording import first_few

_MOST_NAMED = 8


class Mail(Protocol):
    """A way to the leader for any thread, as a group's collectives are for the main one alone."""

    def post(self, topic: str, value: Any) -> None: ...

    def collect(self, topic: str) -> list[Any]:
        """From all other ranks. Raises `GroupBrokenError` if the group ends first."""
        ...


@dataclass(frozen=True)
class Team:
    group: Group
    layout: Layout
    mail: Mail
    able: Collection[int]
    """The ranks that see the run directory, and have its key."""

    def divisions(
        self, tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[Holders, dict[int, dict[str, range]]]]:
        """For each lot that this rank holds, the rows of `tensors` that each holder sees to."""
        for holders, names in tensor_groups(self.layout).items():
            if self.group.rank in holders:
                held = {name: tensors[name] for name in names if name in tensors}
                sizes = {name: (len(t) if t.ndim else 1, t.nbytes) for name, t in held.items()}
                yield holders, divide(sizes, [rank for rank in holders if rank in self.able])

    def share(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Slice]]:
        """The views of `tensors` that this rank writes or reads, and what each is a part of."""
        views, slices = {}, {}
        for _, division in self.divisions(tensors):
            for name, rows in division.get(self.group.rank, {}).items():
                placement, tensor = self.layout.placements[name], tensors[name]
                region = placement.region(self.layout.mesh, self.group.rank)
                assert region is not None
                if tensor.numel():
                    views[name], region = rows_in(tensor, rows), rows_of(region, rows)
                else:
                    views[name], region = tensor.new_empty(placement.shape), whole(placement.shape)
                slices[name] = Slice(placement.shape, region)
        return views, slices


def rows_in(tensor: Tensor, rows: range) -> Tensor:
    return tensor[rows.start : rows.stop] if tensor.ndim else tensor


def find_able(group: Group, layout: Layout, run: RunDir, key: Key | None) -> frozenset[int]:
    """On several hosts. Refuses a run in which some slice has no holder that can store it."""
    name, key_id = announce(group, group.leads and [_leave_mark(run), key and key.id])
    try:
        own = [(run.path / name).exists(), (key and key.id) == key_id]
    except OSError:
        own = [False, True]
    try:
        answers = poll(group, own)
    finally:
        if group.leads:
            (run.path / name).unlink(missing_ok=True)
    able = frozenset(rank for rank, answer in enumerate(answers) if all(answer))
    needed = sorted(
        {rank for ranks in tensor_groups(layout) if able.isdisjoint(ranks) for rank in ranks}
    )
    problems, why = Problems(), "No other rank holds their slices, so they must write them."
    if blind := [rank for rank in needed if not answers[rank][0]]:
        problems.add(
            "run_dir",
            f"Ranks {first_few(blind, _MOST_NAMED)} do not see {run.path}. {why}\n"
            "Put it on a file system that all hosts have at the same path.",
        )
    if keyless := [rank for rank in needed if not answers[rank][1]]:
        problems.add(
            "checkpoint.key_file",
            f"Ranks {first_few(keyless, _MOST_NAMED)} do not have the first host's key. {why}\n"
            "Give every host the same key, or none.",
        )
    problems.raise_if_any()
    return able


def _leave_mark(run: RunDir) -> str:
    """A file of a new name, since a copy of the directory would have all the others."""
    mark = run.path / f".shared-{secrets.token_hex(8)}"
    try:
        for earlier in run.path.glob(".shared-" + "[0-9a-f]" * 16):
            earlier.unlink(missing_ok=True)
        mark.touch()
    except OSError as error:
        raise RunError(f"{run.path} cannot be written to: {error.strerror}.") from None
    return mark.name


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


def with_whole_weights(
    slices: Mapping[str, Tensor],
    layout: Layout,
    group: Group,
    use: Callable[[WholeWeights], object],
) -> None:
    """A collective. `slices` are under the model's plain names; only the leader calls `use`."""
    dtypes: dict[str, str] = {}
    tied: dict[str, str] = {}
    own = {name: dtype_name(tensor.dtype) for name, tensor in slices.items()}, untie(slices)[1]
    for their_dtypes, their_ties in poll(group, own):
        dtypes |= their_dtypes
        tied |= their_ties

    def fetch(name: str) -> Tensor:
        placement, dtype = layout.placements[MODEL + announce(group, name)], DTYPES[dtypes[name]]
        target = ReadTarget(whole(placement.shape), torch.empty(placement.shape, dtype=dtype))
        for region, (source, *_) in placement.holders(layout.mesh).items():
            part = torch.empty(shape_of(region), dtype=dtype) if source else slices[name]
            if source:
                group.receive(raw(part), source)
            target.take(region, part.detach())
        return target.tensor

    if group.leads:
        shapes = {name: layout.placements[MODEL + name].shape for name in dtypes.keys() - tied}
        outline = {
            name: (dtypes[name], shape, math.prod(shape) * DTYPES[dtypes[name]].itemsize)
            for name, shape in shapes.items()
        }
        use(WholeWeights(outline, tied, fetch))
        announce(group, None)
        return
    while (name := announce(group, None)) is not None:
        holders = layout.placements[MODEL + name].holders(layout.mesh).values()
        if any(ranks[0] == group.rank for ranks in holders):
            group.send(raw(slices[name].cpu()), 0)
