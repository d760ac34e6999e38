"""A file reads the same however it was saved, or is refused with the place of the fault."""

import bz2
import csv
import gzip
import lzma
import random
import unicodedata

import pytest

from tests.data.tables import (
    HEADER,
    as_text,
    assert_same_examples,
    load,
    refusal,
    sample_rows,
    two_kinds,
    write,
)
from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.reading import read_table
from trainer.signature import INPUTS

ROWS = sample_rows()
CLEAN = as_text([HEADER, *ROWS])


def edited(column, change, **dialect):
    rows = [[*row[:column], change(row[column]), *row[column + 1 :]] for row in ROWS]
    return as_text([HEADER, *rows], **dialect)


def european():
    rows = [[f"{int(a):,}".replace(",", "."), b.replace(".", ","), *rest] for a, b, *rest in ROWS]
    return as_text([HEADER, *rows], delimiter=";")


FORMS = {
    "semicolons": as_text([HEADER, *ROWS], delimiter=";"),
    "tabs": as_text([HEADER, *ROWS], delimiter="\t"),
    "pipes": as_text([HEADER, *ROWS], delimiter="|"),
    "declared separator": "sep=:\n" + as_text([HEADER, *ROWS], delimiter=":"),
    "all quoted": as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaces around quotes": as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL, delimiter="|").replace(
        "|", " , "
    ),
    "spaces around cells": edited(1, lambda text: f" {text}\N{NO-BREAK SPACE}"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode(), compresslevel=1),
    "xz": lzma.compress(CLEAN.encode(), preset=0),
    "empty rows": CLEAN.replace("cat\n", "cat\n\n  \n,,,\n,\n"),
    "title": "Pets, 2024\n\n" + CLEAN,
    "padded title": "Pets,,,\n,,,\n" + CLEAN,
    "details that name the label": "Exported,today\nLabel,kind\n" + CLEAN,
    "group names": "size,,,class\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "separator ends each line": CLEAN.replace("\n", ",\n"),
    "separator ends the header": CLEAN.replace("\n", ",\n", 1),
    "separator ends the rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "capitals in the header": as_text([["Body Mass", "LENGTH", "Town", "Kind"], *ROWS]),
    "columns in reverse": as_text([row[::-1] for row in [HEADER, *ROWS]]),
    "decimal commas": edited(1, lambda text: text.replace(".", ",")),
    "european": european(),
    "thousands commas": edited(0, lambda text: f"{int(text):,}"),
    "thousands spaces": edited(0, lambda text: f"{int(text):,}".replace(",", "\u202f")),
    "whole numbers with a point": edited(0, lambda text: f"{text}.0"),
    "exponents": edited(0, lambda text: f"+{int(text):E}"),
    "typographic minus": edited(1, lambda text: text.replace("-", "\N{MINUS SIGN}")),
    "one label in capitals": CLEAN.replace("dog", "DOG.", 1),
    **{
        f"missing as {word}": edited(1, lambda text, word=word: text or word)
        for word in ["NA", "n/a", "NaN", "NULL", "None", "?", "-", "#N/A"]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_arrays(tmp_path, form):
    assert FORMS[form] != CLEAN
    dataset = load(tmp_path, FORMS[form])
    assert_same_examples(dataset, load(tmp_path, CLEAN))
    assert dataset.preprocessing.classes == ["cat", "dog"]


@pytest.mark.parametrize("seed", range(30))
def test_any_cells_come_back_with_their_lines(tmp_path, seed):
    draw = random.Random(seed)
    dialect = {"delimiter": draw.choice(",;\t|"), "quoting": draw.choice([0, 1])}
    text, rows, lines = as_text([["a", "b", "c"]], **dialect), [], []
    for _ in range(30):
        text += draw.choice(["", "", "\n", " \n"])
        rows.append(["x" + "".join(draw.choices('ab,;|\t"\n é', k=4)) + "y" for _ in range(3)])
        lines.append(text.count("\n") + 1)
        text += as_text(rows[-1:], **dialect)
    table = read_table(write(tmp_path, text), "input", ["c"], [])
    columns = [column.cells.to_pylist() for column in table.columns.values()]
    assert [list(row) for row in zip(*columns, strict=True)] == rows
    assert table.lines.tolist() == lines


def with_line(number, line):
    lines = CLEAN.split("\n")
    lines[number - 1] = line
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("content", "subject", "words"),
    [
        (with_line(7, "1000,tall,Aix,cat"), 'table.csv, line 7, column "length"', '"tall"'),
        (with_line(7, "1000,-inf,Aix,cat"), 'table.csv, line 7, column "length"', "infinite"),
        (with_line(7, "1e999,2,Aix,cat"), 'table.csv, line 7, column "body_mass"', "infinite"),
        (with_line(7, '1000,"2,5",Aix,cat'), 'table.csv, line 7, column "length"', "decimal point"),
        (with_line(7, "1000,2,Aix"), "table.csv, line 7", "3 cells, and the header has 4"),
        (with_line(2, "1000,2,Aix,x,cat"), "table.csv, line 2", "5 cells, and the header has 4"),
        (with_line(7, '1000,2,Aix,"cat'), "table.csv, line 7", "quote"),
        (with_line(1, "a,a,town,kind"), "table.csv, line 1", '2 columns are named "a"'),
        (with_line(7, ",".join(HEADER)), "table.csv, line 7", "repeats the header"),
        ("a,kind\n1,x\n2,y\n3,Total\n", 'table.csv, line 4, column "a"', "total of the others"),
        ("a,kind\né,x\n".encode() + b"\xe9,y\n", "table.csv, line 3", "UTF-8"),
        (b"a,kind\n1,x\n2\0,y\n", "table.csv, line 3", "NUL"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "data.path", "cannot be read"),
        (b"PK\x03\x04\x14\x00", "data.path", "Save the table as CSV"),
        ("", "data.path", "empty"),
        (" \n,,\n", "data.path", "empty"),
        ("a,kind\n", "data.path", "no rows"),
        (",".join(map(str, range(table_file.MAX_COLUMNS + 1))), "data.path", "the limit is 10,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_refused_with_its_place(tmp_path, content, subject, words):
    assert words in refusal(tmp_path, content)[subject]


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        ('x,kind\n"1,250",cat\n7,dog\n', 1250, 1.25),
        ("x;kind\n1.250;cat\n7;dog\n", 1.25, 1250),
    ],
)
def test_an_ambiguous_mark_is_not_guessed(tmp_path, content, point, comma):
    assert "data.decimal" in refusal(tmp_path, content, valid=0.0)['table.csv, line 2, column "x"']
    for mark, value in {"point": point, "comma": comma}.items():
        dataset = load(tmp_path, content, decimal=mark, valid=0.0, normalize=False)
        assert dataset.train.arrays[INPUTS][:, 0].tolist() == [value, 7]


def test_a_few_values_with_a_unit_are_categories(tmp_path):
    columns = {"term": ["36 months", "60 months"] * 10, "kind": two_kinds(20)}
    (encoder,) = load(tmp_path, columns).preprocessing.features.encoders
    assert encoder.categories == ["36 months", "60 months"]


def test_a_packed_file_is_not_unpacked_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_BYTES", 100_000)
    packed = gzip.compress(b"a,kind\n" + b"1,x\n" * 3_000_000)
    assert "the limit" in refusal(tmp_path, packed)["data.path"]


def test_messages_carry_no_terminal_codes(tmp_path):
    reasons = refusal(tmp_path, with_line(7, "1000,\x1b[2Jx,Aix,cat"))
    assert "\\u001b[2Jx" in reasons['table.csv, line 7, column "length"']
