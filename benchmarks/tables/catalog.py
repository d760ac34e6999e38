"""The tables of the benchmark, and their splits."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.tables.generated import GENERATED, LABEL

TEST_SHARE = 0.2


@dataclass(frozen=True)
class Table:
    name: str
    label: str
    regression: bool
    file: str | None = None
    """In the folder of public data. None for a generated table."""
    categories: tuple[str, ...] = ()
    """Columns of integers that the peers are told to take as categories. `train` is not."""
    texts: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """What `train` is told besides the files and the label."""


_PUBLIC = (
    Table("adult", "income", False, "adult.csv"),
    Table("banking77", "category", False, "banking77.csv", texts=("text",)),
    Table("diamonds", "price", True, "diamonds.csv"),
    Table("digits", "label", False, "digits.csv"),
    Table(
        "insteval",
        "rating",
        True,
        "insteval-ratings/ratings.csv",
        categories=("student", "lecturer", "dept"),
        keys=("task=regression",),  # five whole numbers could as well be classes
    ),
    Table("penguins", "species", False, "penguins.csv"),
)


def catalog(folder: Path) -> dict[str, Table]:
    """The public tables by name, and then the generated ones."""
    index = folder / "tables" / "index.json"
    listed = [
        Table(
            Path(entry["file"]).stem,
            entry["label"],
            entry["task"] == "regression",
            f"tables/{entry['file']}",
            tuple(entry["integer_coded_categories"]),
        )
        for entry in (json.loads(index.read_text()) if index.exists() else [])
    ]
    public = sorted([*_PUBLIC, *listed], key=lambda table: table.name)
    generated = [Table(name, LABEL, regression) for name, (_, regression) in GENERATED.items()]
    return {table.name: table for table in [*public, *generated]}


def unseen(tables: dict[str, Table]) -> list[str]:
    """Every third table. No default may be tuned on these."""
    return list(tables)[::3]


def read(table: Table, folder: Path, seed: int) -> pd.DataFrame:
    """A public table's cells as they are written, or a generated table drawn anew."""
    if table.file is None:
        return GENERATED[table.name][0](np.random.default_rng(seed))
    return pd.read_csv(folder / table.file, dtype=str, keep_default_na=False)


def write_split(frame: pd.DataFrame, seed: int, most_rows: int, into: Path) -> tuple[Path, Path]:
    """Write a random training file of at most `most_rows` (0 for all), and a test file."""
    frame = frame.iloc[np.random.default_rng(seed).permutation(len(frame))]
    held_out = round(TEST_SHARE * len(frame))
    train, test = into / "train.csv", into / "test.csv"
    frame[held_out:][: most_rows or None].to_csv(train, index=False)
    frame[:held_out].to_csv(test, index=False)
    return train, test
