"""Writes the made-up data that the stored runs train on.

It has traits that releases may read differently: copies, `NA` as a code, far values, long texts,
zones, durations, 16-bit and transparent pictures.
"""

import csv
import json
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet

from tests.models.text.samples import save_pretrained, write_files

WORDS = ["amber", "birch", "cedar", "dune", "elm", "fern"]

PARTS = """\
import torch


class Waves(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.arange(6.0) * (index % 2 - 0.5) + index % 20 / 8, index % 2


class Net(torch.nn.Sequential):
    def __init__(self, in_features, num_classes, hidden):
        linear = torch.nn.Linear
        super().__init__(linear(in_features, hidden), torch.nn.Tanh(), linear(hidden, num_classes))
"""


def write_inputs(folder):
    random = np.random.default_rng(0)
    _tables(folder, random)
    _typed_table(folder, random)
    _pictures(folder, random)
    x = random.integers(0, 256, (30, 4, 3), dtype=np.uint8)
    np.savez(folder / "arrays.npz", x=np.concatenate([x, x]), y=np.arange(60) % 3)
    write_files(folder)
    with torch.random.fork_rng():
        save_pretrained(folder)
    (folder / "parts.py").write_text(PARTS)
    np.save(folder / "waves.npy", random.normal(size=(5, 6)).astype(np.float32))
    (folder / "key").write_text(bytes(range(32)).hex())


def _write(path, columns):
    with path.open("w", newline="") as file:
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        csv.writer(file, lineterminator="\n").writerows(rows)


def _tables(folder, random, count=60):
    wind = random.normal(size=count).round(2)
    columns = {
        "id": list(range(count)),
        "wind": [-9999 if at % 10 == 0 else "" if at == 7 else x for at, x in enumerate(wind)],
        "region": random.choice(["EU", "NA", "AS", "eu"], count),
        "code": random.choice(["007", "07", "7", "12"], count),
        "member": random.choice(["yes", "no"], count),
        "kind": np.where(wind > 0, "fraud", "ok"),
    }
    _write(folder / "shops.csv", {name: [*cells] * 2 for name, cells in columns.items()})

    start = datetime(2024, 1, 1)
    _write(
        folder / "loads.csv",
        {
            "at": [f"{start + timedelta(hours=31 * at)}+09:00" for at in range(count)],
            "day": [45_000 + at % 30 for at in range(count)],
            "born": [f"{1 + at % 28}.{1 + at % 12}.{1960 + at % 40}" for at in range(count)],
            "load": (wind * 3 + 20).round(2),
        },
    )
    notes = [" ".join(random.choice(WORDS, 5)) for _ in range(count)]
    notes[3] += " elm" * 3000 + " birch"
    _write(
        folder / "notes.csv",
        {
            "note": notes,
            "patient": [f"p{at // 3}" for at in range(count)],
            "tags": [";".join(random.choice(WORDS[:3], 2, replace=False)) for _ in range(count)],
        },
    )


def _typed_table(folder, random, count=40):
    stays = [timedelta(seconds=int(seconds)) for seconds in random.integers(60, 36_000, count)]
    table = {
        "stay": pa.array(stays, pa.duration("us")),
        "at": pa.array(random.integers(17 * 10**8, 18 * 10**8, count), pa.timestamp("s", "+09:00")),
        "weight": random.normal(size=count).astype(np.float32),
        "long": [stay > timedelta(hours=5) for stay in stays],
    }
    parquet.write_table(pa.table(table), folder / "stays.parquet")
    rows = (
        {"user": {"age": 20 + at % 9}, "pair": [at % 3, 0.5], "grade": ["NA", "EU", "AS"][at % 3]}
        for at in range(count)
    )
    (folder / "users.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _pictures(folder, random):
    for name, shade in (("dark", 60), ("light", 160)):
        for kind in ("pictures", "scans"):
            (folder / kind / name).mkdir(parents=True)
        for at in range(8):
            if at % 2 == 0:  # the next one is a copy
                pixels = random.integers(shade, shade + 90, (8, 8, 4), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / "pictures" / name / f"{at}.png")
            scan = pixels[..., 0].astype(np.uint16) * 16
            marked = {"transparency": int(scan[0, 0])} if at == 0 else {}
            Image.fromarray(scan).save(folder / "scans" / name / f"{at}.png", **marked)
