"""Built-in tasks on made-up labels, their scores on given outputs, and tables to train on."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from trainer.builder.objectives import numeric_metrics
from trainer.schema.task.labelled import AutoTaskSpec
from trainer.signature import TARGET, WEIGHT, DataInfo, Target
from trainer.tasks import build_task
from trainer.tasks.losses import example_losses
from trainer.tasks.scoring import Scores, score_batch, summarize

QUICK = ("threads=1", "device=cpu", "batch_size=16", "fault_tolerance.spares=0")
PARTS = "tests.tasks.parts"


def task_of(kind, classes=(), sizes=(), *, target=None, examples=None, **options):
    """`sizes` counts each class in training. `target` has further fields of the `Target`."""
    fields = {"shape": (len(classes),)} if kind == "multilabel" else {}
    label = Target(kind, classes=classes, counts=sizes, **fields | (target or {}))
    data = DataInfo({}, label, WEIGHT, examples or sum(sizes))
    return build_task(AutoTaskSpec.model_validate(options), data)


def measure(task, outputs, targets, batch_sizes=None, weights=None):
    fields = {TARGET: targets} | ({} if weights is None else {WEIGHT: weights})
    rows = torch.arange(len(targets)).split(batch_sizes or len(targets))
    scores = [score_batch(task, outputs[r], {n: t[r] for n, t in fields.items()}) for r in rows]
    metrics = summarize(task, Scores(torch.cat([each.rows for each in scores]), scores[0].sums))
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    return metrics


def losses(task, outputs, targets):
    """Each example's sum and count."""
    return example_losses(task, outputs, {TARGET: targets})[:2]


def directions(task):
    return {name: task.higher_is_better(name) for name in numeric_metrics(task)}


def write_table(path, rows=120, seed=0):
    """Three inputs, a label of each kind, and weights."""
    chance = np.random.default_rng(seed)
    lines = ["a,b,c,kind,tags,amount,visits,weight"]
    for a, b, c in chance.normal(size=(rows, 3)).round(3):
        kind = ("ant", "bee", "cow")[np.argmax([a, b, c] + chance.normal(size=3) / 2)]
        tags = ";".join(tag for tag, x in zip("xyz", (a, b, 1), strict=True) if x > 0)
        visits, weight = chance.poisson(np.exp(1 + a / 2)), chance.integers(1, 9) / 4
        lines.append(f"{a},{b},{c},{kind},{tags},{a - b + c * c:.3f},{visits},{weight}")
    path.write_text("\n".join(lines) + "\n")


def table_words(label, *kept):
    """The words for `train.csv` and `valid.csv` with this label, and `kept` not ignored."""
    others = {"kind", "tags", "amount", "visits", "weight"} - {label, *kept}
    words = (
        "data.path=train.csv",
        "data.valid=valid.csv",
        f"data.ignore=[{','.join(sorted(others))}]",
    )
    return (*words, f"data.label={label}") if label else words


def read_csv(path):
    with Path(path).open(newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def numbers(cells):
    return np.array(cells, dtype=float)


def weights_of(run_dir):
    return load_file(Path(run_dir, "model.safetensors"))
