"""Fine-tunes a classifier of texts: python -m benchmarks.speed.experts.classifier TRAIN TEST

Each batch is padded to its longest text.
"""

import csv
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.speed.experts import fit, ramp, report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS, BATCH, RATE, WARMUP = 1, 16, 3e-4, 20


def read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def main(train: Path, test: Path) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    texts, names = read(train)
    classes = {name: number for number, name in enumerate(sorted(set(names)))}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(classes))

    def logits(chosen: Tensor) -> Tensor:
        batch = tokenizer([texts[row] for row in chosen], padding=True, return_tensors="pt")
        return model(**batch).logits

    labels = torch.tensor([classes[name] for name in names])
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(texts)).split(BATCH)]
    losses = (functional.cross_entropy(logits(rows), labels[rows]) for rows in batches)
    work = fit(model, losses, ramp(len(batches), WARMUP, len(batches) - WARMUP), lr=RATE)
    texts, names = read(test)
    order = torch.tensor([len(text) for text in texts]).argsort()
    with torch.no_grad():
        answers = torch.cat([logits(rows).argmax(1) for rows in order.split(64)])
    labels = torch.tensor([classes[name] for name in names])
    report((answers == labels[order]).float().mean().item(), work)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
