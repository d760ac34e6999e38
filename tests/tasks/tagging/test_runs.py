"""A tagger from its file to its answers: built in, and pretrained."""

import json

import pytest
import torch

import trainer
from tests.launcher import train
from tests.models.text import samples
from tests.serving.conftest import serving  # noqa: F401
from tests.support import shared, summary
from tests.tasks.making import read_csv
from tests.tasks.tagging.sentences import conll, sentences, write_conll
from trainer.data.columns.sentences import SentenceFeatures
from trainer.data.columns.word_pieces import load_for_words
from trainer.export.huggingface.tokenizer import write_classifier_tokenizer

QUICK = "threads=1", "device=cpu", "sink.compile=false"
VALID = [*sentences(10, seed=1), *sentences(2, seed=2, parts=60), (["Ada", "Inc"], ["B-ORG", "O"])]
ODD_WORDS = ["good", "\u200b", "bad", "\ufe0f", "[PAD]", "te", "don't", "a b", "<|endoftext|>"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("tagging")
    write_conll(home / "train.conll", sentences(200) + sentences(2, parts=40))
    write_conll(home / "dev.conll", VALID)
    return home


@pytest.fixture(scope="module")
def run(home):
    words = "data.path=train.conll", "data.valid=dev.conll", "data.context=30", "model.width=16"
    done = train(*words, "steps=80", "optimizer.lr=0.02", *QUICK, "run_dir=run", cwd=home)
    assert "tagging (train.conll has a word on each line" in done.stdout
    return home / "run"


@pytest.fixture(scope="module")
def pretrained(home):
    pytest.importorskip("transformers")
    samples.save_pretrained(home)
    return home


def test_the_score_is_that_of_the_predictions_for_whole_sentences(run):
    """Some sentences take several windows, and one has a tag that training lacks."""
    seqeval = pytest.importorskip("seqeval.metrics")
    words, tags = map(list, zip(*VALID, strict=True))
    assert max(map(len, words)) > 30
    predicted = [row["prediction"] for row in trainer.load(run).predict(words)]
    found = summary(run)
    assert found["metrics"]["valid/entity_f1"] == pytest.approx(seqeval.f1_score(tags, predicted))
    assert 0.8 < found["metrics"]["valid/entity_f1"] < 1
    share = sum(each.count("O") for each in tags) / sum(map(len, tags))
    assert found["baseline"]["metrics"]["valid/accuracy"] == pytest.approx(share)
    assert "<td>PER</td>" in (run / "report.html").read_text().replace(' class="text"', "")


def test_predictions_come_by_word_in_each_format(run, command, tmp_path):
    words = [each for each, _ in VALID]
    for name, source in [("a.csv", "held_out=true"), ("a.jsonl", ""), ("a.conll", "")]:
        source = source or f"input={run.parent / 'dev.conll'}"
        command("mode=predict", f"run_dir={run}", source, f"output={tmp_path / name}")
    rows = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [row["tokens"] for row in rows] == words
    assert (tmp_path / "a.conll").read_text() == conll((r["tokens"], r["prediction"]) for r in rows)
    table = read_csv(tmp_path / "a.csv")
    assert list(zip(table["sentence"], table["tokens"], table["prediction"], strict=True)) == [
        (str(number), *pair)
        for number, row in enumerate(rows, start=1)
        for pair in zip(row["tokens"], row["prediction"], strict=True)
    ]


def test_python_and_the_server_take_words_or_texts(run, serving):  # noqa: F811
    model, words = trainer.load(run), ["Ada", "left", "New", "York", ","]
    wanted = model.predict({"tokens": words})
    assert wanted["prediction"] == ["B-PER", "O", "B-LOC", "I-LOC", "O"]
    text = {"text": "Ada left New York,"}
    assert model.predict([text["text"]]) == [text | wanted]
    assert model.predict(["", "Kim"])[0]["prediction"] == []
    with serving(run) as server:
        assert server.predict([{"tokens": words}]) == [wanted]
        assert server.predict([text]) == [text | wanted]
        assert server.ask("/predict", {"rows": [{"sentence": "Ada"}]})[0] == 422
        assert "tokens" in json.dumps(server.ask("/openapi.json")[1])


def test_a_frames_column_and_row_of_words_are_read_as_words(run):
    model, words = trainer.load(run), ["Ada", "left", "New", "York", ","]
    frame = pytest.importorskip("pandas").DataFrame({"id": [7], "tokens": [words]})
    wanted = model.predict({"tokens": words})["prediction"]
    assert model.predict(frame["tokens"])["prediction"].tolist() == [wanted]
    assert model.predict(frame.iloc[0])["prediction"] == wanted


def test_what_a_tagger_cannot_do_is_refused(run, command, monkeypatch):
    monkeypatch.chdir(run.parent)
    assert "mode" in command("mode=explain", "run_dir=run", status=2)
    for word, wanted in [
        ("model=text_classifier", "Use model=tagger"),
        ("task=classification", "set data=tagged"),
        ("data.fold=all", "no mean over folds"),
    ]:
        typed = ["data.label=x"] * word.startswith("task")
        printed = command("mode=check", "data.path=train.conll", word, *typed, status=2)
        assert wanted in " ".join(printed.split())


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_an_exported_tokenizer_gives_every_word_the_same_tokens(pretrained, tmp_path, name):
    from transformers import AutoTokenizer

    tokenizer = load_for_words(str(pretrained / name))
    features = SentenceFeatures(column="tokens", tokenizer=tokenizer, context=99)
    write_classifier_tokenizer(tmp_path, features)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert (exported.pad_token_id, len(exported)) == (tokenizer.padding, tokenizer.size)
    theirs = exported(ODD_WORDS, is_split_into_words=True)
    ((tokens, starts),) = features.windows(ODD_WORDS)
    assert tokens == theirs.input_ids and tokenizer.padding not in tokens
    assert starts == [theirs.word_ids().index(at) for at in range(len(ODD_WORDS))]
    if name == "gpt2":
        assert tokenizer.decode(features.windows(["a", "don't"])[0].tokens) == " a don't"


def test_transformers_alone_gives_the_same_tags(pretrained, command, monkeypatch):
    import transformers

    monkeypatch.chdir(pretrained)
    words = "data.path=train.conll", "data.valid=dev.conll", "model=huggingface", "model.name=bert"
    train(*words, "steps=3", *QUICK, "run_dir=tuned", cwd=pretrained)
    command("mode=export", "run_dir=tuned", "output=folder", "export.format=huggingface")
    tokenizer = transformers.AutoTokenizer.from_pretrained("folder")
    network = transformers.AutoModelForTokenClassification.from_pretrained("folder")
    own, long = trainer.load("tuned").predict([ODD_WORDS, ["good", ""] * 40])
    pieces = tokenizer(ODD_WORDS, is_split_into_words=True, return_tensors="pt")
    starts = [pieces.word_ids().index(at) for at in range(len(ODD_WORDS))]
    with torch.no_grad():
        chances, tags = network(**pieces).logits[0, starts].softmax(dim=-1).max(dim=-1)
    assert own["prediction"] == [network.config.id2label[tag] for tag in tags.tolist()]
    assert own["probability"] == pytest.approx(chances.tolist(), abs=1e-5)
    assert len(long["prediction"]) == 80  # the model reads 32 tokens


@pytest.mark.slow
def test_the_built_in_tagger_learns_on_wnut17(tmp_path):
    folder = shared("data/wnut17")
    paths = f"data.path={folder}/train.conll", f"data.valid={folder}/dev.conll"
    done = train(*paths, "epochs=4", *QUICK, "run_dir=run", cwd=tmp_path)
    assert "3,394 train, 1,009 valid" in done.stdout
    assert summary(tmp_path / "run")["metrics"]["valid/entity_f1"] > 0.05
