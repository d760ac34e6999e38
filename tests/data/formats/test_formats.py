"""Every format gives the arrays of the CSV, or is refused with the place of the fault."""

import gzip
import io
import json
import random
import zipfile
from datetime import datetime, timedelta

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.data.tables import as_text, assert_same_examples, load, refusal, write
from trainer.data import prepare
from trainer.data.formats.tables import json_lines, table_file, workbook
from trainer.errors import InputError
from trainer.schema.data import TableSpec

HEADER = ["weight", "count", "town", "paid", "when", "note", "kind"]


def typed_rows(count=40):
    draw = random.Random(0)
    words = ["late", "très", "good", "card", "lost", "new", "my", "was"]
    rows = [
        [
            draw.randrange(1001, 9999, 2) / 1000,
            draw.randrange(5000),
            draw.choice(["Orléans", "Aix, south"]),
            draw.random() < 0.5,
            datetime(2023, 1, 1) + timedelta(hours=draw.randrange(9000)),
            " ".join(draw.choices(words, k=5)),
            ["cat", "dog"][at % 2],
        ]
        for at in range(count)
    ]
    for at in range(6):
        rows[at][at] = None
    return rows


ROWS = typed_rows()
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CLEAN = as_text([HEADER, *ROWS])


def as_json_lines(records):
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def as_parquet(records, **types):
    table = pa.Table.from_pylist(records)
    table = table.cast(pa.schema((f.name, types.get(f.name, f.type)) for f in table.schema))
    file = io.BytesIO()
    parquet.write_table(table, file, row_group_size=16)
    return file.getvalue()


def as_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def as_zip(text):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("table.csv", text)
    return file.getvalue()


FORMS = {
    "json lines": lambda: as_json_lines(RECORDS),
    "json lines from windows": lambda: (
        as_json_lines(RECORDS).replace("\n", "\r\n\r\n").encode("utf-16")
    ),
    "json lines without nulls": lambda: as_json_lines(
        {name: value for name, value in record.items() if value is not None} for record in RECORDS
    ),
    "nested json lines": lambda: as_json_lines(
        {"of": {name: record[name] for name in HEADER[:-1]}, "kind": record["kind"]}
        for record in RECORDS
    ),
    "json lines with sorted keys": lambda: as_json_lines(dict(sorted(r.items())) for r in RECORDS),
    "a json list": lambda: json.dumps(RECORDS, default=str, indent=2),
    "gzipped json lines": lambda: gzip.compress(as_json_lines(RECORDS).encode()),
    "parquet": lambda: as_parquet(RECORDS),
    "parquet of other types": lambda: as_parquet(
        RECORDS,
        weight=pa.float32(),
        count=pa.float64(),
        town=pa.dictionary(pa.int8(), pa.string()),
        when=pa.timestamp("ns", None),
        note=pa.large_string(),
    ),
    "parquet with an index and bytes": lambda: as_parquet(
        [record | {"__index_level_0__": 7, "photo": b"\xff"} for record in RECORDS]
    ),
    "gzipped parquet": lambda: gzip.compress(as_parquet(RECORDS)),
    "xlsx": lambda: as_workbook(Data=[HEADER, *ROWS]),
    "xlsx with a title, a margin and notes": lambda: as_workbook(
        Notes=[["About", "this"], ["a", "b"]],
        Data=[["Pets"], [], *([None, *row] for row in [HEADER, *ROWS[:9], [], *ROWS[9:]])],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_arrays_of_the_csv(tmp_path, form, monkeypatch):
    monkeypatch.setattr(json_lines, "_ROWS_AT_ONCE", 1 if "nulls" in form else 16)
    # A number that is stored as one has no decimal mark to mistake.
    dataset = load(tmp_path, FORMS[form](), decimal="comma")
    assert_same_examples(dataset, load(tmp_path, CLEAN))


@pytest.mark.parametrize("block", [128, 512])
def test_lines_are_counted_across_blocks(tmp_path, monkeypatch, block):
    clean = load(tmp_path, CLEAN)
    monkeypatch.setattr(table_file, "MAX_ROW_BYTES", block)
    assert_same_examples(load(tmp_path, CLEAN), clean)
    assert list(refusal(tmp_path, CLEAN + "1,2\n")) == ["table.csv, line 42"]


def with_cell(value):
    return [HEADER, *ROWS[:7], [value, *ROWS[7][1:]], *ROWS[8:]]


@pytest.mark.parametrize(
    ("content", "subject", "words"),
    [
        (lambda: '{"a": 1}\n\n{"a": 2\n', "table.csv, line 3", "not JSON"),
        (lambda: '{"a": 1}\n[1]\n', "table.csv, line 2", "must be an object"),
        (lambda: '{"a": 1, "a": 2}\n', "table.csv, line 1", '"a" twice'),
        (lambda: '{"a": "x"}\n{"a": "\\ud83d"}\n', "table.csv, line 2", "half of a character"),
        (lambda: '{"a": ' + "[" * 100_000, "table.csv, line 1", "nested too deeply"),
        (lambda: '[{"a": 1},\n {"a": }]', "table.csv, line 2", "not JSON"),
        (lambda: "{}\n", "data.path", "no rows"),
        (lambda: as_parquet(RECORDS)[:-30], "data.path", "cannot be read as Parquet"),
        (
            lambda: as_parquet([*RECORDS, RECORDS[9] | {"weight": float("inf")}]),
            'table.csv, row 41, column "weight"',
            "infinite",
        ),
        (lambda: as_workbook(A=with_cell("#DIV/0!")), 'table.csv, row 9, column "weight"', "#DIV"),
        (lambda: as_workbook(A=with_cell("=1+1")), "table.csv, cell A9", "no saved result"),
        (lambda: as_workbook(A=[HEADER, *ROWS], B=[HEADER]), "data.sheet", "several sheets"),
        (lambda: as_workbook(A=[HEADER]), "data.path", "no rows"),
        (lambda: as_workbook(A=[]), "data.path", "empty"),
        (lambda: as_zip(CLEAN), "data.path", "zip archive"),
    ],
)
def test_a_fault_is_refused_with_its_place(tmp_path, content, subject, words):
    assert words in refusal(tmp_path, content())[subject]


def test_a_sheet_is_chosen_by_name(tmp_path):
    book = as_workbook(Old=[HEADER, *ROWS[:20]], Newer=[HEADER, *ROWS])
    assert_same_examples(load(tmp_path, book, sheet="Newer"), load(tmp_path, CLEAN))
    assert 'Did you mean "Newer"?' in refusal(tmp_path, book, sheet="Nwer")["data.sheet"]


@pytest.mark.parametrize(
    ("form", "module", "limit", "value"),
    [
        ("parquet", table_file, "MAX_CELLS", 100),
        ("json lines", table_file, "MAX_COLUMNS", 5),
        ("xlsx", table_file, "MAX_CELLS", 100),
        ("xlsx", workbook, "MAX_UNPACKED_BYTES", 1000),
    ],
)
def test_limits_hold_in_every_format(tmp_path, monkeypatch, form, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    assert "limit" in refusal(tmp_path, FORMS[form]())["data.path"]


def test_parquet_is_not_unpacked_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_BYTES", 100_000)
    content = as_parquet([{"text": "a" * 1000, "kind": "cat"}] * 160)
    assert len(content) < 100_000
    assert "limit" in refusal(tmp_path, content)["data.path"]


def test_parquet_lists_past_the_limit_are_refused_before_they_are_read(tmp_path, monkeypatch):
    content = as_parquet([{"x": [0] * 1000, "kind": "cat"}] * 160)
    monkeypatch.setattr(table_file, "MAX_BYTES", 100_000)
    monkeypatch.delattr(parquet.ParquetFile, "read_row_group")
    assert "limit" in refusal(tmp_path, content)["data.path"]


def test_parts_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for year, rows in (("2023", ROWS[:20]), ("2024", ROWS[20:])):
        (tmp_path / year).mkdir()
        write(tmp_path / year, [HEADER, *rows], "pets.csv")
    notices = load_path(tmp_path / "*" / "pets.csv").notices
    assert "pets.csv: 2 files, 2023/pets.csv to 2024/pets.csv." in notices


def load_path(path, **options):
    return prepare(TableSpec(path=str(path), label="kind", **options))


@pytest.fixture
def parts(tmp_path):
    folder = tmp_path / "export [v2]"
    folder.mkdir()
    write(folder, [HEADER, *ROWS[:10]], "pets[a]-1.csv")
    write(folder, [row[::-1] for row in [HEADER, *ROWS[10:25]]], "pets[a]-2.csv")
    write(folder, [HEADER], "pets[a]-3.csv")
    write(folder, as_parquet(RECORDS[25:]), "pets[a]-10.parquet")
    write(folder, "", "_SUCCESS")
    return folder


@pytest.mark.parametrize("pattern", ["*", "pets[a]-*", "pets*-[0-9]*", "../**/pets*"])
def test_parts_are_joined_in_the_order_of_their_numbers(tmp_path, parts, pattern):
    assert_same_examples(load_path(parts / pattern), load(tmp_path, CLEAN))


def test_a_name_with_brackets_is_no_pattern(tmp_path):
    write(tmp_path, "other,table\n", "pets1.csv")
    assert_same_examples(load_path(write(tmp_path, CLEAN, "pets[1].csv")), load(tmp_path, CLEAN))


def test_faults_of_parts_name_the_part(parts):
    with pytest.raises(InputError, match="none that matches"):
        load_path(parts / "*.tsv")
    with pytest.raises(InputError, match=r"data\.test: .*would be trained on"):
        load_path(parts / "*", test=str(parts / "pets[a]-2.csv"))
    write(parts, with_cell("heavy"), "pets[a]-3.csv")
    with pytest.raises(InputError, match=r'-3\.csv, line 9, column "weight"'):
        load_path(parts / "*")
    write(parts, [row[1:] for row in [HEADER, *ROWS]], "pets[a]-3.csv")
    with pytest.raises(InputError, match=r"(?s)-3\.csv: .*It lacks: weight"):
        load_path(parts / "*")
