"""From files of documents to windows."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet
from xopen import xopen

from tests.data.corpus.samples import (
    corpus,
    documents_of,
    json_lines,
    stream_of,
    texts,
    write_shards,
)
from trainer.data import read_examples
from trainer.data.corpus import selection
from trainer.data.formats.documents import reading
from trainer.data.readers import documents
from trainer.errors import InputError
from trainer.schema.data import TextSpec
from trainer.signature import INPUTS, TARGET

TEXTS = texts()
LINES = json_lines(TEXTS)
TABLE = pa.table({"id": range(len(TEXTS)), "content": TEXTS})


def zstd(path):
    with xopen(path, "wb", format="zst", threads=0) as file:
        file.write(LINES.encode())


SAVED = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.jsonl.zst": zstd,
    "a.json": lambda path: path.write_text(LINES.replace("\n", "\r\n\r\n"), "utf-8-sig"),
    "utf-16.jsonl": lambda path: path.write_text(LINES.rstrip(), "utf-16"),
    "unnamed": lambda path: path.write_text(LINES, "utf-8"),
    "list.json": lambda path: path.write_text(json.dumps(TABLE.to_pylist(), indent=1)),
    "a.parquet": lambda path: parquet.write_table(TABLE, path, row_group_size=7),
    "codes.parquet": lambda path: parquet.write_table(
        pa.table({"poem": pa.array([None, *TEXTS, " "]).dictionary_encode()}), path
    ),
    "a.csv": lambda path: csv.write_csv(TABLE.select(["content"]), path),
}


@pytest.mark.parametrize("name", SAVED)
def test_documents_give_the_same_run_however_they_were_saved(home, name, request):
    write_shards("corpus", TEXTS)
    expected = corpus().preprocessing
    SAVED[name](home / name)
    request.getfixturevalue("small_pieces")
    assert corpus(path=name).preprocessing == expected


@pytest.mark.parametrize("seed", range(6))
def test_splits_are_whole_documents_in_order_with_copies_on_one_side(
    seed, small_pieces, monkeypatch
):
    draw = random.Random(seed)
    monkeypatch.setattr(selection, "_MOST_COUNTED", 10 if seed % 2 else 100)
    all_texts = [*TEXTS, *draw.choices(TEXTS, k=20), *(f" {t.upper()}" for t in texts(9, 1, "a"))]
    all_texts += texts(9, 1, "a")
    draw.shuffle(all_texts)
    write_shards("corpus", all_texts, draw.randint(1, 5))
    context = draw.randint(1, 50)
    dataset = corpus(path="corpus/*.jsonl", context=context, valid=0.3, test=0.2, split_seed=seed)
    splits = [documents_of(dataset, split) for split in ("train", "valid", "test")]
    assert sorted(text for split in splits for text in split) == sorted(all_texts)
    assert all(split == [text for text in all_texts if text in split] for split in splits)
    different = [{text.strip().lower() for text in split} for split in splits]
    assert sum(map(len, different)) == 69
    if seed % 2 == 0:
        assert [*map(len, different)] == [34, 21, 14]

    starts = np.cumsum([0, *(len(text) + 1 for text in splits[0])])
    for row, (line, file) in enumerate(zip(*dataset.train.locate(slice(None)), strict=True)):
        record = json.loads(Path(file).read_text("utf-8").split("\n")[line - 1])
        assert record["text"] == splits[0][starts.searchsorted(row * context, "right") - 1]


def test_folds_hold_out_each_document_once():
    write_shards("corpus", TEXTS)
    folds = [corpus(folds=3, fold=at) for at in range(3)]
    assert sorted(text for fold in folds for text in documents_of(fold, "valid")) == sorted(TEXTS)
    assert sorted(documents_of(folds[1], "train") + documents_of(folds[1], "valid")) == sorted(
        TEXTS
    )


def test_overlapping_windows_begin_a_stride_apart():
    write_shards("corpus", TEXTS)
    tokens, windows = stream_of(corpus().train), corpus(stride=3).train.take(slice(None))
    for at, (inputs, targets) in enumerate(zip(windows[INPUTS], windows[TARGET], strict=True)):
        real = targets >= 0
        assert [*inputs[real], targets[real][-1]] == tokens[3 * at :][:9]
    assert 3 * at + 9 >= len(tokens)


@pytest.mark.parametrize(("name", "start", "end"), [("gpt2", [], [0]), ("bert", [2], [3])])
def test_a_document_is_framed_as_its_tokenizer_frames_it_and_only_once(
    pretrained, name, start, end
):
    from transformers import AutoTokenizer

    peer = AutoTokenizer.from_pretrained(pretrained / name)
    plain = ["we drink tea", "the tea is good"]
    framed = "".join([*peer.convert_ids_to_tokens(start), "tea", *peer.convert_ids_to_tokens(end)])
    write_shards("corpus", [*plain, framed], 1)
    each = [peer.encode(text, add_special_tokens=False) for text in (*plain, "tea")]
    dataset = corpus(tokenizer=str(pretrained / name), valid=0.0)
    assert stream_of(dataset.train) == [token for own in each for token in (*start, *own, *end)]


def test_each_text_file_of_a_folder_is_a_document(home):
    (home / "corpus" / "more").mkdir(parents=True)
    files = {"README.md": "About", "b10.txt": "ten\r\n", "b9.txt": "nine", "empty.txt": ""}
    files |= {"more/the-test.md": "deep\n", "picture.png": "?"}
    for name, text in files.items():
        (home / "corpus" / name).write_text(text)
    dataset = corpus(valid=0.0)
    assert documents_of(dataset, "train") == ["nine\n", "ten\n", "deep\n"]
    assert dataset.notices[0] == "data.path: left out 2 files: README.md, picture.png."


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.parquet", "<html>Not found</html>", "(?i)a.parquet.*parquet"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 9\n", "LFS"),
        ("state.json", '{"text": "About the files"}', "no file of text"),
    ],
)
def test_what_only_stands_for_the_documents_is_not_trained_on(home, name, content, expected):
    (home / "corpus").mkdir()
    (home / "corpus" / name).write_text(content)
    with pytest.raises(InputError, match=expected):
        corpus(valid=0.0)


@pytest.mark.parametrize("text", ["a line é\n" * 400 + "\nend\n", "茶" * 1500 + "\n"])
def test_a_long_text_is_cut_into_sections_that_lose_nothing(home, small_pieces, monkeypatch, text):
    monkeypatch.setattr(reading, "LONGEST_DOCUMENT_BYTES", 1000)
    monkeypatch.setattr(reading, "_SECTION_BYTES", 100)
    (home / "long.txt").write_text("\ufeff" + text.replace("\n", "\r\n"), "utf-8")
    dataset = corpus(path="lon*.txt", valid=0.0)
    assert documents_of(dataset, "train") == [text]
    (last,) = dataset.train.locate(np.array([len(dataset.train) - 1])).lines
    assert 0 <= text.count("\n") - last < 25


def test_held_out_files_are_used_and_their_copies_are_not_trained_on(home):
    (home / "corpus").mkdir()
    for name, own in {"train": TEXTS[:50], "validation": TEXTS[48:55], "test": TEXTS[55:]}.items():
        (home / "corpus" / f"c4-{name}.00.jsonl").write_text(json_lines(own), "utf-8")
    dataset = corpus()
    assert documents_of(dataset, "train") == TEXTS[:48]
    assert (documents_of(dataset, "valid"), documents_of(dataset, "test")) == (
        TEXTS[48:55],
        TEXTS[55:],
    )
    assert "data.path: left out 2 documents that the held-out data has too." in dataset.notices


def test_the_default_validation_set_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(documents, "USUAL_VALID_TOKENS", 400)
    write_shards("corpus", texts(2000))
    assert 200 < 8 * len(corpus().valid) < 800
    assert len(documents_of(corpus(valid=0.2), "valid")) == 400
    write_shards("books", [text * 300 for text in texts(3)])
    assert 200 < 8 * len(corpus(path="books").valid) < 800


def test_a_mix_draws_by_weight_and_keeps_copies_across_sources_on_one_side(home, monkeypatch):
    monkeypatch.setattr(documents, "USUAL_VALID_TOKENS", 500)
    write_shards("large", texts(400))
    write_shards("small", texts(40))
    mix = {"small": {"path": "small", "weight": 3.0}, "large": {"path": "large"}}
    dataset = corpus(mix=mix)
    for source, rows in (
        (dataset.train, dataset.train.order(0, np.arange(400))),
        (dataset.valid, slice(None)),
    ):
        files = source.locate(rows).files
        assert abs(sum("small" in file for file in files) - 0.75 * len(files)) <= 1

    def texts_in(source):
        places = set(zip(*source.locate(slice(None)), strict=True))
        return {Path(file).read_text("utf-8").split("\n")[line - 1] for line, file in places}

    assert not texts_in(dataset.train) & texts_in(dataset.valid)
    assert corpus(mix=dict(reversed(mix.items()))).preprocessing == dataset.preprocessing


def test_a_resume_takes_the_same_documents_and_no_others():
    write_shards("corpus", TEXTS)
    first = corpus()
    write_shards("moved", TEXTS, 5)
    assert stream_of(corpus(first.preprocessing, path="moved").train) == stream_of(first.train)
    write_shards("corpus", [text.replace("ab", "ba") for text in TEXTS])
    with pytest.raises(InputError, match="the run began with"):
        corpus(first.preprocessing)


def test_a_model_of_running_text_is_scored_on_documents(home):
    fitted = corpus(path="story.txt").preprocessing
    write_shards("corpus", ["we drink", "tea"], 2)
    source = read_examples(TextSpec(), home / "corpus", "input", fitted, [])
    assert fitted.features.decode(stream_of(source)) == "we drink\ntea\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'"bare"', "must be an object"),
        (b'{"txt": "a"}', 'Column "text" is missing'),
        (b'{"text": ["a"]}', "and no text"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "\xff"}', "is not UTF-8"),
        (b"\0\0\0", "NUL"),
    ],
)
def test_a_bad_line_is_refused_with_its_file_and_line(home, small_pieces, line, expected):
    write_shards("corpus", TEXTS)
    (home / "corpus" / "z.jsonl.gz").write_bytes(gzip.compress(LINES.encode() + line + b"\n"))
    with pytest.raises(InputError, match=rf"z\.jsonl\.gz, line 61: .*{expected}"):
        corpus()


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        ({"messages": [], "text": "a"}, {}, "data=chat"),
        ({"text": "a", "label": 1}, {}, "set data.label"),
        ({"review": "a", "mood": "b"}, {}, "data.text=COLUMN"),
        ({"review": "a"}, {"text": "reviw"}, 'Did you mean "review"'),
        ({"text": ""}, {}, "holds no text"),
        ({"text": "same"}, {}, "too few different documents"),
        ({"text": "same"}, {"valid": "a.jsonl"}, "is held out too"),
        ({"text": "a"}, {"group": "site"}, "data.group"),
        ({"text": "a"}, {"path": "reviews.csv"}, "set data.label"),
        ({"text": "a"}, {"path": "*.jsonl"}, "named as held out"),
        ({"text": "a"}, {"path": "*.parquet"}, "none that matches"),
        ({"text": "a"}, {"path": "cut.gz"}, "cannot be read"),
    ],
)
def test_what_is_no_corpus_is_refused(home, record, keys, expected):
    for name in ("a.jsonl", "test.jsonl"):
        (home / name).write_text(3 * (json.dumps(record) + "\n"))
    (home / "cut.gz").write_bytes(gzip.compress(LINES.encode())[:-30])
    with pytest.raises(InputError, match=expected):
        corpus(**{"path": "a.jsonl"} | keys)
