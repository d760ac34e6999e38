"""A whole run, and what uses it."""

import json

import pytest

import trainer
from tests.launcher import train
from tests.serving.conftest import serving
from tests.support import shared, summary
from tests.tasks.seq2seq import tiny
from trainer.errors import InputError

__all__ = ["serving"]
sacrebleu = pytest.importorskip("sacrebleu")
DATA = "data.path=fr.jsonl", "data.label=fr", tiny.PROMPT
HELD_OUT = tiny.sentences(8, seed=5)


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder_decoders):
    home = tmp_path_factory.mktemp("seq2seq")
    tiny.write(home / "fr.jsonl", tiny.sentences())
    tiny.write(home / "valid.jsonl", HELD_OUT)
    words = f"model.name={encoder_decoders}/bart", "data.valid=valid.jsonl", "eval_every=60"
    quick = "steps=60", "optimizer.lr=0.02", "threads=1", "sink.compile=false"
    train(*DATA, *words, *quick, "run_dir=run", cwd=home)
    return home / "run"


def test_the_scores_are_sacrebleus_of_the_predictions(run):
    references = {row["en"]: [] for row in HELD_OUT}
    for row in HELD_OUT:
        references[row["en"]].append(row["fr"])
    answers = [row["prediction"] for row in trainer.load(run).predict(list(references))]
    streams = list(zip(*([*each, None][:2] for each in references.values()), strict=True))
    found, before = summary(run)["metrics"], summary(run)["before_training"]
    assert found["valid/bleu"] == sacrebleu.corpus_bleu(answers, streams).score > 0
    assert found["valid/chrf"] == sacrebleu.corpus_chrf(answers, streams).score
    assert found["valid/chrf"] > before["valid/chrf"] + 10
    sample = json.loads((run / "sample_answers.json").read_text())["samples"][0]
    assert sample["prompt"] == f"to French: {HELD_OUT[0]['en']}" and sample["before"] != answers[0]
    assert sample["after"] == answers[0] and answers[0] in (run / "report.html").read_text()


def test_every_way_to_ask_adds_the_prefix_once(run, command, home, serving):
    text, model = HELD_OUT[-1]["en"], trainer.load(run)
    whole, asked = f"to French: {text}", ("mode=predict", f"run_dir={run}")
    (expected,) = command(*asked, f"prompt='{whole}'", "generate.template=false").splitlines()
    assert command(*asked, f"prompt={text}") == f"{expected}\n"
    (home / "lines.txt").write_text(f"{text}\n")
    assert command(*asked, "input=lines.txt").splitlines()[1] == f"{text},{expected},stop"
    for row in {"en": text}, {"translation": {"en": text}}, {"prompt": text}:
        assert model.predict([row])[0]["prediction"] == expected
    row = pytest.importorskip("pandas").Series(HELD_OUT[-1])
    assert model.predict(row)["prediction"] == expected
    with pytest.raises(InputError, match=r'takes them from data.prompt="to French: \{en\}"'):
        model.predict([{"english": text}])
    with pytest.raises(InputError, match="Its prompt is empty"):
        model.predict([{"en": " "}])
    with serving(run) as server:
        assert server.predict([{"en": text}])[0]["prediction"] == expected
        messages = [{"role": "user", "content": text}]
        _, chat = server.ask("/v1/chat/completions", {"messages": messages})
        assert chat["choices"][0]["message"]["content"] == expected
        _, plain = server.ask("/v1/completions", {"prompt": whole})
        assert plain["choices"][0]["text"] == expected
        assert '"en"' in json.dumps(server.ask("/openapi.json")[1]["paths"]["/predict"])


def test_what_cannot_be_done_is_refused(run, command):
    assert "export.format" in command("mode=export", f"run_dir={run}", "output=a.pt2", status=2)
    sharded = "parallel.workers=2", "parallel.shard=2", "model.name=./t5"
    assert "cannot be divided" in command("mode=check", *DATA, *sharded, status=2)


@pytest.mark.slow
@pytest.mark.usefixtures("real_models")
def test_t5_small_translates_better_after_a_few_steps(tmp_path):
    lines = shared("data/tatoeba-en-fr/train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "fr.jsonl").write_text("".join(lines[:600]))
    prompt = "data.prompt='translate English to French: {en}'"
    words = "data.path=fr.jsonl", "data.label=fr", prompt, "model.name=google-t5/t5-small"
    train(*words, "steps=15", "batch_size=32", "run_dir=run", cwd=tmp_path)
    before, after = (summary(tmp_path / "run")[key] for key in ("before_training", "metrics"))
    assert before["valid/bleu"] > 20 and after["valid/loss"] < before["valid/loss"]
