"""A run of 0.1.0 resumes on files that a new run reads otherwise.

`format_1.json` has the preprocessing that 0.1.0 itself made of each of these files.
"""

import json
from pathlib import Path

import pytest
from openpyxl import Workbook

from trainer.data import Preprocessing, prepare
from trainer.errors import InputError
from trainer.schema.data import TableSpec

STORED = Path(__file__).with_name("format_1.json")
ROWS = [(at * 37 % 101, "ab"[at % 2]) for at in range(30)]


def merged_cells(folder):
    book = Workbook()
    book.active.append(["town", "x", "y"])
    for at, row in enumerate(ROWS):
        book.active.append([["Oslo", "Rome"][at // 3 % 2], *row])
    for top in range(2, 32, 3):
        book.active.merge_cells(f"A{top}:A{top + 2}")
    book.save(folder / "merged.xlsx")
    return folder / "merged.xlsx", "y"


def header_like_data(folder):
    lines = ["2019,2023,2024", *(f"{x},{x % 7},{at % 2}" for at, (x, _) in enumerate(ROWS))]
    (folder / "years.csv").write_text("\n".join(lines))
    return folder / "years.csv", "2024"


def stray_quotes(folder):
    notes = {4: '"wide', 6: 'tall"'}
    lines = [f"{notes.get(at, 'plain')}\t{x}\t{y}" for at, (x, y) in enumerate(ROWS)]
    (folder / "lines.tsv").write_text("\n".join(["note\tx\ty", *lines]))
    return folder / "lines.tsv", "y"


def partition_folders(folder):
    for at, name in enumerate(["city=oslo", "rest", "_temporary"]):
        (folder / name).mkdir()
        (folder / name / "a.csv").write_text(
            "x,y\n" + "".join(f"{x},{y}\n" for x, y in ROWS[at::3])
        )
    return folder / "*" / "a.csv", "y"


FILES = {f.__name__: f for f in (merged_cells, header_like_data, stray_quotes, partition_folders)}


@pytest.mark.parametrize("name", FILES)
def test_it_keeps_its_examples(tmp_path, name):
    path, label = FILES[name](tmp_path)
    spec, stored = TableSpec(path=str(path), label=label), json.loads(STORED.read_text())[name]
    fitted = Preprocessing.parse(json.dumps(stored), name)
    assert stored["format"] == 1 and len(prepare(spec, fitted=fitted).train) == stored["examples"]
    # An export holds it in the present format.
    assert Preprocessing.parse(fitted.model_dump_json(), name) == fitted
    with pytest.raises(InputError):
        prepare(spec, fitted=Preprocessing.parse(json.dumps(stored | {"format": 2}), name))
