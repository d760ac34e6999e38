"""Checkpoints of a sharded model, which its ranks write and read together."""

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
from trainer.checkpoint.format.streaming import ReadTarget
from trainer.checkpoint.format.tensors import DTYPES, dtype_name, untie
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.reader import Reader
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import as_bytes, broadcast_json, gather_json
from trainer.distributed.group import Group
from trainer.errors import Problems, RunError
from trainer.layout.holders import Holders, divide, tensor_groups
from trainer.layout.placement import Layout, shape_of
from trainer.rundir.paths import RunDir
from trainer.state import MODEL, Snapshot
from trainer.wording import first_few

_MOST_NAMED = 8


class LeaderChannel(Protocol):
    """Sends values to the leader from any thread. Collectives are for the main thread alone."""

    def post(self, topic: str, value: Any) -> None: ...

    def collect(self, topic: str) -> list[Any]:
        """Wait for all other ranks' values. Raises `GroupBrokenError` if the group ends first."""
        ...


@dataclass(frozen=True)
class ShardGroup:
    """The ranks of a sharded model, and how they divide the reading and writing of its slices."""

    group: Group
    layout: Layout
    channel: LeaderChannel
    storing_ranks: Collection[int]
    """The ranks that see the run directory, and have its key."""

    def divisions(
        self, tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[Holders, dict[int, dict[str, range]]]]:
        """For each tensor group of this rank, yield its holders and the rows that each stores."""
        for holders, names in tensor_groups(self.layout).items():
            if self.group.rank in holders:
                held = {name: tensors[name] for name in names if name in tensors}
                sizes = {name: (len(t) if t.ndim else 1, t.nbytes) for name, t in held.items()}
                yield (
                    holders,
                    divide(sizes, [rank for rank in holders if rank in self.storing_ranks]),
                )

    def own_part(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Slice]]:
        """Return the views that this rank writes or reads, and the slice that each is."""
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


def find_storing_ranks(
    group: Group, layout: Layout, run: RunDir, key: Key | None
) -> frozenset[int]:
    """Find the ranks that see the run directory and have its key, on several hosts.

    Refuses a run in which some slice has no such holder.
    """
    name, key_id = broadcast_json(group, group.is_leader and [_create_marker(run), key and key.id])
    try:
        own = [(run.path / name).exists(), (key and key.id) == key_id]
    except OSError:
        own = [False, True]
    try:
        answers = gather_json(group, own)
    finally:
        if group.is_leader:
            (run.path / name).unlink(missing_ok=True)
    storing_ranks = frozenset(rank for rank, answer in enumerate(answers) if all(answer))
    needed = sorted(
        {
            rank
            for ranks in tensor_groups(layout)
            if storing_ranks.isdisjoint(ranks)
            for rank in ranks
        }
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
    return storing_ranks


def _create_marker(run: RunDir) -> str:
    """Create a file with a new name, since a copy of the directory would have all the others."""
    marker = run.path / f".shared-{secrets.token_hex(8)}"
    try:
        for earlier in run.path.glob(".shared-" + "[0-9a-f]" * 16):
            earlier.unlink(missing_ok=True)
        marker.touch()
    except OSError as error:
        raise RunError(f"{run.path} cannot be written to: {error.strerror}.") from None
    return marker.name


def restore_into(
    tensors: Mapping[str, Tensor],
    store: CheckpointStore,
    shards: ShardGroup,
    frozen: Collection[str] = (),
) -> Snapshot | None:
    """Run `store.restore` as a collective, straight into this rank's `tensors`.

    The snapshot has those of them that were stored. If this raises, they hold garbage.
    """
    group = shards.group

    def attempt(step: int, names: list[str]) -> tuple[dict[str, Tensor], str | None]:
        stored = {name: tensors[name] for name in names if name in tensors}
        return stored, read_into(stored, store, shards, step)

    def lead(directory: Path, manifest: Manifest) -> Snapshot:
        if manifest.key_id:
            matching_key(store.key, manifest.key_id, directory)
        names = [n for n in shards.layout.placements if manifest.owner(n) in manifest.tensors]
        stored, damage = attempt(*broadcast_json(group, [manifest.step, names]))
        if damage:
            raise Damaged(damage)
        return Snapshot(manifest.step, stored, manifest.progress)

    if group.is_leader:
        snapshot = store.restore(lead, frozen)
        broadcast_json(group, None)
        broadcast_json(group, snapshot and [snapshot.step, snapshot.progress])
        return snapshot
    stored: dict[str, Tensor] = {}
    while order := broadcast_json(group, None):
        stored, _ = attempt(*order)
    found = broadcast_json(group, None)
    return Snapshot(found[0], stored, found[1]) if found else None


def read_into(
    tensors: Mapping[str, Tensor], store: CheckpointStore, shards: ShardGroup | None, step: int
) -> str | None:
    """Fill `tensors` from one checkpoint. Returns the damage that any rank found, if one did.

    With `shards` it is a collective: one holder reads each row, and sends it to the others.
    """
    distinct, damage, directory = untie(tensors)[0], None, store.checkpoint_dir
    views, slices = shards.own_part(distinct) if shards else (distinct, None)
    try:
        if views:
            reader = Reader(directory.directory(step), directory.manifest(step), store.key)
            reader.read_into(views, slices)
    except Damaged as error:
        damage = str(error)
    if shards and not (damage := next(filter(None, gather_json(shards.group, damage)), None)):
        _broadcast_parts(distinct, shards)
    return damage


def _broadcast_parts(tensors: Mapping[str, Tensor], shards: ShardGroup) -> None:
    for holders, division in shards.divisions(tensors):
        if len(holders) > 1:
            peers = shards.group.subgroup(holders)
            for reader, own_part in division.items():
                for name, rows in own_part.items():
                    peers.broadcast(as_bytes(rows_in(tensors[name], rows)), holders.index(reader))


def with_whole_weights(
    slices: Mapping[str, Tensor],
    layout: Layout,
    group: Group,
    use: Callable[[WholeWeights], object],
) -> None:
    """Have the leader call `use` with whole weights, which are gathered one tensor at a time.

    It is a collective. `slices` are under the model's plain names.
    """
    dtypes: dict[str, str] = {}
    tied: dict[str, str] = {}
    own = {name: dtype_name(tensor.dtype) for name, tensor in slices.items()}, untie(slices)[1]
    for their_dtypes, their_ties in gather_json(group, own):
        dtypes |= their_dtypes
        tied |= their_ties

    def fetch(name: str) -> Tensor:
        placement, dtype = (
            layout.placements[MODEL + broadcast_json(group, name)],
            DTYPES[dtypes[name]],
        )
        target = ReadTarget(whole(placement.shape), torch.empty(placement.shape, dtype=dtype))
        for region, (source, *_) in placement.holders(layout.mesh).items():
            part = torch.empty(shape_of(region), dtype=dtype) if source else slices[name]
            if source:
                group.receive(as_bytes(part), source)
            target.take(region, part.detach())
        return target.tensor

    if group.is_leader:
        shapes = {name: layout.placements[MODEL + name].shape for name in dtypes.keys() - tied}
        outline = {
            name: (dtypes[name], shape, math.prod(shape) * DTYPES[dtypes[name]].itemsize)
            for name, shape in shapes.items()
        }
        use(WholeWeights(outline, tied, fetch))
        broadcast_json(group, None)
        return
    while (name := broadcast_json(group, None)) is not None:
        holders = layout.placements[MODEL + name].holders(layout.mesh).values()
        if any(ranks[0] == group.rank for ranks in holders):
            group.send(as_bytes(slices[name].cpu()), 0)
