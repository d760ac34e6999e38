"""Made-up sentences with people and places, as CoNLL and as rows."""

import random

NAMES = [["Ada"], ["Bo", "Lind"], ["Kim"], ["Noor", "van", "Dijk"]]
PLACES = [["Oslo"], ["New", "York"], ["Lima"]]
OTHERS = ["met", "in", "the", "left", "saw", ",", "#", '"', "[", "NA", "café"]


def sentences(count=60, seed=0, parts=5):
    """Each is a pair of lists: words and tags."""
    draw, found = random.Random(seed), []
    for _ in range(count):
        words, tags = [], []
        for _ in range(draw.randint(2, parts)):
            kind = draw.choice(["PER", "LOC", "", ""])
            own = draw.choice({"PER": NAMES, "LOC": PLACES, "": [[w] for w in OTHERS]}[kind])
            words += own
            tags += [f"{'I' if at else 'B'}-{kind}" if kind else "O" for at in range(len(own))]
        found.append((words, tags))
    return found


def conll(found, line="{word}\t{tag}\n", start="", end="\n"):
    return "".join(
        start
        + "".join(
            line.format(word=word, tag=tag, at=at)
            for at, (word, tag) in enumerate(zip(*each, strict=True), start=1)
        )
        + end
        for each in found
    )


def write_conll(path, found):
    path.write_text(conll(found))
    return path
