"""Tables whose columns or rows are not laid out plainly: each is read right, or refused."""

import io
import json
import random
from datetime import timedelta

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet
from xopen import xopen

from tests.data.tables import as_text, load, refusal, write
from tests.launcher import train
from trainer.data.formats.tables import json_values
from trainer.data.formats.tables.reading import read_table
from trainer.errors import InputError
from trainer.schema.data import TableSpec

COLUMNS = {"x": ["0.5", "1.5", "2.5", "7.5"], "kind": ["p", "q", "p", "q"]}
ROWS = [[float(x), kind] for x, kind in zip(*COLUMNS.values(), strict=True)]
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]


def cells(path, expected=("kind",), **options):
    table = read_table(path, "data.path", expected, [], TableSpec(**options))
    return {name: column.cells.to_pylist() for name, column in table.columns.items()}


def as_parquet(columns, **options):
    file = io.BytesIO()
    parquet.write_table(pa.table(columns), file, **options)
    return file.getvalue()


@pytest.fixture
def export(tmp_path):
    for at, folder in enumerate(["city=a%2Fb/year=2023", "city=__HIVE_DEFAULT_PARTITION__/year=9"]):
        (part := tmp_path / "run=7" / folder).mkdir(parents=True)
        write(part, as_parquet({"x": [at] * 10, "kind": ["p", "q"] * 5}), "part-0.parquet")
        write(part, b"\0", ".part-0.parquet.crc")
    write(tmp_path / "run=7", "", "_SUCCESS")
    return tmp_path / "run=7"


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "*/*/part-*"])
def test_the_folders_of_partitions_are_columns(export, pattern):
    found = cells(export / pattern)
    assert set(found) == {"x", "kind", "city", "year"}
    rows = set(zip(found["x"], found["city"], found["year"], strict=True))
    assert rows == {("0", "a/b", "2023"), ("1", "", "9")}


def test_one_partition_has_the_columns_that_a_run_needs(export):
    assert cells(export / "city=a%2Fb", ["x", "city"])["city"] == ["a/b"] * 10


def test_a_folder_of_tables_needs_no_data_type(export):
    done = train(f"data.path={export.name!r}", "data.label=kind", "mode=check", cwd=export.parent)
    assert "16 train" in done.stdout


def test_a_folder_with_held_out_tables_is_not_joined(tmp_path):
    for name in ("train.csv", "test.csv"):
        write(tmp_path, COLUMNS, name)
    with pytest.raises(InputError, match=r"data\.test"):
        cells(tmp_path)


def as_workbook(rows, *merged):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    book.save(file)
    return file.getvalue()


def test_a_merged_cell_holds_for_all_that_it_covers(tmp_path):
    rows = [["Sites"], ["site", "a", "b", "kind"], *(["s", 1, 2, kind] for kind in "pqp")]
    book = as_workbook([*rows, [None, 3, 4, "q"]], "A1:D1", "A3:A5", "B4:C4")
    assert cells(write(tmp_path, book)) == {
        "site": ["s", "s", "s", ""],
        "a": ["1", "1", "1", "3"],
        "b": ["2", "1", "2", "4"],
        "kind": ["p", "q", "p", "q"],
    }


def test_a_merged_header_of_two_levels_is_no_row(tmp_path):
    rows = [["size", None, "kind"], ["low", "high", None], [1, 2, "p"], [3, 4, "q"]]
    found = cells(write(tmp_path, as_workbook(rows, "A1:B1", "C1:C2")))
    assert found == {"low": ["1", "3"], "high": ["2", "4"], "kind": ["p", "q"]}


def with_stray_quotes(separator):
    texts = [f"some words {at}" for at in range(20)]
    texts[3], texts[9] = '"' + texts[3], texts[9] + '"'
    lines = [f"{text}{separator}{'pq'[at % 2]}\n" for at, text in enumerate(texts)]
    return texts, "".join([f"text{separator}kind\n", *lines])


def test_quotes_swallow_no_rows_of_a_tsv(tmp_path):
    texts, content = with_stray_quotes("\t")
    assert cells(write(tmp_path, content))["text"] == texts


@pytest.mark.parametrize("separator", ",;|")
def test_quotes_that_may_swallow_rows_need_a_decision(tmp_path, separator):
    texts, content = with_stray_quotes(separator)
    assert "data.quotes=false" in refusal(tmp_path, content)["table.csv, lines 5 to 11"]
    assert cells(write(tmp_path, content), quotes=False)["text"] == texts
    assert len(cells(write(tmp_path, content), quotes=True)["text"]) == 14


def test_rows_are_counted_in_the_row_groups_and_not_in_the_footer(tmp_path):
    data = as_parquet({"x": range(60), "kind": ["p", "q"] * 30})
    # In Thrift's compact form: num_rows, twice its value, and then a list of one row group.
    patched = data.replace(b"\x16\x78\x19\x1c", b"\x16\x00\x19\x1c", 1)
    assert parquet.ParquetFile(pa.BufferReader(patched)).metadata.num_rows == 0
    dataset = load(tmp_path, patched)
    assert (len(dataset.train), len(dataset.valid)) == (48, 12)


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_duration_is_the_same_text_in_every_unit(tmp_path, unit):
    stays = [timedelta(seconds=3723.5), timedelta(hours=-1), timedelta(days=2), None]
    content = as_parquet({"stay": pa.array(stays, pa.duration(unit)), "kind": COLUMNS["kind"]})
    spelt = ["0 days 01:02:03.5", "-1 days +23:00:00", "2 days 00:00:00", ""]
    assert cells(write(tmp_path, content))["stay"] == spelt


@pytest.mark.parametrize(
    "options",
    [
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"kind": "DELTA_BYTE_ARRAY"}},
        {"row_group_size": 3, "store_schema": False},
    ],
    ids=str,
)
def test_parquet_reads_alike_however_it_stores_texts(tmp_path, options):
    tags, kinds = [["a"], [], None, ["b", "a"]], pa.array(COLUMNS["kind"])
    content = as_parquet({"tags": tags, "kind": kinds, "raw": kinds.cast(pa.binary())}, **options)
    assert cells(write(tmp_path, content)) == {
        "tags": ['["a"]', "[]", "", '["b", "a"]'],
        "kind": COLUMNS["kind"],
        "raw": COLUMNS["kind"],
    }


@pytest.mark.parametrize(
    "rows",
    [
        [[f"words of line {at}", at % 2] for at in range(9)],
        [[["ham", "spam"][at % 2], f"words of line {at}"] for at in range(9)],
        [[at * 1.5, 7 - at, "pq"[at % 2]] for at in range(9)],
    ],
    ids=["text-first", "class-first", "numbers"],
)
@pytest.mark.parametrize(
    ("save", "place"),
    [(as_text, "line 1"), (as_workbook, "row 1"), (json.dumps, "row 1")],
    ids=["csv", "xlsx", "json"],
)
def test_an_example_never_names_the_columns(tmp_path, rows, save, place):
    for label in map(str, rows[0]):
        reason = refusal(tmp_path, save(rows), label=label)[f"table.csv, {place}"]
        assert "data.header=false" in reason
    found = cells(write(tmp_path, save(rows)), header=False)
    assert found["column_2"] == [str(row[1]) for row in rows]


@pytest.mark.parametrize("names", [["0", "1", "2"], ["2019", "2020", "2021"], ["id", "7", "kind"]])
def test_numbers_may_name_columns(tmp_path, names):
    rows = [[at * 1.5, 7 - at, at % 2] for at in range(9)]
    assert list(cells(write(tmp_path, [names, *rows]), names[-1:])) == names


JSON_SHAPES = {
    "columns": {name: {at: row[name] for at, row in enumerate(RECORDS)} for name in COLUMNS},
    "index": dict(enumerate(RECORDS)),
    "split": {"columns": list(COLUMNS), "index": [0, 1, 2, 3], "data": ROWS},
    "table": {
        "schema": {"fields": [{"name": "index"}], "primaryKey": ["index"]},
        "data": [{"index": at} | record for at, record in enumerate(RECORDS)],
    },
    "lists": {name: [row[name] for row in RECORDS] for name in COLUMNS},
    "rows under a header": [list(COLUMNS), *ROWS],
    "wrapped": {"version": 1, "data": RECORDS},
    "wrapped twice": {"links": [{"href": "a"}], "result": {"items": RECORDS}},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", JSON_SHAPES)
def test_json_of_any_shape_gives_the_table(tmp_path, shape, indent):
    content = json.dumps(JSON_SHAPES[shape], indent=indent)
    assert cells(write(tmp_path, content, "table.json")) == COLUMNS


def test_json_with_two_tables_is_refused(tmp_path):
    content = json.dumps({"train": RECORDS, "test": RECORDS})
    assert "several lists" in refusal(tmp_path, content)["data.path"]


@pytest.mark.parametrize("seed", range(10))
def test_a_json_list_reads_alike_wherever_its_windows_end(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(json_values, "_WINDOW_BYTES", draw.randrange(8, 200))
    texts = [
        "x" + "".join(draw.choices('é😀"\\,]} \n', k=draw.randrange(30))) + "y" for _ in "a" * 50
    ]
    records = [{"text": text, "x": -1.25e-7, "ok": False, "kind": None} for text in texts]
    content = json.dumps(records, ensure_ascii=seed % 2 == 0, indent=draw.choice([None, 1]))
    assert cells(write(tmp_path, content))["text"] == texts


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz", "zst"])
def test_the_contents_tell_the_compression(tmp_path, packing):
    with xopen(tmp_path / "table.csv", "wt", format=packing, threads=0) as file:
        file.write(as_text([COLUMNS, *ROWS]))
    assert cells(tmp_path / "table.csv") == COLUMNS
    assert cells(write(tmp_path, COLUMNS, f"plain.csv.{packing}")) == COLUMNS


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1251", "Москва"), ("shift_jis", "東京"), ("cp1250", "Łódź")]
)
def test_other_encodings_are_named_and_leave_utf_8_alone(tmp_path, encoding, word):
    for saved in (encoding, "utf-8"):
        for text in (f"town,kind\r\n{word},p\r\n", f'{{"town": "{word}", "kind": "p"}}'):
            assert cells(write(tmp_path, text.encode(saved)), encoding=encoding)["town"] == [word]


@pytest.mark.parametrize("seed", range(10))
def test_the_usual_encodings_are_recognized(tmp_path, seed):
    draw = random.Random(seed)
    words = ["Orléans", "Müller", "São Paulo", "€5", "“so”", "½", "°C", "3 ± 1 µm", "cat"]
    towns = draw.choices(words, k=draw.choice([1, 3, 100]))
    text = as_text([["town", "kind"], *([town, "p"] for town in towns)])
    for encoding in ("utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert cells(write(tmp_path, text.encode(encoding)))["town"] == towns, encoding


def test_a_later_file_is_read_by_its_own_keys(tmp_path):
    write(tmp_path, [[["東京", "大阪"][at % 2], "pq"[at % 2]] for at in range(20)])
    write(tmp_path, 'column_1,note\n大阪,"a\n東京,b\n'.encode("shift_jis"), "new.csv")
    start = ["data.path=table.csv", "data.header=false", "data.label=column_2", "steps=2"]
    train(*start, "sink.compile=false", "run_dir=run", cwd=tmp_path)
    keys = ["data.header=true", "data.quotes=false", "data.encoding=shift_jis"]
    done = train("mode=predict", "run_dir=run", "input=new.csv", *keys, cwd=tmp_path)
    assert len(done.stdout.splitlines()) == 3
    assert "not seen in training" not in done.stderr
