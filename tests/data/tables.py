"""Small tables for the tests of this folder."""

import csv
import io
import random

import numpy as np
import pytest

from trainer.data import open_rows, prepare
from trainer.errors import InputError
from trainer.schema.data import TableSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, TARGET

HEADER = ["body_mass", "length", "town", "kind"]


def sample_rows(count=40, seed=0):
    draw = random.Random(seed)
    rows = [
        [
            str(draw.randrange(900, 6000)),
            f"{draw.uniform(-20, 60):.2f}",
            draw.choice(["Orléans", "Aix, south", 'The "Hub"']),
            ["cat", "dog"][at % 2],
        ]
        for at in range(count)
    ]
    rows[3][1] = rows[5][2] = ""
    return rows


def as_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def write(folder, content, name="table.csv"):
    """`content` is bytes, text, rows, or a mapping of columns."""
    if isinstance(content, dict):
        content = [list(content), *zip(*content.values(), strict=True)]
    if isinstance(content, list):
        content = as_text(content)
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(folder, content, /, label="kind", task="auto", fitted=None, **options):
    spec = TableSpec(path=str(write(folder, content)), label=label, **options)
    return prepare(spec, LabelRequest(task), fitted)


def refusal(folder, content, **options):
    """The problems, as a mapping from subject to reason, with the folder's name left out."""
    with pytest.raises(InputError) as caught:
        load(folder, content, **options)
    return {p.subject.replace(f"{folder}/", ""): p.reason for p in caught.value.problems}


def two_kinds(count):
    return ["cat", "dog"] * (count // 2)


def assert_same_examples(one, other):
    for name in ("train", "valid"):
        np.testing.assert_array_equal(
            getattr(one, name).arrays[INPUTS], getattr(other, name).arrays[INPUTS]
        )
        np.testing.assert_array_equal(
            getattr(one, name).arrays[TARGET], getattr(other, name).arrays[TARGET]
        )
    assert one.preprocessing.fingerprint == other.preprocessing.fingerprint


def later_inputs(folder, dataset, content, notices=None, **options):
    """What the model of `dataset` is given to predict the rows of `content`."""
    path = write(folder, content, "later.csv")
    notices = [] if notices is None else notices
    return read_inputs(TableSpec(**options), path, "input", dataset.preprocessing, notices)[0]


def later_refusal(folder, dataset, content, **options):
    with pytest.raises(InputError) as caught:
        later_inputs(folder, dataset, content, **options)
    return "\n".join(f"{p.subject}: {p.reason}" for p in caught.value.problems)


def read_inputs(spec, path, key, fitted, notices):
    """All the inputs of the examples to predict, and the carried columns."""
    rows = open_rows(spec, path, key, fitted, notices)
    return rows.take(slice(None))[INPUTS], rows.carried


def content(source):
    """Equal for sources with the same examples."""
    return {name: (each.shape, each.tobytes()) for name, each in source.take(slice(None)).items()}
