"""Recognizing, reading and splitting pairs of texts."""

import random

import numpy as np
import pytest

from tests.tasks.similarity.pairs import positive_pairs, scored_pairs, write_rows
from trainer.config.request import load_request
from trainer.data import open_rows, prepare
from trainer.data.pair_groups import group_pairs
from trainer.errors import InputError
from trainer.schema.data.text_pairs import TextPairsSpec
from trainer.signature import INPUTS, TARGET

BERT = "model=huggingface model.name=bert"


@pytest.fixture
def read(tmp_path):
    def read(rows, **keys):
        return prepare(TextPairsSpec(path=str(write_rows(tmp_path / "pairs.csv", rows)), **keys))

    return read


def with_column(rows, name, cells):
    return [[*row, cell] for row, cell in zip(rows, [name, *cells * len(rows)], strict=False)]


@pytest.mark.parametrize(
    ("header", "words", "expected"),
    [
        ("sentence1,sentence2,score", BERT, "text_pairs"),
        ("sentence1,sentence2,score", f"{BERT} data.label=score", "text_pairs"),
        ("Anchor,Positive,Negative", "", "text_pairs"),
        ("question,answer,id", "task=similarity", "text_pairs"),
        ("a,b,c", "data.first=a data.second=b", "text_pairs"),
        ("question,answer,id", BERT, "chat"),
        ("query,document,body", "model=gpt", "text"),
        ("query,document,text", "data.context=64", "text"),
        ("query,document,summary", BERT, "table"),
        ("sentence1,sentence2,score", "data.label=score", "table"),
        ("sentence1,sentence2,score", f"{BERT} data.label=score data.text=sentence1", "text"),
        ("sentence1,sentence2,label", f"{BERT} data.label=label data=text", "text"),
        ("sentence1,sentence2,label", f"{BERT} data.label=label", "table"),
        ("premise,hypothesis,label", f"{BERT} data.label=label data.context=64", "text"),
    ],
)
def test_only_pairs_to_embed_are_taken_for_them(tmp_path, header, words, expected):
    (path := tmp_path / "rows.csv").write_text(f"{header}\na cat,a dog,1\n")
    spec = load_request([f"data.path={path}", *words.split()]).spec
    assert spec.data.type == expected


def test_scores_go_from_0_to_1_and_rows_that_lack_a_part_are_skipped(read):
    rows = [["id", "left", "right", "Similarity"], [7, "a b", "b", 1], [8, "c", "a b c", 5]]
    dataset = read([*rows, [9, "", "c", 2], [10, "d", "e", ""], [11, "b", "c", 2]], valid=0.0)
    assert dataset.train.arrays[TARGET].tolist() == [0, 1, 0.25]
    assert dataset.train.origins.tolist() == [2, 3, 6]
    assert dataset.preprocessing.show(dataset.train.take(slice(2))) == [
        ("label", ["1", "5"]),
        ("left", ["a b", "c"]),
        ("right", ["b", "a b c"]),
    ]
    assert '"Similarity" scores the pairs' in dataset.task_reason
    assert sum("skipped 1 " in notice for notice in dataset.notices) == 2


def test_equal_texts_get_one_number(read):
    rows = [["query", "positive", "negative_1"], ["A cat", "tea", "milk"], ["a  cat", "milk", ""]]
    assert read(rows, valid=0.0).train.arrays[TARGET].tolist() == [[0, 1, 2], [0, 2, -1]]


@pytest.mark.parametrize(
    ("rows", "keys", "said"),
    [
        (with_column(positive_pairs(), "same", [0, 1]), {}, "may say which pairs match"),
        (with_column(positive_pairs(), "verdict", ["yes", "no"]), {}, "may say which pairs match"),
        (with_column(positive_pairs(), "score", [1]), {}, "Every training pair has the score 1"),
        (with_column(positive_pairs(), "score", ["high"]), {}, "is not a plain, finite number"),
        (with_column(positive_pairs(), "neg", ['["a", "b"]']), {}, "is a list"),
        (with_column(scored_pairs(), "relevance", [1, 2]), {}, "may be the score. Name one"),
        (scored_pairs(), {"first": "score", "second": "score"}, "data.first names"),
        ([["a", "b", "c"], ["tea", "milk", "rice"]], {}, "Name the two columns of texts"),
        ([["We drink tea", "Tea."], ["Rice is good", "Rice."]], {}, "set data.header=false"),
        (with_column(positive_pairs(), "gap", [1, 2]), {}, 'task=similarity data.label="gap"'),
        ([["anchor", "positive"], ["tea", ""]], {}, "No row has both texts"),
    ],
)
def test_what_could_be_misread_is_refused(read, rows, keys, said):
    with pytest.raises(InputError, match=said):
        read(rows, **keys)


def test_a_held_out_file_with_scores_is_not_taken_for_matches(read, tmp_path):
    test = write_rows(tmp_path / "test.csv", with_column(positive_pairs(9, 1), "score", [0, 5]))
    with pytest.raises(InputError, match="may say which pairs match"):
        read(positive_pairs(), test=str(test))


@pytest.mark.parametrize("seed", range(10))
def test_no_text_is_in_two_splits(read, seed):
    draw = random.Random(seed)
    rows = [[f"q{draw.randrange(400)}", f"d{draw.randrange(400)}"] for _ in range(100)]
    rows += [[second.upper(), first] for first, second in rows[:5]]
    rows = [["anchor", "positive"], *rows * 1, *([f"x{at}", f"y{at}"] for at in range(100))]
    dataset = read(rows, test=0.2, split_seed=seed)
    splits = dataset.train, dataset.valid, dataset.test
    texts = [{text.lower() for line in s.origins for text in rows[line - 1]} for s in splits]
    assert sum(map(len, texts)) == len(set().union(*texts))
    assert [len(split) for split in splits] == pytest.approx([123, 41, 41], abs=4)


def test_where_all_pairs_are_linked_a_pair_and_its_mirror_still_stay_together(read, tmp_path):
    first, second = np.arange(200), np.arange(1, 201)
    groups, notice = group_pairs(np.r_[first, second[:1]], np.r_[second, first[:1]])
    assert groups[0] == groups[1] == groups[200] and len(set(groups)) == 199
    assert "same first text" in notice
    groups, notice = group_pairs(np.r_[first * 0, 1], np.r_[second, 0])
    assert groups[0] == groups[200] and len(set(groups)) == 200 and "either order" in notice

    header, *rows = positive_pairs()
    mirrored = write_rows(tmp_path / "test.csv", [header, rows[0][::-1], ["new", "text"]])
    assert read([header, *rows], valid=0.0, test=str(mirrored)).seen == {"data.test": 1}


def test_a_single_text_takes_the_prefix_of_its_column(read, tmp_path):
    keys = {"first_prefix": "good ", "second_prefix": "bad "}
    fitted = read(positive_pairs(), **keys).preprocessing

    def tokens(*rows):
        path = write_rows(tmp_path / "new.csv", rows)
        return open_rows(TextPairsSpec(), path, "input", fitted, []).take(slice(None))[INPUTS]

    pair = tokens(["positive", "anchor"], ["tea", "we drink"])
    assert fitted.features.show({INPUTS: pair}) == [
        ("anchor", ["good we drink"]),
        ("positive", ["bad tea"]),
    ]
    assert np.array_equal(tokens(["Positive"], ["tea"]), pair[..., 1:])
    with pytest.raises(InputError, match="different prefixes"):
        tokens(["text"], ["tea"])


def test_no_text_to_predict_is_lost_as_a_header_or_in_another_column(read, tmp_path):
    fitted = read(positive_pairs()).preprocessing

    def carried(name, content):
        (path := tmp_path / name).write_text(content)
        return open_rows(TextPairsSpec(), path, "input", fitted, []).carried

    lines = ["tea", 'we drink, "good" tea', "rice"]
    assert carried("a.txt", "\n".join(lines)) == {"text": lines}
    assert carried("a.txt", "anchor,positive\ntea,rice") == {
        "anchor": ["tea"],
        "positive": ["rice"],
    }
    assert carried("a.jsonl", '{"What do you drink?": "tea"}') == {"What do you drink?": ["tea"]}
    with pytest.raises(InputError, match="first row looks like data"):
        carried("a.csv", "we drink tea\nrice is good\n")
    with pytest.raises(InputError, match="has no anchor, as other rows do"):
        carried("a.jsonl", '{"anchor": "tea"}\n{"text": "rice"}\n')
