"""Real runs on text: stopping and resuming them, and using what they leave."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.launcher import fit
from tests.models.text import samples
from tests.models.text.samples import GPT, REVIEWS
from tests.support import summary, weights
from trainer.inference.console import for_terminal
from trainer.signature import INPUTS, TARGET

RUNS = {
    "gpt": (*GPT, "data.stride=1", "model.dropout=0.05", "optimizer.lr=0.02", "schedule.warmup=0"),
    "classifier": (*REVIEWS, "model.width=8", "batch_size=6", "optimizer.lr=0.02"),
}
STEPS = 120


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    samples.write_files(folder)
    for name, words in RUNS.items():
        fit(folder / name, *words, f"steps={STEPS}", "eval_every=60", "device=cpu")
    return folder


@pytest.fixture
def runs(finished, home):
    """Moved copies of the finished runs."""
    for name in RUNS:
        shutil.copytree(finished / name, home / name)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_is_stopped_and_resumed_ends_with_the_same_bits(finished, home, name):
    fit(home / "run", *RUNS[name], "steps=37", "eval_every=60", "device=cpu")
    fit(home / "run", f"steps={STEPS}")
    assert weights(home / "run") == weights(finished / name)


def test_buckets_give_the_same_bits_on_one_worker_and_on_two(home):
    words = (*RUNS["classifier"], "steps=20", "micro_batch_size=3", "parallel=reproducible")
    for workers in (1, 2):
        fit(home / f"on-{workers}", *words, f"parallel.workers={workers}", "device=cpu")
    assert weights(home / "on-1") == weights(home / "on-2")
    assert summary(home / "on-1")["metrics"] == summary(home / "on-2")["metrics"]


def test_a_fine_tune_resumes_and_predicts_without_the_pretrained_files(home, pretrained, command):
    shutil.copytree(pretrained / "gpt2", "base")
    words = ("data.path=story.txt", "data.context=16", "model.name=base", "model.lora.dropout=0.1")
    undisturbed = samples.trained(*words, steps=8)[0].current
    fit(home / "run", *words, "steps=3", "device=cpu", "schedule.warmup=0")  # as in `trained`
    shutil.rmtree("base")
    fit(home / "run", "steps=8")
    result = weights(home / "run")
    assert result == {name: undisturbed[name].numpy().tobytes() for name in result}
    assert undisturbed.keys() - result.keys() == {"transformer.wte.weight"}  # tied to the head
    Path("story.txt").unlink()
    printed = command("mode=predict", "run_dir=run", "prompt=we drink", "generate.tokens=20")
    assert printed.startswith("we drink") and len(printed) > 12


def test_a_language_model_continues_a_prompt_past_its_context(runs, command):
    greedy = ("mode=predict", "run_dir=gpt", "generate.temperature=0", "generate.tokens=27")
    expected = "we drink tea,\nthe café is open.\nwe drink\n"
    assert command(*greedy, "prompt=we drink tea,") == expected
    Path("prompt.txt").write_bytes("we drink tea,\r\n".encode("utf-16"))
    command(*greedy, "input=prompt.txt", "output=more.txt")
    assert Path("more.txt").read_text(encoding="utf-8") == expected


def test_sampling_follows_its_seed_and_writes_only_known_characters(runs, command):
    def sample(*words):
        return command("mode=predict", "run_dir=gpt", "prompt=we", "generate.tokens=60", *words)

    hot = "generate.temperature=50"
    assert sample(hot) == sample(hot) != sample(hot, "generate.seed=1")
    assert set(sample(hot)) <= set(samples.STORY)
    assert sample(hot, "generate.top_k=1") == sample("generate.temperature=0")


def test_generated_text_cannot_steer_a_terminal():
    assert for_terminal("a\x1b[2J\n\tb") == "a\\u001b[2J\n\tb"


def test_a_classifier_predicts_beside_each_text(runs, command):
    Path("new.csv").write_text("review\nthe tea is GOOD\nwe drink bad tea\n")
    printed = command("mode=predict", "run_dir=classifier", "input=new.csv")
    found = [(row["review"], row["prediction"]) for row in csv.DictReader(io.StringIO(printed))]
    assert found == [("the tea is GOOD", "good"), ("we drink bad tea", "bad")]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("run_dir=gpt",), "or prompt=TEXT"),
        (("run_dir=gpt", "prompt=we", "input=story.txt"), "Give one of the two"),
        (("run_dir=gpt", "input=story.txt", "output=story.txt"), "the file that input names"),
        (("run_dir=classifier", "prompt=we"), "It is for a language model"),
        (("run_dir=classifier", "input=reviews.csv", "generate.seed=0"), "for a language model"),
    ],
)
def test_a_prediction_that_makes_no_sense_is_refused(runs, command, words, expected):
    assert expected in command("mode=predict", *words, status=2)


@pytest.mark.parametrize("name", RUNS)
def test_eval_repeats_the_runs_own_score(runs, command, name):
    command("mode=eval", f"run_dir={name}", "output=scores.json")
    assert json.loads(Path("scores.json").read_text()) == summary(Path(name))["metrics"]


def test_an_onnx_file_alone_generates_the_same_text(runs, command):
    words = ("mode=predict", "prompt=we", "generate.tokens=20", "generate.temperature=0")
    command("mode=export", "run_dir=gpt", "output=model.onnx")
    assert command(*words, "weights=model.onnx") == command(*words, "run_dir=gpt")


def test_an_exported_classifier_takes_any_number_of_texts(runs, command):
    command("mode=export", "run_dir=classifier", "output=model.pt2")
    split = samples.plan_of(*RUNS["classifier"]).dataset.valid
    logits = torch.export.load("model.pt2").module()(torch.tensor(split.arrays[INPUTS]))
    assert logits.argmax(dim=1).tolist() == split.arrays[TARGET].tolist()
