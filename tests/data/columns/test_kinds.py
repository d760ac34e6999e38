"""Booleans, dates, text and identifiers; columns that leak; and tables too large to hold."""

import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from tests.data.tables import assert_same_examples, load, read_inputs, refusal, two_kinds, write
from trainer.data import Preprocessing, cache, cells
from trainer.data.columns import matrix
from trainer.data.formats.tables.reading import read_table
from trainer.data.parsing.dates import CellReader
from trainer.schema.data import TableSpec
from trainer.signature import INPUTS

DRAW = random.Random(0)
MOMENTS = [datetime(1950, 1, 1) + timedelta(minutes=DRAW.randrange(10**8)) for _ in range(60)]
WORDS = ["my", "card", "was", "lost", "late", "never", "came"]
MIXED = {
    "id": list(range(60)),
    "code": [f"c{at:x}f" for at in range(60)],
    "size": ["1.250"] * 59 + ["2.5"],
    "town": DRAW.choices(["Aix", "Pau", ""], k=60),
    "paid": DRAW.choices(["Yes", "no", "NA"], k=60),
    "when": ["", "25/12/2020", *(f"0{1 + at % 9}/02/2021" for at in range(58))],
    "note": [" ".join(DRAW.choices(WORDS, k=5)) for _ in range(60)],
    "kind": two_kinds(60),
}


def test_kinds_are_inferred_shown_and_described_to_the_model(tmp_path):
    dataset = load(tmp_path, MIXED, valid=0.0)
    assert dataset.describe()[2:-1] == [
        "1 numeric column: size",
        "1 categorical column: town (2)",
        "1 boolean column: paid",
        "1 date column: when",
        "1 text column: note",
        "2 identifier columns: id, code",
    ]
    fitted = dataset.preprocessing
    blocks = fitted.features.inputs.blocks
    kinds = "words number flag number category number flag number number number"
    assert [block.kind for block in blocks] == kinds.split()
    starts = np.cumsum([block.width for block in blocks])[:-1]
    for block, inputs in zip(
        blocks, np.split(dataset.train.arrays[INPUTS], starts, axis=1), strict=True
    ):
        assert (set(inputs.flat) == {0, 1}) == (block.kind in ("flag", "category"))
    assert Preprocessing.parse(fitted.model_dump_json(), "saved") == fitted


def test_kinds_can_be_declared(tmp_path):
    kinds = {"size": "identifier", "code": "text", "paid": "category", "when": "category"}
    features = load(tmp_path, MIXED, columns=kinds).preprocessing.features
    assert [e.type for e in features.encoders] == ["words", "words", *["category"] * 3]
    assert features.identifiers == ["id", "size"]
    reasons = refusal(tmp_path, MIXED, columns={"town": "boolean", "code": "date", "kind": "text"})
    assert len(reasons) == 3
    assert "is not a date" in reasons['table.csv, line 2, column "code"']


def test_text_without_spaces_is_text(tmp_path):
    notes = ["".join(DRAW.choices("我的卡丢了还没有到账", k=9)) for _ in range(60)]
    (encoder,) = load(
        tmp_path, {"note": notes, "kind": two_kinds(60)}
    ).preprocessing.features.encoders
    assert encoder.type == "words"


@pytest.mark.parametrize("words", [("FALSE", "TRUE"), ("No", "yes"), ("N", "Y"), ("FAUX", "VRAI")])
def test_every_spelling_of_a_boolean_gives_the_inputs_of_ones_and_zeros(tmp_path, words):
    flags = [0, 1, 1, 0, 0] * 4
    spelt = load(tmp_path, {"x": [words[flag] for flag in flags], "kind": two_kinds(20)})
    assert spelt.preprocessing.features.encoders[0].type == "boolean"
    assert_same_examples(spelt, load(tmp_path, {"x": flags, "kind": two_kinds(20)}))


def seconds_of(folder, texts, order="auto"):
    table = read_table(write(folder, {"when": texts, "x": texts}), "input", ["when"], [])
    return CellReader(table, "auto", order).read_dates(table.columns["when"])[0].tolist()


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d %H:%M",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%d/%m/%Y",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%Y",
        "%A, %B %d, %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y%m%d",
        "%Y-%m",
    ],
)
def test_dates_are_read_as_python_reads_them(tmp_path, form):
    texts = [moment.strftime(form) for moment in MOMENTS]
    expected = [datetime.strptime(text, form).replace(tzinfo=UTC).timestamp() for text in texts]
    assert seconds_of(tmp_path, texts) == expected


def test_time_zones_are_honoured(tmp_path):
    zones = [timezone(timedelta(minutes=30 * (at - 30) // 2)) for at in range(60)]
    moments = [moment.replace(tzinfo=zone) for moment, zone in zip(MOMENTS, zones, strict=True)]
    texts = [moment.isoformat() for moment in moments]
    assert seconds_of(tmp_path, texts) == [moment.timestamp() for moment in moments]


@pytest.mark.parametrize(
    ("dates", "line", "words"),
    [
        (["01/01/2024", "01/02/2024", "03/04/2024"], 3, "data.date_order"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], 4, "with the day first"),
        (["2024-02-29", "2024-03-01", "2023-02-29"], 4, "is not a date"),
        (["2024-02-29", "2024-03-01", "soon"], 4, "is not a date"),
        ([f"2024-03-01 {at}:00-{at + 1}:00" for at in (12, 13, 14)], 4, "is not a date"),
        (["25/12/24", "26/12/24", "27/12/24"], 2, "four digits"),
    ],
)
def test_a_doubtful_date_is_not_guessed(tmp_path, dates, line, words):
    reasons = refusal(tmp_path, {"when": dates, "kind": ["a", "b", "a"]}, valid=0.0)
    assert words in reasons[f'table.csv, line {line}, column "when"']


def test_the_date_order_is_an_option_and_later_files_keep_it(tmp_path):
    assert seconds_of(tmp_path, ["01/02/1970"], "day_first") == [31 * 86400]
    assert seconds_of(tmp_path, ["01/02/1970"], "month_first") == [86400]
    dataset = load(tmp_path, MIXED, valid=0.0)
    new = write(tmp_path, {name: values[2:] for name, values in MIXED.items()}, "new.csv")
    inputs, _ = read_inputs(TableSpec(), new, "input", dataset.preprocessing, [])
    np.testing.assert_array_equal(inputs, dataset.train.arrays[INPUTS][2:])


def leaking(folder, columns, labels):
    notices = load(folder, columns | {"kind": labels}).notices
    return [notice.split('"')[1] for notice in notices if "gives the label away" in notice]


def test_columns_that_give_a_class_away_are_named(tmp_path):
    draw, labels = random.Random(1), sorted([0, 1] * 150)
    columns = {
        "noise": [draw.random() for _ in labels],
        "constant": [1] * len(labels),
        "strong": [draw.gauss(3 * label, 1) for label in labels],
        "mostly": ["ab"[label ^ (draw.random() < 0.05)] for label in labels],
        "status": [draw.choice([["open", "new"], ["gone", "lost"]][label]) for label in labels],
        "refund": [label + draw.random() for label in labels],
        "left_on": [draw.random() if label else "" for label in labels],
    }
    assert leaking(tmp_path, columns, labels) == ["left_on", "refund", "status"]


def test_columns_that_give_a_number_away_are_named(tmp_path):
    draw = random.Random(2)
    labels = [draw.lognormvariate(0, 1) for _ in range(300)]
    columns = {"tax": [y / 5 for y in labels], "size": [y * draw.uniform(0.5, 2) for y in labels]}
    assert leaking(tmp_path, columns, labels) == ["tax"]


@pytest.mark.parametrize("labels", [[0] * 297 + [1] * 3, [0, 1] * 5, list(range(20)) * 3])
def test_rare_classes_and_short_tables_raise_no_false_alarm(tmp_path, labels):
    draw = random.Random(3)
    columns = {f"x{at}": [draw.randrange(2 + at**2) for _ in labels] for at in range(30)}
    assert leaking(tmp_path, columns, labels) == []


def test_a_large_table_is_cached_with_the_same_inputs_and_notices(tmp_path, monkeypatch):
    table = MIXED | {"size": [text.replace(".", ",") for text in MIXED["size"]]}
    table["kind"] = ["", *table["kind"][1:]]
    held = load(tmp_path, table, valid=0.1)
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(cells, "_SAMPLE_ROWS", 20)
    monkeypatch.setattr(matrix, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(matrix, "_FEWEST_BLOCK_ROWS", 16)
    for fitted in (None, held.preprocessing):
        cached = load(tmp_path, table, valid=0.1, fitted=fitted)
        assert isinstance(cached.train.arrays[INPUTS], np.memmap)
        assert_same_examples(cached, held)
        assert fitted or cached.notices == held.notices
    assert len(list((tmp_path / "cache").rglob("*.bin"))) == 2


@pytest.mark.parametrize(
    ("name", "first", "options", "dates"),
    [
        ("Order Date", 45_000, {}, True),
        ("created_at", 45_000.25, {}, True),
        ("shipDate", 45_000, {}, True),
        ("Order Date", 45_000, {"columns": {"Order Date": "number"}}, False),
        ("day", 45_000, {}, True),
        ("when", 45_000, {}, True),
        ("day", 1, {}, False),
        ("steps_per_day", 45_000, {}, False),
        ("salary_update", 45_000, {}, False),
    ],
)
def test_serial_dates_are_told_by_name_and_range(tmp_path, name, first, options, dates):
    table = {name: [first + at % 7 for at in range(40)], "kind": two_kinds(40)}
    dataset = load(tmp_path, table, **options)
    assert dataset.preprocessing.features.encoders[0].type == ("date" if dates else "number")
    told = any("serial dates" in notice for notice in dataset.notices)
    assert told == (first > 1 and not options)
