"""The fast path for a few rows gives the bits and the notices of a file's path, or leaves them."""

import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.data.tables import write
from trainer.data import open_rows, prepare
from trainer.data.formats.tables.records import as_table
from trainer.data.readers.few_rows import MOST_ROWS, FewRows
from trainer.errors import InputError
from trainer.schema.data import TableSpec
from trainer.signature import INPUTS

ROUNDS = 30
KINDS = {"user": "embedding", "shop": "embedding", "code": "category", "note": "text"}
WORDS = ["the", "red", "fox", "didn't", "run", "home", "über", "42", "fast!", "No,", "a_b"]
GAPS = [None, float("nan"), np.float32("nan"), "", " ", "?", "NA", "null", "none", "-"]
ODD = [
    *(0, -0.0, 7, 2**70, 1e-7, 1e10, 1e300, float("inf"), True, np.int8(3), np.float32(0.1)),
    *(-9999, -9999.0, "-1.0", Decimal("1.50"), "1,5", "1.234", "1,234.5", " 12 ", "+3", "1e3"),
    *("12.0", "007", "٣", "\N{NO-BREAK SPACE}oslo", "OSLO.", "Orle\u0301ans", "a\nb", "\x1cx", "y"),
    *("2024-02-30", "03/04/2024", "2024-03-04T25:00", "2024-03-04 10:00Z", "0000-01-01", "$5"),
    *(date(2024, 3, 4), timedelta(hours=2), b"oslo", {"a": 1}, [], [1, None, 3], [1e39, 0, 0]),
    *("[1, 2]", "[1,2,-0]", np.arange(3.0), "It\u2019s RED", "\ud800"),
]


def moment(draw):
    return datetime(2023, 1, 1) + timedelta(seconds=draw.randrange(10**8) / 2)


def record(draw):
    zone = timezone(timedelta(minutes=draw.choice([0, 330, -480])))
    return {
        "age": draw.randrange(18, 90),
        "gain": draw.choice([0.0, 0.5, 99999.0, round(draw.expovariate(0.01), 3)]),
        "coded": draw.choice([-9999, *[draw.uniform(0, 5)] * 5]),
        "gappy": draw.choice([None, draw.gauss(0, 1)]),
        "price": f"${draw.randrange(900)}",
        "town": draw.choice(["oslo", "Orléans", " Aix ", None]),
        "code": draw.choice([1, 2, 12, "NA"]),
        "member": draw.choice([True, False]),
        "day": moment(draw).date(),
        "at": moment(draw),
        "zoned": moment(draw).replace(tzinfo=UTC).astimezone(zone).isoformat(),
        "wait": f"0{draw.randrange(9)}:{draw.randrange(10, 60)}:00",
        "user": draw.randrange(60),
        "shop": draw.choice(["a.b", "c d", "é", None, f"s{draw.randrange(50)}"]),
        "place": [draw.gauss(0, 1), draw.random(), float(draw.randrange(5))],
        "note": " ".join(draw.choices(WORDS, k=5)),
        "id": draw.randrange(10**9),
        "y": draw.choice("ab"),
    }


def fitted_to(folder, **options):
    draw = random.Random(0)
    rows = [record(draw) for _ in range(200)]
    cells = [["" if value is None else str(value) for value in row.values()] for row in rows]
    if options.pop("commas", False):
        cells = [
            [c.replace(".", ",") if 1 <= at <= 3 else c for at, c in enumerate(r)] for r in cells
        ]
    path = write(folder, [list(rows[0]), *cells])
    spec = TableSpec(path=str(path), label="y", columns=KINDS, **options)
    return spec, prepare(spec).preprocessing


def outcome(read):
    notices = []
    if (rows := read(notices)) is None:
        return None
    return rows.take(slice(None))[INPUTS].tobytes(), rows.carried, notices


@pytest.mark.parametrize(
    "options", [{}, {"commas": True}, {"missing": ["-1", "7", "oslo"], "normalize": False}], ids=str
)
def test_fuzzed_rows_are_encoded_as_in_a_file(tmp_path, options):
    spec, fitted = fitted_to(tmp_path, **options)
    kinds = {encoder.type for encoder in fitted.features.encoders}
    assert kinds == {"number", "category", "boolean", "date", "embedding", "vector", "words"}
    few, draw, taken, remarked = FewRows(spec, fitted), random.Random(1), 0, 0
    for _ in range(ROUNDS):
        rows = [record(draw) for _ in range(draw.choice([1, 1, 2, MOST_ROWS]))]
        for _ in range(draw.randrange(4)):
            row, name = draw.choice(rows), draw.choice(list(rows[0]))
            row[name] = draw.choice([draw.choice(GAPS), draw.choice(ODD), str(row[name])])
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        if (found := outcome(lambda notices, c=columns: few.open_rows(c, notices))) is not None:
            table = as_table(columns)
            expected = outcome(lambda n, t=table: open_rows(spec, t, "input", fitted, n))
            assert found == expected, columns
            taken, remarked = taken + 1, remarked + bool(found[2])
    assert taken > ROUNDS / 2 and 0 < remarked < taken


def test_each_odd_cell_is_encoded_as_in_a_file(tmp_path):
    spec, whole = fitted_to(tmp_path)
    taken = 0
    for encoder in whole.features.encoders:
        features = whole.features.model_copy(update={"encoders": [encoder]})
        few = FewRows(spec, fitted := whole.model_copy(update={"features": features}))
        for value in [*GAPS, *ODD]:
            columns = {encoder.column: [value]}
            if (found := outcome(lambda n, f=few, c=columns: f.open_rows(c, n))) is not None:
                table, taken = as_table(columns), taken + 1
                expected = outcome(lambda n, t=table, f=fitted: open_rows(spec, t, "input", f, n))
                assert found == expected, columns
    assert taken > 400


def test_names_are_matched_as_in_a_file(tmp_path):
    spec, fitted = fitted_to(tmp_path)
    few, row = FewRows(spec, fitted), record(random.Random(2))
    spaced = few.open_rows({f" {name}": [value] for name, value in row.items()}, [])
    assert spaced.carried == {"id": [str(row["id"])]}
    assert few.open_rows({name.upper(): [value] for name, value in row.items()}, []) is None
    assert few.open_rows({"age": [3]}, []) is None


def test_values_of_several_types_keep_their_own_meanings():
    table = as_table(
        {
            "when": [date(2024, 1, 2), datetime(2024, 1, 2, 3, 4)],
            "flag": [1.5, True],
            "size": [1.125, " ?"],
            "gap": [float("nan"), "a"],
        }
    )
    assert table.to_pydict() == {
        "when": ["2024-01-02", "2024-01-02 03:04:00.000000"],
        "flag": ["1.5", "true"],
        "size": [1.125, None],
        "gap": [None, "a"],
    }
    assert table["size"].type == pa.float64()
    with pytest.raises(InputError, match='row 2, column "a": This object'):
        as_table({"a": [1, object()]})
