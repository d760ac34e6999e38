"""From files to prompts and answers, and to batches."""

import random
from pathlib import Path

import numpy as np
import pytest

from tests.models.text import tiny as chats
from tests.tasks.seq2seq import tiny
from trainer.builder.dataset import dataset_for
from trainer.config.request import load_request
from trainer.data.sources.seq2seq import Seq2SeqSource, buckets_for
from trainer.engine.batch import load
from trainer.errors import InputError

pytestmark = pytest.mark.usefixtures("home")
ROWS = tiny.sentences()


def read(*words, rows=None):
    path = tiny.write(Path("rows.jsonl"), rows or ROWS)
    named = [] if any(word.startswith("model") for word in words) else ["model.name=./t5"]
    return dataset_for(load_request([f"data.path={path}", *named, *words]).spec, None)


def texts(dataset, source):
    (_, prompts), (_, answers) = dataset.preprocessing.features.show(source.take(slice(None)))
    return list(zip(prompts, answers, strict=True))


def test_a_label_of_free_text_makes_it_seq2seq_and_classes_do_not():
    found = read("data.label=fr", rows=[row | {"id": at} for at, row in enumerate(ROWS)])
    assert found.label_kind == "seq2seq"
    assert found.task_reason == 'the model is an encoder-decoder, and "fr" holds free text'
    pairs = texts(found, found.train) + texts(found, found.valid)
    assert sorted(pairs) == sorted((row["en"], row["fr"]) for row in ROWS)
    classes = [{"en": row["en"], "fr": "ab"[at % 2]} for at, row in enumerate(ROWS)]
    assert read("data=text", "data.label=fr", rows=classes).label_kind == "classification"
    assert read("task=seq2seq", "data.label=fr", rows=classes).label_kind == "seq2seq"


def test_every_layout_gives_the_same_examples():
    def digests(*words, make):
        return read(*words, rows=[make(row["en"], row["fr"]) for row in ROWS]).preprocessing.digests

    def nested(en, fr):
        return {"translation": {"en": en, "fr": fr}}

    expected = digests(tiny.PROMPT, "data.response=fr", make=lambda en, fr: {"en": en, "fr": fr})
    assert expected == digests(tiny.PROMPT, "data.label=fr", make=nested)
    assert expected == digests("data.label=fr", make=lambda en, fr: nested(f"to French: {en}", fr))
    assert expected == digests(make=lambda en, fr: {"prompt": f"to French: {en}", "completion": fr})
    assert expected == digests(
        make=lambda en, fr: {"messages": chats.turns(f"to French: {en}", fr)}
    )


def test_the_answers_of_one_prompt_stay_in_one_split():
    found = read("data.label=fr", "data.valid=0.3", "data.test=0.3")
    each = [{p for p, _ in texts(found, split)} for split in (found.train, found.valid, found.test)]
    assert sum(map(len, each)) == len(set.union(*each)) == 40


def test_what_is_skipped_cut_or_unknown_is_counted():
    odd = [("", "a"), ("a", " "), ("b" * 50, "c"), ("d", "e" * 50), ("f </s>", "Ç")]
    rows = [*ROWS, *({"en": en, "fr": fr} for en, fr in odd)]
    whole = "data.valid=0", "steps=1"
    found = read(tiny.PROMPT, "data.label=fr", "data.context=32", *whole, rows=rows)
    told = "\n".join(found.notices)
    assert "Skipped 2 rows with an empty prompt or answer" in told and "rows.jsonl, line 51" in told
    assert "1 of 53 prompts cut to 32 tokens (data.context). The first is at" in told
    assert "1 of 53 answers cut to 31 tokens" in told
    assert "1 of 53 answers with characters that the tokenizer lacks" in told
    arrays = found.train.arrays
    assert ((arrays["inputs"] == 1).sum(axis=1) == 1).all()  # a typed </s> is text
    assert (arrays["target"] == 1).sum() == 52  # a cut answer does not teach to end there


@pytest.mark.parametrize(
    ("words", "more", "message"),
    [
        (["data.label=fr"], {"de": "ein Satz"}, "not clear which column"),
        (["data.label=fr", "data.prompt='to French: '"], {}, '"to French: {en}"'),
        (["data.label=kind"], {"kind": "a"}, "set task=seq2seq"),
        (["data.label=fra"], {}, 'no column "fra"'),
        (["data.label=fr", "data.prompt=fr"], {}, "would be copied"),
        (["data.label=fr", "data.prompt='{en} {fr}'"], {}, "would be copied"),
        (["data.label=all", "data.prompt=en"], {"all": ["a b", "c"]}, "a row of its own"),
        (["data.label=fr", "data.ignore=[en]"], {}, "seq2seq has no use for it"),
        (["data.response=fr", "data.pack=true"], {}, "seq2seq has no use for it"),
        (["data.label=fr", "data.response=fr"], {}, "another name"),
        (["data.label=fr", "data.fold=all"], {}, "mean over folds"),
        ([], {"messages": chats.turns("a", "b", "c", "d")}, "several turns"),
        (["data.label=fr", "task=seq2seq", "model=gpt"], {}, "needs a pretrained encoder-decoder"),
        (["data.response=fr", "data.context=99", "model.name=./bart"], {}, "at most 64 tokens"),
    ],
)
def test_refusals(words, more, message):
    with pytest.raises(InputError, match=message):
        read(*words, rows=[row | more for row in ROWS])


def test_batches_lose_only_padding_and_hold_little():
    draw = random.Random(0)
    sizes = [(5 * (n := draw.randint(2, 20)), n + draw.randint(0, 3)) for _ in range(1300)]
    pairs = [(np.ones(a, np.int32), np.ones(b, np.int32)) for a, b in sizes]
    source = Seq2SeqSource(pairs, buckets_for(pairs), np.arange(len(pairs)), None)
    first, second = source.order(0, np.arange(2600)).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(1300)) and (first != second).any()
    assert (source.order(0, np.arange(1290, 1310)) == [*first[-10:], *second[:10]]).all()
    batches = [load(source, rows, "cpu") for rows in np.split(first, range(32, 1300, 32))]
    for name, real in zip(("inputs", "target"), np.sum(sizes, axis=0), strict=True):
        assert sum(int((batch[name] >= 0).sum()) for batch in batches) == real
        assert sum(batch[name].numel() for batch in batches) < 1.35 * real
