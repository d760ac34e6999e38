"""Tagged words as people save them all give the same examples, or an error that names the line."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.tasks.tagging.sentences import conll, sentences
from trainer.data import open_rows, prepare
from trainer.data.formats.tables.tagged import holds_tagged_words
from trainer.data.formats.tagged_words import words_of
from trainer.data.sources.grouped import grouped_order
from trainer.errors import InputError
from trainer.schema.data.tagged import TaggedSpec

FOUND = sentences()
TAGS = ["O", "B-LOC", "B-PER", "I-LOC", "I-PER"]
CLEAN = conll(FOUND)
NUMBERED = [(words, list(map(TAGS.index, tags))) for words, tags in FOUND]


def json_lines(found):
    rows = ({"id": at, "tokens": words, "ner_tags": tags} for at, (words, tags) in enumerate(found))
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def table(written, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(
        [("words", "labels"), *((written(words), written(tags)) for words, tags in FOUND)]
    )
    return text.getvalue()


def of_datasets():
    words, tags = zip(*NUMBERED, strict=True)
    stored = {"info": {"features": {"ner_tags": {"feature": {"names": TAGS}}}}}
    rows = pa.table(
        {"tokens": words, "ner_tags": tags}, metadata={"huggingface": json.dumps(stored)}
    )
    parquet.write_table(rows, content := io.BytesIO())
    return content.getvalue()


FILES = {
    "tab_breaks.conll": conll(FOUND, end="\t\n"),
    "spaces.txt": conll(FOUND, "{word} {tag}\n"),
    "aligned.iob": conll(FOUND, "{word:12} {tag} \n", end="\n\n"),
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + conll(FOUND, "{word} NN I-NP {tag}\n"),
    "commented.conll": conll(FOUND, "{word} _ _ {tag}\n", start="# id 7 domain=en\n"),
    "numbered.iob2": conll(FOUND, "{at}\t{word}\t{tag}\t-\tada\n", start="# text = a b\n"),
    "tree.conllu": conll(
        FOUND,
        "{at}\t{word}\t_\t{tag}\tX\t_\t0\troot\t_\t_\n",
        start="# sent_id = 1\n1-2\tdel" + "\t_" * 8 + "\n",
        end="8.1\tgone" + "\t_" * 8 + "\n\n",
    ),
    "tag_first.conll": conll(FOUND, "{tag}\t{word}\t0.9\n"),
    "header.conll": "Word\tTag\n" + CLEAN,
    "spreadsheet.tsv": CLEAN.replace('"', '""""').replace("\n\n", "\n\t\n"),
    "unended.conll": CLEAN.strip(),
    "windows.txt": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "old_mac.txt": CLEAN.replace("\n", "\r").replace("é", "e\u0301"),
    "packed.conll.gz": gzip.compress(CLEAN.encode()),
    "rows.jsonl": json_lines(FOUND),
    "datasets.parquet": of_datasets(),
    "pandas.csv": table(str),
    "numpy.csv": table(lambda items: str(np.array(items))),
    "joined.tsv": table(" ".join, "\t"),
}


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(folder, content, name="a.conll", **keys):
    return prepare(TaggedSpec(path=str(save(folder, name, content)), **keys))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(tmp_path_factory.mktemp("clean"), CLEAN)


def test_each_words_tag_is_on_its_first_token(tmp_path):
    dataset = read(tmp_path, CLEAN, valid=0.0)
    taken = dataset.train.take(slice(None))
    assert dataset.preprocessing.classes == TAGS
    assert ((taken["target"] >= 0) == taken["word_starts"]).all()
    assert [row[row >= 0].tolist() for row in taken["target"]] == [tags for _, tags in NUMBERED]


@pytest.mark.parametrize("name", FILES)
def test_every_form_is_recognized_and_gives_the_same_examples(tmp_path, clean, name):
    own, wanted = read(tmp_path, FILES[name], name).preprocessing, clean.preprocessing
    assert (own.digests, own.classes) == (wanted.digests, wanted.classes)
    assert own.features.tokenizer == wanted.features.tokenizer
    assert holds_tagged_words(tmp_path / name, None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("posts.csv", "tokens,tags\n" + "120,a b\n7,b\n" * 9),
        ("posts.jsonl", '{"tokens": ["a", "b", "c"], "tags": ["x"]}\n' * 9),
        ("play.txt", "ROMEO:\nO Juliet, O\nwhere art thou.\n\n" * 9),
    ],
)
def test_other_files_are_not_taken_for_tagged_words(tmp_path, name, content):
    path = save(tmp_path, name, content)
    assert not holds_tagged_words(path, None) and not holds_tagged_words(path, "tags")


def test_a_frame_is_recognized_by_its_outline(tmp_path):
    for kind, wanted in [(pa.list_(pa.string()), True), (pa.int64(), False)]:
        outline = pa.schema({"tokens": kind, "tags": pa.list_(pa.string())}).empty_table()
        parquet.write_table(outline, tmp_path / "a.parquet")
        assert holds_tagged_words(tmp_path / "a.parquet", None) is wanted


def test_numbers_mark_entities_once_they_have_names(tmp_path, clean):
    plain = read(tmp_path, json_lines(NUMBERED), "a.jsonl")
    assert not plain.preprocessing.label.entities and "data.tag_names" in plain.notices[0]
    named = read(tmp_path, json_lines(NUMBERED), "a.jsonl", tag_names=TAGS).preprocessing
    assert named.digests == clean.preprocessing.digests and named.label.entities == ["LOC", "PER"]


def test_a_held_out_file_may_have_another_format(tmp_path):
    paths = [str(save(tmp_path, name, FILES[name])) for name in ("rows.jsonl", "spaces.txt")]
    for train, valid in (paths, paths[::-1]):
        digests = prepare(TaggedSpec(path=train, valid=valid)).preprocessing.digests
        assert digests["data.path"] == digests["data.valid"]


@pytest.mark.parametrize(
    ("name", "content", "keys", "wanted"),
    [
        ("a.conll", "a\tO\nb\n\n" + CLEAN, {}, "line 2.*1 column, and not 2"),
        ("a.conll", "a O\nNew York B-LOC\n\n" + CLEAN, {}, "line 2.*3 columns"),
        ("a.conll", "\n\na\tO\nb\tPER\n\n" + CLEAN, {}, 'line 3.*"PER" of word 2'),
        ("a.conll", "a\nb\n\nc\nd\n", {}, "needs a column of tags"),
        ("a.conll", "\n\n", {}, "empty"),
        ("a.conll", CLEAN, {"label": "ner"}, "column_1, column_2"),
        ("a.conll", "a\tO\nb\tB-X\n" * 11_000, {"valid": 0.0}, "line 1.*the limit is 65,536"),
        ("a.jsonl", json_lines([FOUND[0], (["a", "b"], ["O"])]), {}, "line 2.*2 words and 1 tag"),
        ("a.jsonl", json_lines([FOUND[0], (["a", None], ["O"] * 2)]), {}, "line 2.*2 is null"),
        ("a.jsonl", json_lines([(["a", "b"], [0, -100])]), {}, 'line 1.*"-100"'),
        ("a.jsonl", json_lines(NUMBERED), {"tag_names": TAGS[:3]}, "end at 2"),
        ("a.conll", CLEAN, {"tag_names": TAGS[:3]}, "not among data.tag_names"),
        ("a.csv", "sentence,word,tag\n" + "1,Ada,B-PER\n1,left,O\n" * 9, {}, "a word in each row"),
        ("a.conll", "1\tAda\n2\tleft\n\n" * 9, {}, "needs a column of tags"),
    ],
    ids=range(14),
)
def test_a_fault_is_refused_with_its_place(tmp_path, name, content, keys, wanted):
    with pytest.raises(InputError, match=f"(?s){wanted}"):
        read(tmp_path, content, name, **keys)


def test_held_out_tags_of_another_kind_are_refused(tmp_path):
    valid = save(tmp_path, "valid.jsonl", json_lines(NUMBERED))
    with pytest.raises(InputError, match="is no tag of training"):
        read(tmp_path, CLEAN, valid=str(valid))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'Ada met "Bo".\nin Oslo\n'),
        ("a.txt", 'Ada\nmet\n"\nBo\n"\n.\n\nin\nOslo\n'),
        ("a.conll", 'Ada O\nmet O\n" O\nBo O\n" O\n. O\n\nin O\nOslo O\n'),
        ("a.csv", 'text\n"Ada met ""Bo""."\nin Oslo\n'),
        ("a.jsonl", '{"tokens": "Ada met \\" Bo \\" ."}\n{"tokens": ["in", "Oslo"]}\n'),
        ("a.conll", '1 Ada\n2 met\n3 "\n4 Bo\n5 "\n6 .\n\n1 in\n2 Oslo\n'),
        ("a.conll", 'B-PER Ada\nO met\nO "\nB-PER Bo\nO "\nO .\n\nO in\nB-LOC Oslo\n'),
    ],
    ids=range(7),
)
def test_words_to_predict_need_no_tags(tmp_path, clean, name, content):
    rows = open_rows(TaggedSpec(), save(tmp_path, name, content), "input", clean.preprocessing, [])
    assert rows.carried["tokens"] == [["Ada", "met", '"', "Bo", '"', "."], ["in", "Oslo"]]


def test_a_row_of_text_among_rows_of_words_is_refused(clean):
    rows = pa.table({"tokens": [["Ada"], None], "text": [None, "Bo left"]})
    with pytest.raises(InputError, match=r"(?s)row 2.*has no tokens"):
        open_rows(TaggedSpec(), rows, "input", clean.preprocessing, [])


def test_each_window_has_its_sentences_weight_and_line(tmp_path):
    rows = [{"tokens": ["a"] * n, "tags": ["N", "V"] * (n // 2), "w": n} for n in (2, 6)]
    content = "\n".join(map(json.dumps, rows))
    train = read(tmp_path, content, "a.jsonl", valid=0.0, weight="w", context=12).train
    taken = train.take(slice(None))
    assert taken["word_starts"].sum(axis=1).tolist() == [2, 3, 3]
    assert (taken["weight"].tolist(), train.origins.tolist()) == ([2, 6, 6], [1, 2, 2])


def test_plain_text_is_cut_around_punctuation():
    text = "(@ada) isn't at x.org/a, नमस्ते... 東京"
    assert "|".join(words_of(text)) == "(|@ada|)|isn't|at|x.org/a|,|नमस्ते|.|.|.|東|京"


def test_an_epoch_has_each_example_once_and_little_padding():
    sizes = np.random.default_rng(0).integers(5, 100, 1000)
    first, second = (grouped_order(sizes, 1, epoch) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(1000)) and (first != second).mean() > 0.9
    longest = sizes[first[:992]].reshape(-1, 32).max(axis=1)
    assert 32 * longest.sum() < 1.1 * sizes.sum() and (np.diff(longest) < 0).sum() > 8
