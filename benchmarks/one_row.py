"""The time to predict one row from Python: python benchmarks/one_row.py TABLE.csv --label NAME

It trains the default model, unless --run names a trained one, and then times each of the table's
first rows alone: as a record, and as a frame. For scale it also times them by the reader of files.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import torch

import trainer
from trainer.data.readers import few_rows

MOST_MS = 2


def milliseconds(predict: Callable[[Any], Any], rows: Sequence[Any]) -> list[float]:
    predict(rows[0])
    times = []
    for row in rows:
        start = time.perf_counter()
        predict(row)
        times.append(1000 * (time.perf_counter() - start))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--label")
    parser.add_argument("--run")
    parser.add_argument("--rows", type=int, default=500)
    arguments, words = parser.parse_known_args()
    frame, rows = pd.read_csv(arguments.table), range(arguments.rows)
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.run:
            trainer.fit(*words, data=frame, label=arguments.label, run_dir=folder)
        run = trainer.load(arguments.run or folder, device="cpu")
    logging.getLogger("trainer").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    records, other = frame[: len(rows)].to_dict("records"), pl.read_csv(arguments.table)
    times = {
        "record": milliseconds(run.predict, records),
        "pandas frame": milliseconds(run.predict, [frame[at : at + 1] for at in rows]),
        "polars frame": milliseconds(run.predict, [other[at : at + 1] for at in rows]),
    }
    few_rows.MOST_ROWS = 0
    times["record, read as a file"] = milliseconds(run.predict, records[:50])
    for name, each in times.items():
        print(f"{name:<24} median {np.median(each):.2f} ms, 99% {np.quantile(each, 0.99):.2f} ms")
    if np.median(times["record"]) > MOST_MS:
        raise SystemExit(f"A record takes more than {MOST_MS} ms.")


if __name__ == "__main__":
    main()
