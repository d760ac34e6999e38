"""Inputs of codes, units, durations, vectors and times, at training and at prediction."""

import json
import random
from datetime import datetime, timedelta
from itertools import accumulate

import numpy as np
import pytest

from tests.data.tables import (
    assert_same_examples,
    later_inputs,
    later_refusal,
    load,
    refusal,
    two_kinds,
    write,
)
from tests.launcher import train
from tests.support import shared
from trainer.data import Preprocessing, cache, prepare
from trainer.data.columns import matrix
from trainer.data.parsing import categories
from trainer.schema.data import TableSpec
from trainer.signature import INPUTS

QUICK = "model=mlp", "schedule=constant", "threads=1", "sink.compile=false"
DRAW = random.Random(0)
SECONDS = [DRAW.randrange(60, 200_000) for _ in range(60)]
VECTORS = np.random.default_rng(0).normal(size=(60, 3)).round(3).tolist()
TIMES = [datetime(2024, 1, 1) + timedelta(minutes=DRAW.randrange(86_400)) for _ in range(60)]


def one_column(folder, cells, name="x", **options):
    return load(folder, {name: cells, "kind": two_kinds(len(cells))}, valid=0.0, **options)


def encoder_of(dataset):
    (encoder,) = dataset.preprocessing.features.encoders
    return encoder


@pytest.mark.parametrize(
    "values",
    [
        ["AS", "EU", "NA"],
        ["007", "07", "7"],
        ["21", "26", "31", "36", "50plus", "below21"],
        [*map(str, range(1, 21)), "<1", ">20"],
        ["left", "null", "right", ""],
    ],
)
def test_each_code_has_an_input_of_its_own(tmp_path, values):
    dataset = one_column(tmp_path, values * 10)
    assert encoder_of(dataset).categories == sorted(filter(None, values))
    inputs = later_inputs(tmp_path, dataset, {"x": values, "id": range(len(values))})
    assert sorted(inputs.tolist()) == sorted(np.eye(len(values)).tolist())
    np.testing.assert_array_equal(inputs, dataset.train.arrays[INPUTS][: len(values)])


def test_tickets_of_which_some_have_letters_are_identifiers(tmp_path):
    tickets = [f"{'' if at % 4 else 'PC '}{17_000 + 13 * at}" for at in range(60)]
    dataset = load(tmp_path, {"ticket": tickets, "x": SECONDS, "kind": two_kinds(60)})
    assert dataset.preprocessing.features.identifiers == ["ticket"]


@pytest.mark.parametrize("stray", ["heavy", "12 kg"])
def test_a_stray_word_among_measurements_is_refused(tmp_path, stray):
    table = {"x": [*SECONDS[1:], stray], "kind": two_kinds(60)}
    assert "data.missing" in refusal(tmp_path, table)['table.csv, line 61, column "x"']
    assert encoder_of(load(tmp_path, table, missing=[stray], valid=0.0)).flags_missing


@pytest.mark.parametrize("form", ["${:,.2f}", "{:.2f}%", "{:.2f} mm", "{:.2f}\u00a0€", "US${:.2f}"])
def test_one_unit_throughout_is_read_and_another_is_refused(tmp_path, form):
    amounts = [seconds / 100 for seconds in SECONDS]
    cells = [form.format(amount) for amount in amounts]
    dataset = load(tmp_path, {"x": cells, "kind": two_kinds(60)})
    assert_same_examples(dataset, load(tmp_path, {"x": amounts, "kind": two_kinds(60)}))
    inputs = later_inputs(tmp_path, dataset, {"x": cells})
    np.testing.assert_array_equal(inputs[dataset.train.origins - 2], dataset.train.arrays[INPUTS])
    assert "has another unit" in later_refusal(tmp_path, dataset, {"x": ["£3.50"]})


def test_a_share_without_its_percent_sign_is_refused(tmp_path):
    dataset = one_column(tmp_path, [f"{at}%" for at in range(60)])
    assert "lacks the column's unit" in later_refusal(tmp_path, dataset, {"x": ["0.12"]})


@pytest.mark.parametrize("code", [-9999, "-999.0", -99.9])
def test_a_negative_code_of_nines_is_a_missing_value(tmp_path, code):
    wind = [vector[0] for vector in VECTORS]
    coded, blank = (
        one_column(tmp_path, [value if at % 5 else gap for at, value in enumerate(wind)])
        for gap in (code, "")
    )
    np.testing.assert_array_equal(coded.train.arrays[INPUTS], blank.train.arrays[INPUTS])
    for dataset in (blank, one_column(tmp_path, wind)):
        inputs = later_inputs(tmp_path, dataset, {"x": [code, ""], "id": [1, 2]})
        assert inputs[0].tolist() == inputs[1].tolist()


def test_nines_among_their_neighbours_are_values(tmp_path):
    assert not encoder_of(one_column(tmp_path, list(range(-120, -60)))).flags_missing


@pytest.mark.parametrize("seed", range(20))
def test_no_share_of_far_values_erases_the_others(tmp_path, seed):
    draw = np.random.default_rng(seed)
    values = draw.normal(size=400).round(2)
    far = draw.random(400) < draw.choice([0.005, 0.05, 0.3, 0.6, 0.9])
    values[far] = draw.choice(draw.choice([-8888, 999, 9999, 1e6, 1e30], 2), far.sum())
    inputs = one_column(tmp_path, values.tolist()).train.arrays[INPUTS][:, 0]
    assert np.ptp(inputs[~far]) > 1 and np.abs(inputs).max() <= 12
    assert (np.diff(inputs[np.argsort(values)]) >= 0).all()


def parts_of(seconds):
    return seconds // 86_400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60


DURATIONS = [
    lambda seconds: "{} days {:02}:{:02}:{:02}".format(*parts_of(seconds)),
    lambda seconds: str(timedelta(seconds=seconds)),
    lambda seconds: f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.000",
    lambda seconds: "P{}DT{}H{}M{}S".format(*parts_of(seconds)),
    lambda seconds: "{}d {}h {}min {}s".format(*parts_of(seconds)),
]


@pytest.mark.parametrize("form", DURATIONS)
def test_every_form_of_a_duration_gives_its_seconds(tmp_path, form):
    dataset = one_column(tmp_path, list(map(form, SECONDS)), normalize=False)
    assert dataset.train.arrays[INPUTS][:, 0].tolist() == SECONDS
    for other in DURATIONS:
        inputs = later_inputs(tmp_path, dataset, {"x": list(map(other, SECONDS))})
        assert inputs[:, 0].tolist() == SECONDS
    assert "is not a duration" in later_refusal(tmp_path, dataset, {"x": SECONDS})


def test_a_comma_that_may_separate_thousands_is_not_guessed_in_a_duration(tmp_path):
    dataset = one_column(tmp_path, list(map(DURATIONS[-1], SECONDS)), normalize=False)
    assert "thousands separator" in later_refusal(tmp_path, dataset, {"x": ["1,200 hours"]})
    for cells, options in (["1,200 hours"], {"decimal": "comma"}), (["1,200 h", "2,5 h"], {}):
        assert later_inputs(tmp_path, dataset, {"x": cells}, **options)[0, 0] == 4320


def test_negative_durations(tmp_path):
    cells = ["-1 days +23:59:58.5", "-00:00:01.5", "-PT1.5S", "0 days 01:02:03.5"]
    inputs = one_column(tmp_path, cells, normalize=False).train.arrays[INPUTS]
    assert inputs[:, 0].tolist() == [-1.5, -1.5, -1.5, 3723.5]


@pytest.mark.parametrize("form", [json.dumps, lambda v: str(np.array(v)), lambda v: str([v])])
def test_a_vector_gives_the_inputs_of_as_many_columns(tmp_path, form):
    dataset = one_column(tmp_path, list(map(form, VECTORS)))
    columns = dict(zip("abc", zip(*VECTORS, strict=True), strict=True))
    apart = load(tmp_path, columns | {"kind": two_kinds(60)}, valid=0.0)
    np.testing.assert_array_equal(dataset.train.arrays[INPUTS], apart.train.arrays[INPUTS])
    inputs = later_inputs(tmp_path, dataset, {"x": [json.dumps(VECTORS[7])]})
    np.testing.assert_array_equal(inputs[0], dataset.train.arrays[INPUTS][7])
    assert "column's 3 numbers" in later_refusal(tmp_path, dataset, {"x": ["[1, 2]"]})


def test_ranges_are_categories_and_ragged_vectors_are_refused(tmp_path):
    assert encoder_of(one_column(tmp_path, ["[0, 5]", "[5, 10]"] * 20)).type == "category"
    table = {"x": [str(v[: 2 + bool(at % 3)]) for at, v in enumerate(VECTORS)]}
    (reason,) = refusal(tmp_path, table | {"kind": two_kinds(60)}).values()
    assert "data.columns.x=text" in reason


def test_the_end_of_a_long_text_is_read(tmp_path):
    filler = "alpha bravo cargo " * 700
    texts = [f"{at} {filler}{('approved', 'rejected')[at % 2]}" for at in range(30)]
    dataset = one_column(tmp_path, texts)
    place = encoder_of(dataset).terms.index("<rejected>")
    assert (dataset.train.arrays[INPUTS][:, place] > 0).tolist() == [False, True] * 15


@pytest.mark.parametrize(
    ("trained", "later", "zone"),
    [("+09:00", "", "Asia/Tokyo"), ("", "+09:00", "+09:00"), ("Z", "", "UTC"), ("", "Z", "UTC")],
)
def test_a_zone_that_comes_or_goes_is_refused_until_it_is_named(tmp_path, trained, later, zone):
    dataset = one_column(tmp_path, [f"{time}{trained}" for time in TIMES])
    table = {"x": [f"{time}{later}" for time in TIMES]}
    assert "data.time_zone" in later_refusal(tmp_path, dataset, table)
    inputs = later_inputs(tmp_path, dataset, table, time_zone=zone)
    np.testing.assert_array_equal(inputs, dataset.train.arrays[INPUTS])


def test_a_zone_in_some_rows_only_is_refused(tmp_path):
    cells = [f"{time}{'+02:00' * (at % 2)}" for at, time in enumerate(TIMES)]
    (reason,) = refusal(tmp_path, {"x": cells, "kind": two_kinds(60)}).values()
    assert "data.time_zone" in reason


def test_serial_dates_give_the_inputs_of_the_dates(tmp_path):
    serial = [(time - datetime(1899, 12, 30)).days for time in TIMES]
    dates = [time.date() for time in TIMES]
    dataset = one_column(tmp_path, serial, name="day")
    expected = one_column(tmp_path, dates, name="day").train.arrays[INPUTS]
    np.testing.assert_array_equal(dataset.train.arrays[INPUTS], expected)
    np.testing.assert_array_equal(later_inputs(tmp_path, dataset, {"day": dates}), expected)


HOURS = [datetime(2024, 1, 1) + timedelta(hours=at) for at in range(480)]


@pytest.mark.parametrize(
    ("times", "width"),
    [
        (HOURS, 2),
        ([datetime(2024, 1, 1) + timedelta(days=at) for at in range(0, 960, 2)], 3),
        (list(range(480)), 1),
        ([f"{1980 + at // 12}-{1 + at % 12:02}" for at in range(480)], 3),
    ],
)
def test_no_input_of_the_time_column_lies_beyond_training(tmp_path, times, width):
    table = {"at": times, "x": [at % 7 for at in range(480)], "kind": two_kinds(480)}
    dataset = load(tmp_path, table, time="at", test=0.2)
    seen, later = dataset.train.arrays[INPUTS], dataset.test.arrays[INPUTS]
    assert seen.shape[1] == width
    assert (later.max(axis=0) <= seen.max(axis=0)).all()


def test_numbers_that_count_the_time_are_left_out_and_measurements_stay(tmp_path):
    draw = random.Random(0)
    hours = sorted(draw.sample(range(2000), 480))
    table = {
        "at": [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in hours],
        "instant": list(range(480)),
        "unix": [1_704_067_200 + 3600 * hour for hour in hours],
        "meter": list(accumulate(draw.randint(1, 9) for _ in hours)),
        "phase": [hour // 700 for hour in hours],
        "kind": two_kinds(480),
    }

    def inputs(**options):
        return set(load(tmp_path, table, **options).preprocessing.features.names)

    assert inputs(time="at") == {"at", "meter", "phase"}
    assert inputs(time="at", columns={"instant": "number"}) == {"at", "instant", "meter", "phase"}
    assert inputs() == table.keys() - {"kind"}


def test_only_dates_that_keep_step_with_the_time_lose_their_trend(tmp_path):
    table = {
        "at": HOURS,
        "born": DRAW.choices(TIMES, k=480),
        "sent": [time + timedelta(hours=DRAW.randrange(9)) for time in HOURS],
        "kind": two_kinds(480),
    }
    encoders = load(tmp_path, table, time="at").preprocessing.features.encoders
    assert [encoder.trend for encoder in encoders] == [False, True, False]


EVERY_KIND = {
    "price": [f"${seconds / 100:.2f}" for seconds in SECONDS],
    "stay": list(map(DURATIONS[0], SECONDS)),
    "embedding": ["", *map(json.dumps, VECTORS[1:])],
    "at": [f"{time}+09:00" for time in TIMES],
    "wind": [(-9999, 9999, *vector)[at % 5] for at, vector in enumerate(VECTORS)],
    "region": ["EU", "NA", "AS"] * 20,
    "kind": two_kinds(60),
}


def test_every_kind_is_saved_whole_and_cached_alike(tmp_path, monkeypatch):
    table = {name: cells * 2 for name, cells in EVERY_KIND.items()}
    held = load(tmp_path, table)
    assert held.preprocessing.copies_together
    saved = Preprocessing.parse(held.preprocessing.model_dump_json(), "saved")
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(matrix, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(matrix, "_FEWEST_BLOCK_ROWS", 16)
    assert_same_examples(load(tmp_path, table, fitted=saved), held)


def test_every_kind_trains_resumes_and_predicts(tmp_path):
    write(tmp_path, EVERY_KIND)
    data = ["data.path=table.csv", "data.label=kind", "data.missing=[unknown,-1]", *QUICK]
    train(*data, "steps=6", "run_dir=whole", "callbacks.summary.graph=false", cwd=tmp_path)
    train(*data, "steps=2", "run_dir=cut", cwd=tmp_path)
    train("steps=6", "run_dir=cut", cwd=tmp_path)
    whole, cut = (tmp_path / name / "model.safetensors" for name in ("whole", "cut"))
    assert whole.read_bytes() == cut.read_bytes()
    done = train("mode=predict", "run_dir=cut", "input=table.csv", cwd=tmp_path)
    assert len(done.stdout.splitlines()) == 61


def test_a_large_table_looks_each_category_up_once(tmp_path, monkeypatch):
    shops = [f"shop {at % 500}" for at in range(2000)]
    dataset = one_column(tmp_path, shops, columns={"x": "category"})
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(matrix, "_BLOCK_VALUES", 1)
    calls = []
    monkeypatch.setattr(categories, "value_key", lambda text: calls.append(text) or text)
    inputs = later_inputs(tmp_path, dataset, {"x": shops})
    np.testing.assert_array_equal(inputs, dataset.train.arrays[INPUTS])
    assert len(calls) <= 500


@pytest.mark.slow
def test_every_reference_table_needs_only_a_path_and_a_label(tmp_path):
    folder = shared("data/tables")
    for table in json.loads((folder / "index.json").read_text()):
        path = folder / table["file"]
        dataset = prepare(TableSpec(path=str(path), label=table["label"]))
        assert dataset.label_kind == table["task"]
        assert len(dataset.preprocessing.features.encoders) == table["features"]
        data = f"data.path={path}", f"data.label={table['label']}"
        train(*data, "steps=2", "model.trees=2", "sink.compile=false", cwd=tmp_path)
