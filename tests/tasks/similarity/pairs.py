"""Made-up pairs of texts, in the words of the tiny pretrained models."""

import csv
import random

from tests.models.text.samples import FILLERS

WORDS = ["good", "bad", *FILLERS]


def texts(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.choice([3, 4, 5, 12]))) for _ in range(count)]


def positive_pairs(count=60, seed=0):
    """The second text is the end of the first. Some first texts come twice."""
    firsts = texts(count, seed)
    firsts[5::10] = firsts[4::10][: len(firsts[5::10])]
    rows = ([first, " ".join(first.split()[1 + at % 2 :])] for at, first in enumerate(firsts))
    return [["anchor", "positive"], *rows]


def scored_pairs(count=60, seed=0):
    """The score is the number of words that the two share."""
    pairs = zip(texts(count, seed), texts(count, seed + 100), strict=True)
    rows = ([a, b, len(set(a.split()) & set(b.split()))] for a, b in pairs)
    return [["sentence1", "sentence2", "score"], *rows]


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path
