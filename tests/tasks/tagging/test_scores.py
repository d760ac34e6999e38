"""The scores of tags, against seqeval's."""

import random
from collections import Counter

import pytest
import torch

from trainer.data.columns.tags import Tags
from trainer.errors import InputError
from trainer.schema.task.tagging import TaggingSpec
from trainer.signature import INPUTS, TARGET, DataInfo, TokenInputs
from trainer.tasks import build_task
from trainer.tasks.scoring import score_batch, summarize

LENGTH = 12


def tagging(classes, **options):
    label = Tags.of("tags", Counter(classes), [])
    target = label.target(TokenInputs(LENGTH, 1, 0))
    return label, build_task(TaggingSpec(**options), DataInfo({}, target))


def scores(classes, true, predicted):
    """Score sentences whose words lie scattered among further pieces and padding."""
    label, task = tagging(classes)
    targets, guesses = torch.full((2, len(true), LENGTH), -1)
    for row, pair in enumerate(zip(*map(label.number_all, (true, predicted)), strict=True)):
        places = sorted(random.Random(row).sample(range(LENGTH), len(pair[0])))
        targets[row, places], guesses[row, places] = torch.tensor(pair)
    logits = torch.eye(len(label.classes))[guesses]
    return summarize(task, score_batch(task, logits, {INPUTS: targets, TARGET: targets}))


@pytest.mark.filterwarnings("ignore:.*ill-defined")
@pytest.mark.parametrize("prefixes", ["BI", "I", "IE", "BIES"])
def test_entities_are_scored_as_by_seqeval(prefixes):
    """Also for sequences that no scheme allows, and for tags that training lacks."""
    seqeval = pytest.importorskip("seqeval.metrics")
    classes = ["O", *(f"{p}-{kind}" for p in prefixes for kind in ("PER", "creative-work"))]
    for seed in range(40):
        draw = random.Random(seed)
        tags = classes + ["B-PER", "I-NEW", "I-OTHER", "S-NEW"] * (seed % 2)
        true = [draw.choices(tags, k=draw.randint(1, 9)) for _ in range(draw.randint(1, 8))]
        predicted = [
            [t if t in classes and draw.random() < 0.7 else draw.choice(classes) for t in each]
            for each in true
        ]
        own = scores(classes, true, predicted)
        for name in ("entity_f1", "entity_precision", "entity_recall", "accuracy"):
            theirs = getattr(seqeval, f"{name.removeprefix('entity_')}_score")(true, predicted)
            assert own[name] == pytest.approx(theirs, abs=1e-12), (seed, name)


@pytest.mark.parametrize(
    ("true", "predicted"),
    [
        ("U-X B-X L-X O", "U-X B-X I-X L-X"),
        ("S-X B-X M-X E-X", "S-X B-X E-X O"),
        ("B I O B", "B I B I"),
        ("PER PER O O O O O LOC", "PER PER O O O O LOC LOC"),
    ],
)
def test_other_schemes_mark_entities_too(true, predicted):
    """In each, one of two entities is found."""
    true, predicted = true.split(), predicted.split()
    assert scores(true + predicted, [true], [predicted])["entity_f1"] == 0.5


def test_parts_of_speech_mark_no_entities():
    classes = ["N", "V", "O", "S", "-LRB-", "INTJ"]
    found = scores(classes, [["N", "V", "O", "NEW"]], [["N", "N", "O", "S"]])
    assert found.keys() == {"loss", "accuracy"} and found["accuracy"] == 0.5
    with pytest.raises(InputError, match="needs tags that mark entities"):
        tagging(classes, metrics=["entity_f1"])


@pytest.mark.parametrize("key", [{"threshold": 0.4}, {"loss": "mse"}, {"metrics": ["f1"]}])
def test_keys_of_other_tasks_are_refused(key):
    with pytest.raises(InputError, match=f"task.{next(iter(key))}"):
        tagging(["O", "B-X"], **key)
