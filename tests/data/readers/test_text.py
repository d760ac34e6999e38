"""From files to tokens."""

import codecs
import gzip
import random
from pathlib import Path

import numpy as np
import pytest

from tests.data.tables import content, read_inputs
from tests.models.text.samples import GPT, REVIEWS, STORY, reviews
from trainer.data import Preprocessing, prepare
from trainer.data.columns import tokenizers
from trainer.data.columns.tokenizers import make_tokenizer
from trainer.data.formats import passage
from trainer.errors import InputError
from trainer.schema.data import TextSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, TARGET


def story(fitted=None, **keys):
    return prepare(TextSpec(**{"path": "story.txt", "context": 16} | keys), fitted=fitted)


def table(fitted=None, task="auto", **keys):
    return prepare(
        TextSpec(**{"path": "reviews.csv", "label": "mood"} | keys), LabelRequest(task), fitted
    )


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + STORY.encode(),
        STORY.replace("\n", "\r\n").encode(),
        STORY.replace("\n", "\r\n").encode("utf-16"),
        STORY.encode("utf-16-be"),
        STORY.encode("cp1252"),
        STORY.rstrip().encode(),
        gzip.compress(STORY.encode()),
    ],
    ids=["bom", "crlf", "utf-16", "unmarked", "windows", "no-last-line-end", "gzip"],
)
def test_a_text_gives_the_same_tokens_however_it_was_saved(home, content):
    (home / "saved.txt").write_bytes(content)
    assert story(path="saved.txt").preprocessing == story().preprocessing


@pytest.mark.parametrize("seed", range(20))
def test_each_held_out_token_is_a_target_once_and_in_order(home, seed):
    draw = random.Random(seed)
    text = "abc\n" + "".join(draw.choices("abc\n", k=draw.randrange(20, 200))) + "\n"
    Path("story.txt").write_text(text)
    context = draw.randint(1, 40)
    stride = draw.randint(1, context)
    dataset = story(context=context, stride=stride, valid=0.2, test=0.1)
    decode = dataset.preprocessing.features.decode

    test_start = len(text) - round(0.1 * len(text))
    valid_start = test_start - round(0.2 * len(text))
    for split, part in (
        (dataset.valid, text[valid_start:test_start]),
        (
            dataset.test,
            text[test_start:],
        ),
    ):
        real = split.arrays[TARGET] >= 0
        assert (decode(split.arrays[INPUTS][real]), decode(split.arrays[TARGET][real])) == (
            part[:-1],
            part[1:],
        )
    training = text[:valid_start]
    for at, targets in enumerate(dataset.train.arrays[TARGET]):
        assert decode(targets[targets >= 0]) == training[at * stride + 1 :][:context] != ""
        assert dataset.train.origins[at] == training.count("\n", 0, at * stride) + 1
    assert at * stride + context >= len(training) - 1


def test_overlapping_windows_share_their_memory(home):
    inputs = story(stride=1).train.arrays[INPUTS]
    assert np.shares_memory(inputs[0], inputs[1])


def test_a_character_that_only_the_held_out_text_has_is_unknown(home):
    Path("story.txt").write_text(STORY + "☃\n", encoding="utf-8")
    dataset = story()
    assert "☃" not in dataset.preprocessing.features.tokenizer.alphabet
    assert dataset.notices == ["data.valid has 1 token that the tokenizer does not know."]


def test_a_long_text_is_encoded_in_pieces_that_change_no_token(pretrained, monkeypatch):
    tokenizer = make_tokenizer(TextSpec(tokenizer=str(pretrained / "gpt2")), [])
    (whole,) = tokenizer.encode([STORY])
    monkeypatch.setattr(tokenizers, "_PIECE_CHARACTERS", 11)
    assert np.concatenate([*tokenizer.encode(STORY.splitlines(True))]).tolist() == whole.tolist()
    assert tokenizer.decode(whole.tolist()) == STORY


def test_a_lone_tokenizer_file_gives_what_its_folder_gives(home, pretrained):
    folder, file = (table(tokenizer=str(pretrained / n)) for n in ("bert", "bert/tokenizer.json"))
    assert folder.preprocessing.digests == file.preprocessing.digests


def test_a_special_token_in_a_labelled_text_is_text(pretrained):
    tokenizer = make_tokenizer(TextSpec(tokenizer=str(pretrained / "bert")), [])
    ((tokens, cut),) = tokenizer.encode_each(["good [PAD] tea"], 16)
    assert tokenizer.padding not in tokens and not cut


def test_words_ignore_case_and_part_signs_and_ideographs():
    words = tokenizers.Words.fit(["Tea,  TEA!", "", "喝茶 नमस्ते"])
    assert words.words[0] == "tea"
    assert set(words.words) == {"tea", ",", "!", "喝", "茶", "नमस्ते"}
    encoded = [(row.tolist(), cut) for row, cut in words.encode_each(["tea new tea", ""], 2)]
    assert encoded == [([2, words.unknown], True), ([], False)]


def test_texts_are_padded_to_a_few_buckets_that_lose_no_token(home):
    dataset = table()
    assert dataset.train.buckets == [8, 16]
    assert 'column "review" only' in dataset.notices[0]
    words, rows = dataset.preprocessing.features.tokenizer.words, reviews()
    train = dataset.train
    for tokens, length, line in zip(
        train.arrays[INPUTS], train.lengths, train.origins, strict=True
    ):
        text = rows[line - 2][0].split()
        assert [words[token - 2] for token in tokens[:length] if token] == text
        assert length == (8 if len(text) <= 8 else 16)


def test_new_rows_may_be_reordered_unlabelled_empty_or_too_long(home):
    fitted, notices = table().preprocessing, []
    Path("new.csv").write_text(f"Review;ref\ngood tea;a\n;b\n{'bad ' * 20};c\n")
    inputs, carried = read_inputs(TextSpec(), Path("new.csv"), "input", fitted, notices)
    assert (inputs != 0).sum(axis=1).tolist() == [2, 0, 16]
    assert carried["ref"] == ["a", "b", "c"]
    assert notices == ["input: cut 1 text to 16 tokens.", "input has 1 row with an empty text."]


def test_a_text_can_have_several_classes(home):
    Path("reviews.csv").write_text("review,mood\n" + "good tea,a;b\nbad tea,b\n" * 5)
    dataset = table(task="multilabel", valid=0.0)
    assert dataset.preprocessing.classes == ["a", "b"]
    assert dataset.train.arrays[TARGET][:2].tolist() == [[1, 1], [0, 1]]


def test_held_out_texts_may_have_a_file_of_their_own(home):
    Path("held.csv").write_text("Mood,Review\ngood,good coffee\n,no label\n")
    dataset = table(valid="held.csv")
    good = dataset.preprocessing.features.tokenizer.words.index("good") + 2
    assert (len(dataset.train), dataset.valid.arrays[INPUTS][:, :3].tolist()) == (
        120,
        [[good, 1, 0]],
    )


def test_a_number_can_be_the_label(home):
    dataset = table(label="id", text="review")
    assert dataset.label_kind == "regression"
    assert dataset.train.arrays[TARGET].mean() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("read", "name"), [(story, "story.txt"), (table, "reviews.csv")])
def test_a_resume_takes_the_same_text_and_no_other(home, read, name):
    fitted = Preprocessing.parse(read().preprocessing.model_dump_json(), "saved")
    assert content(read(fitted).train) == content(read().train)
    Path(name).write_bytes(Path(name).read_bytes().replace(b"tea", b"is", 1))
    with pytest.raises(InputError, match=r"data\.path: .* the run began with"):
        read(fitted)


def test_a_text_too_long_for_memory_is_read_as_documents(home, monkeypatch):
    monkeypatch.setattr(passage, "MAX_BYTES", 100)
    dataset = story(valid=0.0)
    inputs = dataset.train.take(slice(None))[INPUTS].ravel().tolist()
    assert dataset.preprocessing.features.documents
    assert dataset.preprocessing.features.decode(inputs) == STORY


def test_a_new_run_begins_its_text_with_the_start_token_and_a_stored_one_does_not(home, pretrained):
    new = story(tokenizer=str(pretrained / "bert"))
    tokenizer = new.preprocessing.features.tokenizer
    assert tokenizer.backend.id_to_token(tokenizer.start) == "[CLS]"
    assert new.train.arrays[INPUTS][0, 0] == new.valid.arrays[INPUTS][0, 0] == tokenizer.start
    stored = new.preprocessing.model_dump(mode="json") | {"digests": {}}
    del stored["features"]["tokenizer"]["start"]
    old = story(Preprocessing.model_validate(stored))
    assert (old.train.arrays[INPUTS][0] == new.train.arrays[TARGET][0]).all()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((*GPT, "data.path=blank.txt"), "holds no text"),
        ((*GPT, "data.valid=0.6", "data.test=0.5"), "no text to train on"),
        ((*GPT, "data.valid=0.0001"), "a language model needs 2"),
        ((*GPT, "data.stride=17"), "would skip some of the text"),
        ((*GPT, "data.split_seed=1"), "holds out the end"),
        ((*GPT, "data.tokenizer=words"), "cannot write text"),
        ((*GPT, "data.tokenizer=chars"), 'Did you mean "characters"?'),
        ((*GPT, "data.tokenizer=./absent"), "There is no folder"),
        ((*GPT, "data.text=review"), "is plain text"),
        ((*GPT, "model.heads=3"), "multiple of heads=3"),
        ((*GPT, "task=classification"), "needs a table"),
        ((*GPT, "task.loss=mse"), "does not suit a language model"),
        ((*GPT, "task.metrics=[perplexty]"), 'Did you mean "perplexity"?'),
        ((*GPT, "prompt=we"), "It is for: predict"),
        ((*GPT, "generate.tokens=200"), "It is for: predict"),
        (("data.path=story.txt", "model=text_classifier"), "needs labelled texts"),
        ((*REVIEWS, "model=gpt"), "gpt is a language model"),
        ((*REVIEWS, "data.stride=2"), "It is for a language model"),
        ((*REVIEWS, "data.text=reviw"), 'Did you mean "review"?'),
        ((*REVIEWS, "data.text=mood"), "It is the label too"),
        ((*REVIEWS, "task=language_model"), "has no label"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(command, words, expected):
    Path("blank.txt").write_text(" \n\n")
    assert expected in command("mode=check", *words, status=2)
