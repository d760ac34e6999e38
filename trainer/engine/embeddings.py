"""Embedding tables in training: a step reads and writes only the rows that have a gradient.

A value whose gradient is exactly zero is left alone: neither momentum nor weight decay moves it.
So the result does not depend on which other rows were looked up, as those of padding are.
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from trainer.engine.lookups import Lookups, RowSums, sparse_tables
from trainer.engine.update import Applied, UpdateState, average_rate
from trainer.optim import Optimizer
from trainer.optim.optimizer import RuleOptimizer
from trainer.optim.rows import RowOptimizer
from trainer.schema.precision import EmaSpec
from trainer.state import AVERAGE, BEST, MODEL, OPTIMIZER, RowChanges, Rows, copy_rows

LARGE_BYTES = 2**20
"""From this size on, a table is copied, checked and saved by its changed rows."""

_LAG = "average_lag"
_SMALLEST_LAG_SCALE = 2.0**-40
_SMALLEST_LAG = 2.0**-80
_BLOCK_VALUES = 2**22


def trained_by_rows(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Embedding]:
    """The tables that get updates by row. A third-party optimizer takes whole tensors only."""
    tables = sparse_tables(model) if isinstance(optimizer, RuleOptimizer) else {}
    return {name: layer for name, layer in tables.items() if layer.weight.requires_grad}


class EmbeddingTable:
    """One table's weights, optimizer slots, best weights and moving average.

    The average is `weights + scale * lag`. An update shrinks `scale` for all rows at once, and
    changes `lag` only where it changes the weights.
    """

    def __init__(self, weight: Tensor, optimizer: RowOptimizer, averages: bool) -> None:
        self._optimizer = optimizer
        self._slots = [*optimizer.slots, *[_LAG] * averages]
        # In one tensor, so that a step gathers once and scatters once.
        self._planes = weight.new_zeros(1 + len(self._slots), *weight.shape)
        self.weights = weight.data = self._planes[0].copy_(weight.detach())
        self.best = self.weights.to("cpu", copy=True)
        self.average = self.weights.clone() if averages else None
        self._changes, self._best_changes, self._average_changes = (
            RowChanges(like.new_zeros(len(like), dtype=torch.int32))
            for like in (self.weights, self.best, self.weights)
        )
        self._best_mark = self._average_mark = self._checked_mark = 0
        self._lagging = weight.new_zeros(0, dtype=torch.int64)
        """The rows whose average was not their weights, when it was last worked out."""
        self._checksums: Tensor | None = None

    def state(self, name: str) -> dict[str, Tensor]:
        """The optimizer's tensors, under their names in the state."""
        slots = zip(self._slots, self._planes[1:], strict=True)
        return {f"{OPTIMIZER}{slot}/{name}": plane for slot, plane in slots}

    def changes(self, name: str) -> dict[str, RowChanges]:
        """For each stored tensor, the record of its changes. A small table is copied whole."""
        if self.weights.nbytes < LARGE_BYTES:
            return {}
        changes = dict.fromkeys([MODEL + name, *self.state(name)], self._changes)
        changes[BEST + name] = self._best_changes
        return changes | ({} if self.average is None else {AVERAGE + name: self._average_changes})

    def update(self, gradient: RowSums, applied: Applied, lag_scale: Tensor) -> None:
        rows, moves = gradient.rows, gradient.values != 0
        if isinstance(applied.updates, Tensor):  # on a GPU
            moves &= applied.updates
        old = self._planes.index_select(1, rows)
        new = old.clone()
        weights, *slots = new.unbind()
        lag = None if self.average is None else slots.pop()
        self._optimizer.update(weights, gradient.values * applied.scale, slots, applied.numbers)
        if lag is not None:
            lag.add_((old[0] - weights).div_(lag_scale))
        self._write(rows, torch.where(moves, new, old))

    def rescale_lag(self, factor: Tensor) -> None:
        for rows in self._blocks(self._planes[-1].any(dim=1).nonzero()[:, 0]):
            planes = self._planes.index_select(1, rows)
            lag = planes[-1].mul_(factor)
            lag.masked_fill_(lag.abs() < _SMALLEST_LAG, 0)
            self._write(rows, planes)

    def refresh_average(self, lag_scale: Tensor) -> None:
        """Work out `average` from the lag. When this is done makes no difference."""
        assert self.average is not None
        changed = self._changes.since(self._average_mark)
        if isinstance(changed, slice):
            stale = torch.arange(len(self.weights), device=self.weights.device)
        else:
            stale = torch.cat([changed, self._lagging]).unique()
        lagging = [stale[:0]]
        for rows in self._blocks(stale):
            weights = self.weights[rows]
            self.average[rows] = average = self._planes[-1][rows].mul_(lag_scale).add_(weights)
            lagging.append(rows[(average != weights).any(dim=1)])
        self._average_changes.note(stale)
        self._lagging, self._average_mark = torch.cat(lagging), self._changes.mark()

    def keep_as_best(self, averaged: bool) -> None:
        source, changes = self.weights, self._changes
        if averaged and self.average is not None:
            source, changes = self.average, self._average_changes
        rows = changes.since(self._best_mark)
        copy_rows(self.best, source, rows)
        self._best_changes.note(rows)
        self._best_mark = changes.mark()

    def note_restored(self) -> None:
        """Take it that all of the table's tensors have been written anew."""
        for changes in (self._changes, self._best_changes):
            changes.note(slice(None))
        if self._checksums is not None:
            self.keep_checksums()

    def checksum(self, rows: Tensor) -> Tensor:
        """A checksum of the weights and slots in these rows."""
        return self._planes.index_select(1, rows).view(torch.int32).sum(dtype=torch.int32)

    def keep_checksums(self) -> None:
        """Keep a checksum for each row from now on, as no other rank may have a copy of it."""
        self._checksums, self._checked_mark = _row_sums(self._planes), self._changes.mark()

    def are_intact(self, rows: Rows) -> bool:
        if self._checksums is None:
            return True
        return torch.equal(_row_sums(self._planes[:, rows]), self._checksums[rows])

    def is_intact(self, thorough: bool) -> bool:
        """Check all rows, or those that have changed since the last check."""
        rows = slice(None) if thorough else self._changes.since(self._checked_mark)
        self._checked_mark = self._changes.mark()
        return self.are_intact(rows)

    def _write(self, rows: Tensor, planes: Tensor) -> None:
        if self._checksums is not None:
            # By the difference, so that a damaged row stays so in its checksum's eyes.
            change = _row_sums(planes) - _row_sums(self._planes.index_select(1, rows))
            self._checksums[rows] = self._checksums[rows] + change
        self._planes.index_copy_(1, rows, planes)
        self._changes.note(rows)

    def _blocks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(max(1, _BLOCK_VALUES // self.weights.shape[1])) if len(rows) else ()


def _row_sums(planes: Tensor) -> Tensor:
    return planes.view(torch.int32).sum(dim=(0, 2), dtype=torch.int32)


class EmbeddingTables:
    """All of a model's tables that are trained by rows. Most models have none."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, ema: EmaSpec) -> None:
        layers, self._ema = trained_by_rows(model, optimizer), ema
        for layer in model.modules():
            if isinstance(layer, nn.Embedding) and layer not in layers.values():
                layer.sparse = False  # it is updated as any parameter is
        self.lookups = Lookups(layers)
        self._averages = ema.decay is not None and bool(layers)
        self.by_name: dict[str, EmbeddingTable] = {}
        for name, layer in layers.items():
            assert isinstance(optimizer, RuleOptimizer)
            rule = RowOptimizer(optimizer, name)
            self.by_name[name] = EmbeddingTable(layer.weight, rule, self._averages)
        self._lag_scale = next(model.parameters()).new_ones((), dtype=torch.float32)

    def keep_only(self, names: Collection[str]) -> None:
        self.by_name = {name: table for name, table in self.by_name.items() if name in names}

    def state(self) -> dict[str, Tensor]:
        """What the tables add to the state, besides their weights and best weights."""
        slots = {n: t for name, table in self.by_name.items() for n, t in table.state(name).items()}
        return slots | ({f"guard/{_LAG}_scale": self._lag_scale} if self._averages else {})

    def without_average(self) -> dict[str, Tensor]:
        """What stands in for the part of `state` that a run without an average has not stored."""
        zero = torch.zeros(())
        lags = {n: zero.expand(t.shape) for n, t in self.state().items() if f"/{_LAG}/" in n}
        return lags | {f"guard/{_LAG}_scale": zero + 1} if self._averages else {}

    def changes(self) -> dict[str, RowChanges]:
        tables = self.by_name.items()
        return {n: c for name, table in tables for n, c in table.changes(name).items()}

    def averages(self) -> dict[str, Tensor]:
        """Each table's moving average, brought up to date. It is stored, but never restored."""
        found = {}
        for name, table in self.by_name.items():
            if table.average is not None:
                table.refresh_average(self._lag_scale)
                found[name] = table.average
        return found

    def update(self, state: UpdateState, rows: Mapping[str, RowSums], applied: Applied) -> None:
        """Do for the tables what `Update.apply` has just done for the other weights."""
        if not (isinstance(applied.updates, Tensor) or applied.updates):
            return
        for name, gradient in rows.items():
            self.by_name[name].update(gradient, applied, self._lag_scale)
        if self._averages:
            rate = average_rate(self._ema, state.average["updates"])
            self._lag_scale.mul_(1 - rate * torch.as_tensor(applied.updates))
            if self._lag_scale < _SMALLEST_LAG_SCALE:  # a host sync
                for table in self.by_name.values():
                    table.rescale_lag(self._lag_scale)
                self._lag_scale.fill_(1)

    def note_restored(self) -> None:
        for table in self.by_name.values():
            table.note_restored()

    def are_intact(self, thorough: bool) -> bool:
        return all(table.is_intact(thorough) for table in self.by_name.values())
