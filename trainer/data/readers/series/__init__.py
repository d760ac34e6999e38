"""`data=series`: numbers over time, cut into histories and the horizons that follow them.

`roles` finds the columns, `panel` lays the rows out on even steps, `periods` splits those by time,
and `windows` makes the examples.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from trainer.data.cells import Indices
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.series import Scale, SeriesFeatures, SeriesLabel
from trainer.data.examples import LabelCells, Selection
from trainer.data.holdout import Shares
from trainer.data.readers.base import DataReader, ReadContext, changed_data
from trainer.data.readers.series.panel import Panel, titles
from trainer.data.readers.series.periods import cut_periods
from trainer.data.readers.series.roles import choose_roles, find_roles, listed
from trainer.data.readers.series.windows import ForecastRows, Stretch, Windows, usable
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.splits import SPLIT_NAMES, TRAIN
from trainer.data.statistics.outliers import fit_codes_below
from trainer.errors import Problem, refuse
from trainer.schema.data import SeriesSpec
from trainer.schema.data.series import MAX_STEPS
from trainer.wording import counted, listing

_FEWEST_FITTED = 8
"""The values that it takes to tell a series' scale."""
_USUAL_MOST_CONTEXT = 1024


class SeriesReader(DataReader[SeriesSpec, Panel, SeriesFeatures]):
    """Reads one series or many. All are cut at the same moments, so none shows another's future."""

    def __init__(self, spec: SeriesSpec, context: ReadContext) -> None:
        super().__init__(spec, context)
        self._features = cast(SeriesFeatures, self.fitted.features) if self.fitted else None
        self._horizon = self._features.horizon if self._features else spec.horizon or 1
        self._periods: dict[str, range] = {}
        schema = () if context.records is None else context.records.schema
        self._kinds = {field.name.strip(): field.type for field in schema}

    def read(self, path: Path, key: str) -> dict[str, Panel]:
        spec, features = self.spec, self._features
        named = [name for each in (spec.time, spec.group, spec.label) for name in listed(each)]
        examples = self.read_table(path, key, features.names if features else named)
        if features:
            examples.reader = examples.reader.following(features.decimal)
            roles = find_roles(examples.table, features)
        else:
            roles = choose_roles(examples, spec, self.notices)
        # A frame's type tells when its clocks will change, and its offsets do not.
        zone = getattr(self._kinds.get(roles.time.name), "tz", None)
        examples.reader.zone = examples.reader.zone or zone
        panel = Panel(examples, roles, spec, features)
        panel.lay_out(features.codes_below if features else self._fit_codes(panel), self.notices)
        return {TRAIN: panel}

    def label_cells(self, examples: Panel) -> LabelCells:
        return LabelCells(examples.roles.values, examples.examples.reader)

    def fit_label(self, examples: Panel) -> tuple[LabelEncoder, str]:
        request = self.context.request
        if request.kind not in ("auto", "forecast") or not request.required:
            raise refuse("task.type", "data=series is for task=forecast. Leave the task out.")
        label = SeriesLabel(columns=[*examples.notations], levels=[*request.quantiles])
        ahead = f"{counted(self._horizon, 'step')} of {examples.clock.describe()}"
        return label, f"data.horizon asks for the next {ahead} of {len(examples.series):,} series"

    def select(self, examples: Panel, label: LabelEncoder | None) -> Selection[Panel]:
        return Selection.all_of(examples)

    def hold_out(
        self, whole: Selection[Panel], label: LabelEncoder | None, shares: Shares
    ) -> dict[str, Selection[Panel]]:
        panel = whole.examples
        self._periods = cut_periods(panel, self.spec, self._horizon)
        spans = (
            f"{SPLIT_NAMES[key]} from {panel.spell(steps.start)} ({counted(len(steps), 'step')})"
            for key, steps in self._periods.items()
        )
        self.notices.append(f"Split by time: {', '.join(spans)}.")
        return {
            key: whole.take(np.flatnonzero((panel.steps >= own.start) & (panel.steps < own.stop)))
            for key, own in self._periods.items()
        }

    def find_copies(self, whole: Selection[Panel], train: Selection[Panel]) -> Indices | None:
        return None

    def fit(self, train: Selection[Panel]) -> SeriesFeatures:
        panel, end = train.examples, self._periods[TRAIN].stop
        pasts = {series.name: series.before(end) for series in panel.series}
        counts = {name: int((~np.isnan(values)).sum()) for name, values in pasts.items()}
        season, context = self._lengths(panel.clock.season, max(map(len, pasts.values())))
        least = min(_FEWEST_FITTED, max(counts.values()))
        scales = {n: Scale.fit(values, season) for n, values in pasts.items() if counts[n] >= least}
        if young := [name for name in pasts if name not in scales]:
            self.notices.append(
                f"With fewer than {least} values in the training rows, {len(young):,} series can "
                f"be forecast but not trained on or scored: {titles(young)}."
            )
        if flat := [name for name, scale in scales.items() if not scale.naive_error]:
            self.notices.append(
                f"mase leaves out {len(flat):,} series with no change from one season to the next "
                f"in the training rows: {titles(flat)}."
            )
        roles = panel.roles
        used = {roles.time_of_day, *(c.name for c in (roles.time, *roles.groups, *roles.values))}
        unused = [name for name in panel.examples.table.columns if name not in used]
        if len(roles.values) > 1 and not self.spec.label:
            names = listing([*panel.notations])
            self.notices.append(f"Each of these is forecast, unless data.label chooses: {names}.")
        if unnamed := [name for name in unused if name not in self.spec.ignore]:
            self.notices.append(
                f"A series is forecast from its own past, so these are unused: {listing(unnamed)}."
            )
        return SeriesFeatures(
            time=roles.time.name,
            time_of_day=roles.time_of_day,
            groups=[column.name for column in roles.groups],
            columns=panel.notations,
            codes_below=panel.codes_below,
            unused=unused,
            decimal=panel.examples.reader.shown_mark(),
            clock=panel.clock,
            context=context,
            horizon=self._horizon,
            season=season,
            trained_before=end,
            scales=[*scales.items()],
        )

    def encode(
        self,
        chosen: Selection[Panel],
        key: str,
        features: SeriesFeatures,
        label: LabelEncoder | None,
    ) -> tuple[Source, str]:
        panel = chosen.examples
        if key in self._periods:
            found = _in_period(panel, features, self._periods[key], key == TRAIN)
            where = f"The {SPLIT_NAMES[key]} rows have"
        else:
            found = _after_training(panel, features)
            trained = panel.spell(features.trained_before)
            where = f"From {trained} on, where the training rows end, {panel.path} has"
            if min(series.start for series in panel.series) < features.trained_before:
                self.notices.append(f"Series that were trained on are scored from {trained} on.")
        if not (stretches := [each for each in found if len(each.origins)]):
            ahead = counted(features.horizon, "step")
            raise refuse(key, f"{where} no {ahead} with a value, and with a history before them.")
        windows = Windows(stretches, features)
        windows.spread = ForecastRows(windows, with_truth=True)
        return windows, windows.digest

    def explain_change(self, changed: list[str], found: Mapping[str, Panel]) -> Iterator[Problem]:
        what = f"The {SPLIT_NAMES[changed[0]]} rows of {found[TRAIN].path} differ from those that"
        yield changed_data(changed[0], what, "the same file and splits")

    def open_rows(self, path: Path, key: str, features: SeriesFeatures) -> InputRows:
        panel, stretches = self.read(path, key)[TRAIN], []
        for series in panel.series:
            values = series.values[-features.context :]
            scale = features.scale_of.get(series.name) or Scale.fit(series.values, features.season)
            recent = replace(series, start=series.start + len(series.values) - len(values))
            stretches.append(Stretch(recent, scale, values, np.array([len(values)])))
        if absent := [name for name in features.columns if name not in panel.notations]:
            self.notices.append(f"{path.name} lacks {listing(absent)}, which is not forecast.")
        if short := [each.series.name for each in stretches if len(each.values) < features.context]:
            self.notices.append(
                f"The model reads {counted(features.context, 'step')} of history, and "
                f"{len(short):,} series had less: {titles(short)}."
            )
        windows = Windows(stretches, features)
        rows = InputRows(features.fields, windows.take, windows.origins, {})
        keys = (column.name for column in (*panel.roles.groups, panel.roles.time))
        kinds = [self._kinds.get(name, pa.string()) for name in keys] if self._kinds else []
        rows.spread, rows.rows_per_answer = ForecastRows(windows, False, kinds), features.horizon
        rows.spread_texts = windows.spread_texts
        return rows

    def _fit_codes(self, panel: Panel) -> dict[str, float]:
        """Tell from the training rows which numbers of nines are missing values, as in a table."""
        panel.lay_out({}, [])
        trained = panel.steps < cut_periods(panel, self.spec, self._horizon)[TRAIN].stop
        bounds = zip(panel.notations, map(fit_codes_below, panel.values[:, trained]), strict=True)
        return {name: below for name, below in bounds if below is not None}

    def _lengths(self, usual_season: int, longest: int) -> tuple[int, int]:
        """Settle the season and the context. `longest` is of the series' training rows."""
        season, context = self.spec.season, self.spec.context
        if season == "auto":
            room = min(longest // 2, MAX_STEPS if context == "auto" else context)
            season = usual_season if usual_season <= room else 1
            if season < usual_season:
                self.notices.append(
                    f"The training rows or data.context are too short for a season of "
                    f"{usual_season:,} steps, so data.season is 1."
                )
        elif season >= longest:
            reason = f"The longest series has only {longest:,} steps to train on."
            raise refuse("data.season", reason)
        if context == "auto":
            wanted = min(max(4 * self._horizon, 14 * season, 32), _USUAL_MOST_CONTEXT)
            wanted = min(max(wanted, self._horizon, 2 * season), longest // 3, MAX_STEPS)
            context = max(wanted // season, 1) * season
        return season, context


open_reader = SeriesReader


def _in_period(
    panel: Panel, features: SeriesFeatures, period: range, training: bool
) -> Iterator[Stretch]:
    """Each series up to the end of a split, with the horizons that lie in that split."""
    for series in panel.series:
        if scale := features.scale_of.get(series.name):
            values, start = series.before(period.stop), series.start
            origins = range(period.start - start, period.stop - features.horizon + 1 - start)
            if training:  # A short series cannot spare a whole history.
                origins = range(min(features.context, len(values) // 4), len(values))
            yield Stretch(series, scale, values, usable(values, origins, features))


def _after_training(panel: Panel, features: SeriesFeatures) -> Iterator[Stretch]:
    """The horizons of another file that were not trained on. Its first rows are only history."""
    for series in panel.series:
        values = series.values
        last = len(values) - features.horizon
        if (first := min(features.context, last)) < 1:
            continue
        if scale := features.scale_of.get(series.name):
            first = max(first, features.trained_before - series.start)
        scale = scale or Scale.fit(values[:first], features.season)
        yield Stretch(series, scale, values, usable(values, range(first, last + 1), features))
