"""`data=series`: times as people write them, splits by time, and what is missing or repeated."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tests.data.series import days, weekly, write
from trainer.data import open_rows, prepare, read_examples
from trainer.errors import InputError
from trainer.schema.data import SeriesSpec

PARIS, UTC = ZoneInfo("Europe/Paris"), ZoneInfo("UTC")


@pytest.fixture
def read(tmp_path):
    def read(columns, fitted=None, **keys):
        path = write(tmp_path / "series.csv", columns)
        read.spec = SeriesSpec(**{"path": str(path), "horizon": 2} | keys)
        return prepare(read.spec, fitted=fitted)

    def future(dataset):
        rows = open_rows(read.spec, tmp_path / "series.csv", "input", dataset.preprocessing, [])
        zeros = np.zeros((len(rows), rows.rows_per_answer))
        return rows.spread(np.arange(len(rows)), {"prediction": zeros})

    read.future = future
    return read


def said(dataset):
    return "\n".join(dataset.notices)


def truths(source):
    """The times and true values of all of a source's horizons."""
    return source.spread(np.arange(len(source)), {})


def by_date_and_hour(**more):
    times = [datetime(2024, 1, 20) + timedelta(hours=6 * at) for at in range(120)]
    return {"date": [f"{t:%d/%m/%Y}" for t in times], "load": weekly(120)} | {
        name: [f"{time:{form}}" for time in times] for name, form in more.items()
    }


@pytest.mark.parametrize("form", ["%H:%M", "%H:%M:%S", "%I:%M %p"])
def test_a_time_of_day_beside_the_date_is_part_of_the_time(read, form):
    columns = by_date_and_hour(at=form)
    future = read.future(read(columns))
    assert [*future][:2] == ["series", "date"]
    assert future["date"] == ["2024-02-19 00:00:00", "2024-02-19 06:00:00"]
    long = {name: [*cells, *cells] for name, cells in columns.items()}
    dataset = read(long | {"shop": ["a"] * 120 + ["b"] * 120})
    assert read.future(dataset)["date"] == future["date"] * 2
    assert len(read(columns, group="at").preprocessing.features.scales) == 4


def test_a_time_of_day_that_tells_no_rows_apart_is_unused(read):
    columns = {"day": [*days(40)] * 2, "dawn": ["06:10"] * 40 + ["07:30"] * 40}
    dataset = read(columns | {"town": ["a"] * 40 + ["b"] * 40, "load": weekly(80)})
    assert read.future(dataset)[dataset.preprocessing.features.time][0] == "2023-02-10"


def test_a_part_of_the_time_is_not_taken_for_the_name_of_a_series(read):
    years, names = np.arange(96) // 12 + 2000, spelled(months(96), "%B")
    with pytest.raises(InputError, match='goes on in month, join that with "year"'):
        read({"year": years, "month": names, "load": weekly(96)}, time="year")
    with pytest.raises(InputError, match='goes on in hour, join that with "date"'):
        read(by_date_and_hour(hour="%H"))


def months(count, step=1):
    return np.datetime64("2019-12") - step * np.arange(count)[::-1]


def hours(last, count=60):
    end = datetime.fromisoformat(last).astimezone(UTC)
    return [(end - timedelta(hours=back)).astimezone(PARIS) for back in reversed(range(count))]


def midnights(last, count=60):
    end = datetime.fromisoformat(last).replace(tzinfo=PARIS)
    return [end - timedelta(days=back) for back in reversed(range(count))]


def spelled(times, form):
    return [time.astype("M8[s]").item().strftime(form) for time in times]


WORKDAYS = np.busday_offset("2024-03-01", np.arange(-59, 1))
MONTH_ENDS = (months(60) + 2).astype("M8[D]") - 1
QUARTERS = [(2005 + at // 4, at % 4 + 1) for at in range(60)]
AUTUMN = hours("2023-10-29 12:00+01:00")
NEW_YEAR = ["2020-01", "2020-02"]
TIMES = {
    "days": (days(60), {}, 7, ["2023-03-02", "2023-03-03"]),
    "day first": (spelled(days(60), "%d/%m/%Y"), {}, 7, ["2023-03-02", "2023-03-03"]),
    "compact days": (spelled(days(60), "%Y%m%d"), {}, 7, ["2023-03-02", "2023-03-03"]),
    "business days": (WORKDAYS, {}, 5, ["2024-03-04", "2024-03-05"]),
    "a holiday": (np.delete(WORKDAYS, 20), {}, 5, ["2024-03-04", "2024-03-05"]),
    "weeks": (days(7 * 140)[::7], {}, 52, ["2025-09-07", "2025-09-14"]),
    "four weeks": (days(28 * 60)[::28], {}, 13, ["2027-08-08", "2027-09-05"]),
    "months": (months(60), {}, 12, NEW_YEAR),
    "compact months": (spelled(months(60), "%Y%m"), {}, 12, NEW_YEAR),
    "named months": (spelled(months(60), "%b %Y"), {}, 12, NEW_YEAR),
    "month starts": (months(60).astype("M8[D]"), {}, 12, ["2020-01-01", "2020-02-01"]),
    "month ends": (MONTH_ENDS, {}, 12, ["2020-02-29", "2020-03-31"]),
    "last workdays": (
        np.busday_offset(MONTH_ENDS, 0, "backward"),
        {},
        12,
        ["2020-02-29", "2020-03-31"],
    ),
    "quarters": ([f"{y}Q{q}" for y, q in QUARTERS], {}, 4, ["2020Q1", "2020Q2"]),
    "quarters first": ([f"Q{q} {y}" for y, q in QUARTERS], {}, 4, ["2020Q1", "2020Q2"]),
    "quarter days": (months(60, 3).astype("M8[D]"), {}, 4, ["2020-03-01", "2020-06-01"]),
    "years": (range(1960, 2020), {"time": "t"}, 1, [2020, 2021]),
    "tens": (range(-100, 500, 10), {"time": "t"}, 1, [500, 510]),
    "tenths": (np.arange(60) * 0.1, {"time": "t"}, 1, [6.0, 6.1]),
    "offsets": (AUTUMN, {}, 24, ["2023-10-29 13:00:00+01:00", "2023-10-29 14:00:00+01:00"]),
    "an hour twice": (
        [time.replace(tzinfo=None) for time in AUTUMN],
        {"time_zone": "Europe/Paris"},
        24,
        ["2023-10-29 13:00:00", "2023-10-29 14:00:00"],
    ),
    "spring ahead": (
        hours("2024-03-31 00:00+01:00"),
        {"time_zone": "Europe/Paris"},
        24,
        ["2024-03-31 01:00:00+01:00", "2024-03-31 03:00:00+02:00"],
    ),
    "local midnights": (
        midnights("2024-04-10"),
        {},
        7,
        ["2024-04-11 00:00:00+02:00", "2024-04-12 00:00:00+02:00"],
    ),
    "midnights in UTC": (
        [time.astimezone(UTC) for time in midnights("2024-04-10")],
        {"time_zone": "Europe/Paris"},
        7,
        ["2024-04-11 00:00:00+02:00", "2024-04-12 00:00:00+02:00"],
    ),
}


@pytest.mark.parametrize("name", TIMES)
def test_the_step_is_found_and_the_times_go_on_in_either_order_of_rows(read, name):
    times, keys, season, future = TIMES[name]
    times, values = list(times), list(weekly(len(times)))
    first = read({"t": times, "x": values}, **keys)
    assert first.preprocessing.features.season == season
    assert read.future(first)["t"] == future
    assert ("gap" in said(first)) == (name == "a holiday")
    newest_first = read({"t": times[::-1], "x": values[::-1]}, **keys)
    assert newest_first.preprocessing == first.preprocessing


def long_table(seed=0):
    spans = {
        "oslo": range(100),
        "rome": range(30, 100),
        "lima": range(10, 70),
        "new": range(96, 100),
    }
    rows = [
        (shop, days(100)[at], weekly(100, len(span))[at])
        for shop, span in spans.items()
        for at in span
    ]
    rows = [rows[at] for at in np.random.default_rng(seed).permutation(len(rows))]
    return dict(zip(("shop", "day", "sales"), zip(*rows, strict=True), strict=True))


def test_a_long_table_is_cut_at_one_moment_whatever_the_order_of_its_rows(read):
    dataset = read(long_table(), valid=20)
    assert dataset.preprocessing == read(long_table(seed=1), valid=20).preprocessing
    assert "each value of shop is a series" in said(dataset)
    assert "not trained on or scored: new / sales" in said(dataset)
    trained, held_out = truths(dataset.train), truths(dataset.valid)
    learnt = [day for day, true in zip(trained["day"], trained["true"], strict=True) if true]
    assert (max(learnt), min(held_out["day"])) == ("2023-03-21", "2023-03-22")
    assert set(held_out["shop"]) == {"oslo", "rome"}
    future = read.future(dataset)
    assert dict(zip(future["shop"], future["day"], strict=True)) == {
        "lima": "2023-03-13",
        **dict.fromkeys(("new", "oslo", "rome"), "2023-04-12"),
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"train": 60, "valid": 20, "test": 10},
        {"valid": 20, "test": 10, "unused_from": "2023-04-01"},
        {"valid": 0.222, "test": 0.111, "unused_from": 20230401},
        {"valid_from": "2023-03-02", "test_from": "2023-03-22", "unused_from": "2023-04"},
    ],
)
def test_fractions_counts_and_dates_give_the_same_splits(read, keys):
    dataset = read({"day": days(100), "x": range(100)}, horizon=5, **keys)
    assert dataset.preprocessing.features.scales[0][1] == (29.5, np.arange(60).std(), 7)
    for source, steps in ((dataset.valid, range(60, 80)), (dataset.test, range(80, 90))):
        every_window = np.lib.stride_tricks.sliding_window_view(steps, 5).ravel()
        assert truths(source)["true"] == pytest.approx(every_window, abs=1e-4)
    assert max(filter(None, truths(dataset.train)["true"])) == pytest.approx(59, abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_every_window_holds_its_own_steps_and_fills_only_from_the_past(read, seed):
    chance = np.random.default_rng(seed)
    values = np.stack([weekly(90, seed), 1e9 + weekly(90, seed + 9)])
    values[:, 1:-1][chance.random((2, 88)) < 0.15] = np.nan
    values[:, gone := chance.choice(np.arange(1, 89), 8)] = np.nan
    columns = {"t": np.arange(90), "a": values[0], "b": values[1]}
    columns = {name: np.delete(column, gone) for name, column in columns.items()}
    dataset = read(columns, time="t", context=30, horizon=4, valid=20)
    assert f"{len(set(gone))} steps of 1 without a row" in said(dataset)
    for source, end in ((dataset.train, 70), (dataset.valid, 90)):
        examples = source.take(slice(None))
        for row, origin in enumerate(source.origins):
            own = values["ab".index(source.stretch_of(row).series.title)]
            own = (own - np.nanmean(own[:70])) / np.nanstd(own[:70])
            padded = np.pad(own[:end], (30, 4), constant_values=np.nan)
            history, latest, filled = padded[origin:][:30], 0, []
            for value in history:
                filled.append(latest := latest if np.isnan(value) else value)
            np.testing.assert_allclose(
                examples["inputs"][row], [filled, history == history], atol=1e-5
            )
            np.testing.assert_allclose(
                examples["target"][row], padded[origin + 30 :][:4], atol=1e-5
            )


def test_gaps_and_missing_values_are_named_and_a_code_of_nines_is_missing(read):
    values = weekly(60)
    values[[5, 55]] = np.nan
    columns = {"day": np.delete(days(60), [20, 21]), "x": np.delete(values, [20, 21])}
    dataset = read(columns)
    assert '2 steps of 1 day without a row, in 1 gap. The longest is between "2023-01-20"' in said(
        dataset
    )
    assert '2 missing values, first in column "x" on line 7' in said(dataset)
    coded = read(columns | {"x": np.nan_to_num(columns["x"], nan=-9999)})
    assert coded.preprocessing == dataset.preprocessing and "(-9999.0)" in said(coded)


@pytest.mark.parametrize(("repeats", "value"), [("mean", 60), ("sum", 120), ("last", 61)])
def test_repeated_moments_are_refused_or_combined(read, repeats, value):
    columns = {"day": [*days(60), days(60)[-1]], "x": [*range(60), 61]}
    with pytest.raises(InputError, match=r'line 62.*"2023-03-01" is on line 61 too'):
        read(columns)
    dataset = read(columns, repeats=repeats)
    assert truths(dataset.valid)["true"][-1] == pytest.approx(value, abs=1e-4)
    twice = read(columns | {"x": [*range(60), 59]})
    assert 'comes again in 1 row, first "2023-03-01" on line 62' in said(twice)


def test_labels_row_numbers_and_ids_that_are_numbers(read):
    wide = {"": range(60), "day": days(60), "a": weekly(60), "b": weekly(60, 1), "note": ["x"] * 60}
    assert [*read(wide).preprocessing.features.columns] == ["a", "b"]
    assert "unused: column_1, a, note" in said(read(wide, label="b"))
    with pytest.raises(InputError, match=r'column "b": "0\.5-" is not a plain'):
        read(wide | {"b": [f"{at}.5-" for at in range(60)]})
    long = {"store": [1, 2] * 40, "day": days(40).repeat(2), "sales": weekly(80)}
    with pytest.raises(InputError, match=r'set data\.group to "store"'):
        read(long)
    assert read.future(read(long, group="store"))["store"] == ["1", "1", "2", "2"]
    like_months = read(long | {"store": ["Shop 2001", "SKU-2002"] * 40})
    assert like_months.preprocessing.features.groups == ["store"]


def test_a_series_that_repeats_but_for_rounding_has_no_naive_error(read):
    dataset = read({"day": days(60), "x": np.sin(np.arange(60) * 2 * np.pi / 7)})
    assert "mase leaves out 1 series" in said(dataset)


def test_times_may_be_off_only_if_the_step_is_stated(read):
    jitter = np.random.default_rng(0).integers(-20, 20, 60)
    times = np.datetime64("2024-01-01T00:00:00") + 3600 * np.arange(60) + jitter
    with pytest.raises(InputError, match=r"set data\.step"):
        read({"t": times, "x": weekly(60)})
    assert "gap" not in said(read({"t": times, "x": weekly(60)}, step="1h"))


@pytest.mark.parametrize(
    ("times", "keys", "message"),
    [
        (days(60), {"horizon": 30}, r"data.horizon: .* takes 45 or more.* has 30"),
        (days(60), {"horizon": 9, "test": 5}, "data.test: That leaves 5 steps for the test set"),
        (days(60), {"train": 50, "valid": 20}, "add up to 70 steps, and the data has 60"),
        (days(60), {"valid_from": "2024-01-01"}, "runs from 2023-01-01 to 2023-03-01"),
        (days(60), {"test_from": "soon"}, "data.test_from: Give a date"),
        (days(60), {"season": 50}, "data.season: The longest series has only 48"),
        (days(60), {"step": 1}, "data.step: The times are dates"),
        (days(60), {"step": "business_day"}, 'line 2, column "t": "2023-01-01"'),
        (days(60), {"label": "t", "time": "t"}, 'data.label: "t" is in data.time already'),
        (range(60), {}, "data.time: Name the column that says when"),
        (spelled(months(60), "%b-%y"), {}, '"Jan-15" does not show its year'),
        (spelled(months(60), "%y-%b"), {"time": "t"}, '"15-Jan" does not show its year'),
        ([*days(59), None], {}, r"line 61.* is missing"),
        ([*days(59), "2023-02-10 12:00"], {}, r'line 61.* after "2023-02-10": a step is 1 day'),
        ([*days(59), "2203-03-01"], {}, r'nearly all are missing.* "2203-03-01" \(line 61\)'),
        ([time.replace(tzinfo=None) for time in AUTUMN], {}, "ended then, set data.time_zone"),
    ],
)
def test_refusals(read, times, keys, message):
    with pytest.raises(InputError, match=message):
        read({"t": times, "x": weekly(60)}, **keys)


def test_a_later_file_is_scored_only_after_the_training_rows_and_on_the_same_step(read, tmp_path):
    fitted = read({"day": days(60), "x": range(60)}).preprocessing
    longer = write(tmp_path / "longer.csv", {"X": range(70), "Day": days(70)})
    scored = truths(read_examples(read.spec, longer, "input", fitted, []))
    assert (min(scored["true"]), max(scored["true"])) == pytest.approx((48, 69), abs=1e-4)
    monthly = write(tmp_path / "monthly.csv", {"day": months(10), "x": range(10)})
    with pytest.raises(InputError, match="30 steps apart or more, and the model's step is 1 day"):
        open_rows(read.spec, monthly, "input", fitted, [])


def test_a_resume_refuses_other_values(read):
    fitted = read({"day": days(60), "x": range(60)}).preprocessing
    assert read({"day": days(60), "x": range(60)}, fitted).preprocessing == fitted
    with pytest.raises(InputError, match=r"The validation rows of .* differ"):
        read({"day": days(60), "x": [*range(59), 0]}, fitted)
