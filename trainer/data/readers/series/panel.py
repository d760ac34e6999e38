"""Lays a table's rows out as series on even steps, and names what is missing or repeated."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from trainer.data.cells import Column, Floats, Indices, Mask
from trainer.data.columns.series import SeriesFeatures, SeriesName
from trainer.data.examples import Examples, TableExamples
from trainer.data.memory import check_memory
from trainer.data.parsing.clock import Calendar, Clock
from trainer.data.parsing.moments import read_moments
from trainer.data.parsing.units import Notation, fit_notation, read_numbers
from trainer.data.readers.series.roles import Roles, how_to_join, likely_names, number_groups
from trainer.data.statistics.outliers import without_codes
from trainer.errors import InputError, Problems, refuse
from trainer.schema.data import SeriesSpec
from trainer.wording import counted, listing, quoted

_MOST_STEPS_PER_ROW = 50
_FEW_STEPS = 10_000
_BYTES_PER_STEP = 48


@dataclass(frozen=True)
class Series:
    """One column of one group, from its first value to its last."""

    name: SeriesName
    start: int
    """The step of its first value."""
    values: Floats
    """One for each step, with NaN where there is none."""
    calendar: Calendar

    @property
    def title(self) -> str:
        return " / ".join(self.name)

    def before(self, step: int) -> Floats:
        return self.values[: max(0, step - self.start)]


class Panel(Examples):
    """All the series of one file."""

    def __init__(
        self,
        examples: TableExamples,
        roles: Roles,
        spec: SeriesSpec,
        features: SeriesFeatures | None,
    ) -> None:
        self.path, self.examples, self.roles = examples.path, examples, roles
        self._repeats, rows = spec.repeats, np.arange(len(examples))
        for column in roles.groups:
            column.require(column.matches(""), rows, "data.group")
        groups, known = number_groups(roles.groups, len(rows)), features and features.clock
        if known:
            dated = known.unit != "number"
            self.moments = read_moments(roles.time, examples.reader, groups, dated, known.order)
        else:
            self.moments = read_moments(roles.time, examples.reader, groups)
        self.clock = known or Clock.fit(self.moments, groups, spec.step)
        self.steps = self.clock.steps(roles.time, self.moments, groups)
        """Of each row."""
        self.notations: dict[str, Notation | None] = {}
        self.values = self._read_values(features)
        """Of each column and row, as the file has them."""
        self._groups = groups

    def lay_out(self, codes_below: dict[str, float], notices: list[str]) -> None:
        """Make the `series`, without the numbers that `without_codes` takes for missing."""
        self.codes_below, self._notices, groups = codes_below, notices, self._groups
        columns = zip(self.values, self.notations, strict=True)
        values = np.stack([without_codes(own, codes_below.get(name)) for own, name in columns])

        order = np.lexsort((self.steps, groups))
        opens = np.diff(groups[order], prepend=-1) != 0
        is_new = opens | (np.diff(self.steps[order], prepend=0) != 0)
        values = self._merged(values[:, order], order, is_new, self._repeats)
        order, opens = order[is_new], opens[is_new]
        self._check_gaps(order, opens)
        ticks, edges = self.clock.ticks(self.moments), [*np.flatnonzero(opens), len(order)]
        self.series = [
            series
            for start, end in pairwise(edges)
            for series in self._series_of(order[start:end], values[:, start:end], ticks)
        ]
        if not self.series:
            raise refuse(str(self.path), f"It has no value of {listing([*self.notations])}.")
        self._report_missing(values, order, (len(edges) - 1) * len(values))

    def __len__(self) -> int:
        return len(self.steps)

    def spell(self, step: int) -> str:
        """The time of a step, for messages."""
        return str(self.series[0].calendar.spell(np.array([step]))[0])

    def _read_values(self, features: SeriesFeatures | None) -> Floats:
        reader, table, problems, values = self.examples.reader, self.examples.table, Problems(), []
        names = {id(table.find(name)): name for name in features.columns} if features else {}
        for column in self.roles.values:
            name = names.get(id(column), column.name)
            with problems.collect():
                notation = features.columns[name] if features else fit_notation(column, reader)
                way_out = ", or list it in data.missing"
                values.append(read_numbers(column, reader, notation, way_out))
                self.notations[name] = notation
        problems.raise_if_any()
        return np.stack(values)

    def _merged(self, values: Floats, order: Indices, is_new: Mask, repeats: str) -> Floats:
        """Make one value of those that share a series and a step. `values` are in `order`."""
        if is_new.all():
            return values
        starts, known = np.flatnonzero(is_new), ~np.isnan(values)
        merged = np.fmax.reduceat(values, starts, axis=1)
        if repeats == "refuse":
            if (differ := (merged > np.fmin.reduceat(values, starts, axis=1)).any(axis=0)).any():
                raise self._repeated(order, starts[differ])
        elif repeats == "last":
            places = np.maximum.reduceat(known * np.arange(len(order)), starts, axis=1)
            merged = np.where(np.isnan(merged), np.nan, np.take_along_axis(values, places, 1))
        else:
            sums = np.add.reduceat(np.nan_to_num(values), starts, axis=1)
            counts = np.add.reduceat(known, starts, axis=1, dtype=np.int64).clip(1)
            merged = np.where(np.isnan(merged), np.nan, sums / (counts if repeats == "mean" else 1))
        time, first = self.roles.time, int(order[~is_new][0])
        how = "The values agree, and count once" if repeats == "refuse" else f"The {repeats} counts"
        self._note(
            f"a moment comes again in {counted(int((~is_new).sum()), 'row')}, first "
            f"{quoted(time.text(first))} on {time.where(first)}. {how}."
        )
        return np.asarray(merged)

    def _repeated(self, order: Indices, starts: Indices) -> InputError:
        time, (first, again) = self.roles.time, order[starts[0] : starts[0] + 2].tolist()
        ways = ["To combine such rows, set data.repeats to mean, sum or last."]
        if names := likely_names(self.examples.table, self.roles):
            group = names[0] if len(names) == 1 else f"[{','.join(names)}]"
            ways.insert(0, f"If they are different series, set data.group to {quoted(group)}.")
            ways = [*filter(None, [how_to_join(time, names)]), *ways]
        else:
            ways.append("If they are different series, name their column in data.group.")
        if self.clock.unit == "second" and not (self.moments.zone or self.moments.has_offsets):
            ways.append("If daylight saving ended then, set data.time_zone, as in Europe/Paris.")
        more = f" {len(starts):,} moments repeat in all." * (len(starts) > 1)
        what = f"{quoted(time.text(again))} is on {time.where(first)} too, with other values.{more}"
        return refuse(time.place(again), "\n".join([what, *ways]))

    def _check_gaps(self, order: Indices, opens: Mask) -> None:
        """Name the steps that no row has. Refuse a table that would be nearly all gaps."""
        time, step = self.roles.time, self.clock.describe()
        moves = np.where(opens, 1, np.diff(self.steps[order], prepend=0))
        total, within = int(moves.sum(dtype=np.float64)), moves[~opens]

        def gap(at: int) -> str:
            before, after = order[at - 1 : at + 1].tolist()
            ends = (f"{quoted(time.text(row))} ({time.where(row)})" for row in (before, after))
            return f"between {' and '.join(ends)}"

        if len(within) > 3 and (least := within.min()) > 1:
            reason = f"Its times are {least:,} steps apart or more, and the model's step is {step}."
            raise refuse(f"{self.path}, column {quoted(time.name)}", reason)
        if total > max(_FEW_STEPS, _MOST_STEPS_PER_ROW * len(order)):
            raise refuse(
                f"{self.path}, column {quoted(time.name)}",
                f"{len(order):,} rows lie on {total:,} steps of {step}, so nearly all are missing. "
                f"The longest gap is {gap(int(moves.argmax()))}.",
            )
        check_memory(_BYTES_PER_STEP * total * len(self.notations), self.path, "data.path")
        if len(gaps := np.flatnonzero(moves > 1)):
            self._note(
                f"{counted(total - len(order), 'step')} of {step} without a row, in "
                f"{counted(len(gaps), 'gap')}. The longest is {gap(int(moves.argmax()))}. "
                "They count as missing values, and not as zeros."
            )

    def _series_of(self, rows: Indices, values: Floats, ticks: Floats) -> Iterator[Series]:
        steps, last = self.steps[rows], int(rows[-1])
        group = tuple(column.text(last) for column in self.roles.groups)
        calendar = Calendar(self.clock, self.moments, rows, int(steps[-1]), float(ticks[last]))
        for name, own in zip(self.notations, values, strict=True):
            if len(known := steps[present := ~np.isnan(own)]):
                laid_out = np.full(known[-1] - known[0] + 1, np.nan)
                laid_out[known - known[0]] = own[present]
                yield Series((*group, name), int(known[0]), laid_out, calendar)

    def _report_missing(self, values: Floats, order: Indices, possible: int) -> None:
        if (missing := np.isnan(values)).any():
            at, row = np.argwhere(missing)[0]
            column: Column = self.roles.values[at]
            empty = possible - len(self.series)
            self._note(
                f"{counted(int(missing.sum()), 'missing value')}, first in column "
                f"{quoted(column.name)} on {column.where(first := int(order[row]))} "
                f"({column.text(first) or 'empty'}). They are not learnt "
                "or scored, and a series ends with its last value."
                + f" No value at all is in {empty:,} series."
                * bool(empty)
            )

    def _note(self, text: str) -> None:
        self._notices.append(f"{self.path.name}: {text}")


def titles(series: list[SeriesName]) -> str:
    """List the first few series by name."""
    return listing([" / ".join(name) for name in series], most=5)
