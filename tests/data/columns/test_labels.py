"""Labels that look like missing cells, codes, amounts, tags or sequences."""

import json
import random

import numpy as np
import pytest

from tests.data.tables import assert_same_examples, load, refusal, write
from trainer.data import read_examples
from trainer.schema.data import TableSpec
from trainer.signature import TARGET


def labelled(labels):
    return {"x": list(range(len(labels))), "kind": labels}


def reasons(folder, labels, **options):
    return "\n".join(refusal(folder, labelled(labels), **options).values())


@pytest.mark.parametrize(
    "classes",
    [
        ["AS", "EU", "NA"],
        ["APAC", "EMEA", "NA"],
        ["None", "mild", "severe"],
        ["007", "07", "7"],
        ["007", "07", "12", "7"],
        ["1", "2", "3+"],
        ["10%", "25%", "50%"],
    ],
)
def test_classes_are_kept_as_written_in_training_and_later(tmp_path, classes):
    dataset = load(tmp_path, labelled(classes * 20), valid=0.0)
    assert dataset.preprocessing.classes == classes
    assert dataset.train.arrays[TARGET].tolist() == list(range(len(classes))) * 20
    for at, name in enumerate(classes):
        path = write(tmp_path, labelled([name]), "later.csv")
        later = read_examples(TableSpec(), path, "input", dataset.preprocessing, [])
        assert later.arrays[TARGET].tolist() == [at]


@pytest.mark.parametrize("task", ["auto", "classification"])
@pytest.mark.parametrize("word", ["NA", "null", "NULL", "nan"])
def test_a_common_word_for_missing_is_not_guessed(tmp_path, word, task):
    labels = ["left", "right", word] * 20
    reason = reasons(tmp_path, labels, task=task)
    assert "data.columns.kind=category" in reason and "data.missing" in reason
    kept = load(tmp_path, labelled(labels), task=task, columns={"kind": "category"})
    assert word in kept.preprocessing.classes
    skipped = load(tmp_path, labelled(labels), task=task, missing=[word], valid=0.0)
    assert (skipped.preprocessing.classes, len(skipped.train)) == (["left", "right"], 40)


def test_many_padded_codes_are_classes(tmp_path):
    codes = [f"{7 * at:03}" for at in range(30)]
    assert load(tmp_path, labelled(codes * 3)).preprocessing.classes == codes


@pytest.mark.parametrize("labels", [[0, 1] * 30, [at / 7 - 3 for at in range(60)]])
@pytest.mark.parametrize("code", [-99, -9999, "-999.0"])
def test_a_negative_code_of_nines_is_a_missing_label(tmp_path, labels, code):
    coded, blank = (
        load(tmp_path, labelled([label if at % 7 else gap for at, label in enumerate(labels)]))
        for gap in (code, "")
    )
    assert_same_examples(coded, blank)


def test_a_far_label_is_refused_until_it_is_explained(tmp_path):
    labels = [at / 7 if at % 10 else 9999 for at in range(60)]
    assert "is far from all other labels" in reasons(tmp_path, labels)
    assert len(load(tmp_path, labelled(labels), missing=["9999"], valid=0.0).train) == 54
    assert len(load(tmp_path, labelled(labels), task="regression", valid=0.0).train) == 60


@pytest.mark.parametrize("form", ["${:,}.00", "{}%", "{} kg", "PT{}S"])
def test_a_label_with_a_unit_is_a_number(tmp_path, form):
    amounts = [37 * at for at in range(1, 61)]
    written = load(tmp_path, labelled([form.format(amount) for amount in amounts]))
    assert_same_examples(written, load(tmp_path, labelled(amounts)))


TAGS = ["crack", "dent", "mould", "crack dent", "dent  mould", "crack dent mould"] * 5


def test_tags_may_be_separated_by_spaces(tmp_path):
    spaced = load(tmp_path, labelled(TAGS), task="multilabel")
    assert spaced.preprocessing.classes == ["crack", "dent", "mould"]
    joined = labelled([";".join(tags.split()) for tags in TAGS])
    assert_same_examples(spaced, load(tmp_path, joined, task="multilabel"))
    assert any("set task=multilabel" in n for n in load(tmp_path, labelled(TAGS)).notices)


def test_na_is_a_tag_among_codes(tmp_path):
    dataset = load(tmp_path, labelled(["EU;AS", "NA", "EU"] * 4), task="multilabel", valid=0.0)
    assert dataset.preprocessing.classes == ["AS", "EU", "NA"]
    assert dataset.train.arrays[TARGET][:3].tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("written", [json.dumps, str, " ".join])
@pytest.mark.parametrize("tags", [["O"] * 6 + ["B-PER", "I-PER", "B-LOC"], list("ABCDEFGHIJ")])
def test_a_tag_for_each_token_is_refused(tmp_path, written, tags):
    draw = random.Random(0)
    lengths = [draw.randrange(2, 8) for _ in range(80)]
    words = ["my", "card", ",", "was", "lost", "in", "Rome"]
    table = {
        "tokens": [written(draw.choices(words, k=length)) for length in lengths],
        "kind": [written(draw.sample(tags, length)) for length in lengths],
    }
    assert "set data=tagged" in refusal(tmp_path, table)["data.label"]


@pytest.mark.parametrize("task", ["auto", "multilabel"])
def test_a_list_of_numbers_is_no_set_of_classes(tmp_path, task):
    draw = np.random.default_rng(0)
    flags, amounts = draw.integers(2, size=(40, 5)), draw.normal(size=(40, 3)).round(3)
    for lists, advice in ((flags, "no set of classes"), (amounts, "give each a column")):
        assert advice in reasons(tmp_path, list(map(str, lists.tolist())), task=task)
