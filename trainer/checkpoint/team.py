"""The ranks of a split model, which write and read each checkpoint together."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from trainer.checkpoint.encryption import Key
from trainer.checkpoint.regions import Slice, rows_of, whole
from trainer.errors import Problems, RunError
from trainer.layout.placement import Layout
from trainer.layout.writers import Holders, divide, tensor_groups
from trainer.rundir.paths import RunDir
from trainer.runtime.collectives import announce, poll
from trainer.runtime.group import Group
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
