"""Small corpora, and ways to read a prepared one back."""

import json
import random
from pathlib import Path

import numpy as np

from trainer.data import prepare
from trainer.schema.data import TextSpec
from trainer.signature import INPUTS, TARGET


def texts(count=60, seed=0, letters="abcdé 茶\n"):
    """Different documents of many lengths."""
    draw = random.Random(seed)
    bodies = ("".join(draw.choices(letters, k=draw.randrange(40))) for _ in range(count))
    return [f"{seed}.{at}<{body}>" for at, body in enumerate(bodies)]


def json_lines(documents, column="text"):
    return "".join(json.dumps({column: text}, ensure_ascii=False) + "\n" for text in documents)


def write_shards(folder, documents, shards=3):
    Path(folder).mkdir(exist_ok=True)
    for at, own in enumerate(np.array_split(np.array(documents, object), shards)):
        Path(folder, f"part-{at}.jsonl").write_text(json_lines(own), encoding="utf-8")


def corpus(fitted=None, **keys):
    path = {} if "mix" in keys else {"path": "corpus"}
    return prepare(TextSpec(**path | {"context": 8} | keys), fitted=fitted)


def stream_of(source):
    """The tokens of a split whose windows do not overlap."""
    taken = source.take(slice(None))
    return [int(taken[INPUTS][0, 0]), *taken[TARGET][taken[TARGET] >= 0].tolist()]


def documents_of(dataset, split):
    """The texts of a split under `characters`."""
    alphabet = "\0?" + dataset.preprocessing.features.tokenizer.alphabet
    *whole, rest = "".join(alphabet[t] for t in stream_of(getattr(dataset, split))).split("\0")
    assert rest == ""
    return whole
