"""`embedding` columns: which are inferred, and which row each id gets."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.tables import later_inputs, later_refusal, read_inputs, write
from tests.support import shared
from trainer.data import Preprocessing, prepare, prepare_like
from trainer.data.columns import base, embedding
from trainer.errors import InputError
from trainer.schema.data import TableSpec
from trainer.signature import Block

ROWS = 3000


def spec_of(folder, cells, /, **options):
    count = len(next(iter(cells.values())))
    label = np.random.default_rng(1).normal(size=count).round(3)
    return TableSpec(path=str(write(folder, cells | {"y": label})), label="y", **options)


def declared(folder, ids, **options):
    columns = {"user": ids, "x": np.arange(len(ids)) / 7}
    return prepare(spec_of(folder, columns, columns={"user": "embedding"}, **options))


def kinds_of(dataset):
    return {each.column: each.type for each in dataset.preprocessing.features.encoders}


def shown(folder, dataset, ids):
    inputs = later_inputs(folder, dataset, {"user": ids, "x": [1] * len(ids)})
    encoder = dataset.preprocessing.features.encoders[0]
    return [encoder.show(row[:1]) for row in inputs]


def sample_columns(seed=0):
    draw = np.random.default_rng(seed)
    popularity = draw.lognormal(size=300)
    popular = draw.choice(300, ROWS, p=popularity / popularity.sum())
    ids = {
        "teacher": popular + 1,
        "hashed": draw.integers(10**8, 10**9, 300)[draw.integers(300, size=ROWS)],
        "storeId": draw.integers(50, size=ROWS),
        "user": draw.zipf(1.5, ROWS) % 500,
        "town": [f"town{n}" for n in draw.integers(400, size=ROWS)],
    }
    numbers = {
        "even": draw.integers(500, size=ROWS),
        "bell": draw.normal(500, 60, ROWS).astype(int),
        "skewed": draw.exponential(100, ROWS).astype(int),
        "heaped": draw.normal(500, 90, ROWS).astype(int) // (step := draw.choice([1, 10], ROWS)),
        "tens": draw.integers(300, size=ROWS) * 10,
        "day_of_year": popular,
        "user_count": popular,
        "halves": popular / 2,
        "few_id": draw.integers(5, size=ROWS),
    }
    numbers["heaped"] *= step
    return ids, numbers


@pytest.mark.parametrize("seed", range(3))
def test_ids_that_repeat_are_embedded_and_measurements_are_not(tmp_path, seed):
    ids, numbers = sample_columns(seed)
    others = {
        "row_id": range(ROWS),
        "name": [f"n{n}" for n in range(ROWS)],
        "few": ["a", "b"] * 1500,
    }
    dataset = prepare(spec_of(tmp_path, ids | numbers | others), embeds=True)
    expected = dict.fromkeys(ids, "embedding") | dict.fromkeys(numbers, "number")
    assert kinds_of(dataset) == expected | {"few": "category"}
    assert any("data.columns.teacher=number" in notice for notice in dataset.notices)


@pytest.mark.parametrize(
    ("options", "embeds"), [({}, False), ({"normalize": False}, True), ({"group": "user"}, True)]
)
def test_nothing_is_inferred_for_other_models_or_for_a_group(tmp_path, options, embeds):
    ids, numbers = sample_columns()
    spec = spec_of(tmp_path, {"user": ids["storeId"], "bell": numbers["bell"]}, **options)
    assert "embedding" not in kinds_of(prepare(spec, embeds=embeds)).values()


def test_ids_that_only_the_whole_file_shows_to_repeat_are_embedded(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_ROWS_COUNTED", 300)
    users = [f"u{n}" for n in np.random.default_rng(0).integers(700, size=ROWS)]
    dataset = prepare(spec_of(tmp_path, {"who": users, "x": range(ROWS)}), embeds=True)
    assert kinds_of(dataset)["who"] == "embedding"


def test_students_and_lecturers_are_ids():
    ratings = shared("data/insteval-ratings/ratings.csv")
    kinds = kinds_of(prepare(TableSpec(path=str(ratings), label="rating"), embeds=True))
    assert [name for name in kinds if kinds[name] == "embedding"] == ["lecturer", "student"]


def test_an_id_has_its_row_however_a_file_writes_it(tmp_path):
    dataset = declared(tmp_path, ["12", "7.0", "007", "aB", "Ab", "Zoë", "", "NULL", "a\nb"] * 9)
    assert dataset.preprocessing.signature.inputs.blocks[0] == Block("embedding", 1, rows=9)
    later = ["12.0", "7", "007", "aB", "Ab", "Zoe\u0308", "?", "a\nb", "ab", "13"]
    expected = ["12", "7", "007", "aB", "Ab", "Zoë", "", "a b", "(unknown)", "(unknown)"]
    assert shown(tmp_path, dataset, later) == expected
    assert [shown(tmp_path, dataset, [one])[0] for one in later] == expected


def test_long_ids_match_when_parquet_holds_them_as_floats(tmp_path):
    dataset = declared(tmp_path, ["123456789012", "5"] * 20)
    path = tmp_path / "later.parquet"
    pq.write_table(pa.table({"user": [123456789012.0, 5.0, None], "x": [1, 2, 3]}), path)
    inputs, _ = read_inputs(TableSpec(), path, "input", dataset.preprocessing, [])
    assert inputs[:, 0].tolist() in ([1, 2, 0], [2, 1, 0])


def test_the_spellings_of_a_wide_category_are_one(tmp_path):
    names = [a + b + "ton" for a in "bcdfghjklmnp" for b in "aeiouyrlwhst"]
    columns = {"user": names * 8 + ["BATON"] * 2, "x": np.arange(1154) / 7}
    dataset = prepare(spec_of(tmp_path, columns), embeds=True)
    assert shown(tmp_path, dataset, ["Baton.", "BATON", "new"]) == ["baton", "baton", "(unknown)"]


def test_only_the_commonest_ids_are_kept_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_IDS", 2)
    dataset = declared(tmp_path, ["rare"] * 9 + ["a", "b"] * 40)
    assert shown(tmp_path, dataset, ["rare", "a", "b"]) == ["(unknown)", "a", "b"]
    assert any("all but the 2 commonest" in notice for notice in dataset.notices)


def test_a_later_file_with_none_of_the_ids_is_refused(tmp_path):
    dataset = declared(tmp_path, [f"{n:05}" for n in range(50)] * 10)
    later = {"user": list(range(50)) * 2, "x": np.arange(100) / 2}
    assert "All ids are new" in later_refusal(tmp_path, dataset, later)
    assert not later_inputs(tmp_path, dataset, later, allow_drift=True)[:, 0].any()


def test_ids_are_stored_and_damage_to_them_is_found(tmp_path):
    fitted = declared(tmp_path, list("abc") * 9).preprocessing
    text = fitted.model_dump_json()
    assert Preprocessing.parse(text, "file") == fitted
    with pytest.raises(InputError, match="count is not the number of ids"):
        Preprocessing.parse(text.replace("\\n", "", 1), "file")


def test_a_warm_start_keeps_each_earlier_row_and_adds_the_new_ids(tmp_path):
    earlier = declared(tmp_path, list("abc") * 9).preprocessing
    new = declared(tmp_path, list("dcd") * 9)
    spec = TableSpec(path=str(tmp_path / "table.csv"), label="y", columns={"user": "embedding"})
    (before, _), (after, _) = (
        each.features.encoders for each in (earlier, prepare_like(earlier, spec, new).preprocessing)
    )
    assert (after.ids, after.count) == (before.ids + "\nd", 4)
