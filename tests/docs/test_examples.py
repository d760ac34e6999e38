"""The manual's examples do what it says."""

import csv
import os
import shlex
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.data.masks import write_pairs
from tests.docs.pages import PAGES, TUTORIAL, blocks, files, lines, train_commands
from tests.launcher import TRAIN, train
from tests.models.text import tiny
from tests.support import ROOT, events, rows, summary
from tests.tasks.tagging.sentences import sentences, write_conll
from trainer.config.library import Library
from trainer.config.request import load_request
from trainer.config.stacking import Command, asks_for_sweep
from trainer.sweep.command import plan_points
from trainer.sweep.composing import compose_point

DOCS = ROOT / "docs"
GUIDES = [page for page in PAGES if page != TUTORIAL]
FILES = {name: text for page in GUIDES for name, text in files(page).items()}
RECIPES = [name[len("recipes/") : -len(".yaml")] for name in FILES if name.endswith(".yaml")]
LOGGED = {"own_loss": "worst_recall", "own_objective": "error", "own_task": "coverage"}


def make_clone(home, written):
    """Put into `home` what the examples read of a clone, and the files that a reader writes."""
    shutil.copytree(ROOT / "recipes" / "data", home / "recipes" / "data")
    shutil.copy(ROOT / "README.md", home)
    for name, text in written.items():
        (home / name).write_text(text)


def add_readers_data(home):
    """Make small stand-ins for the files that the guides call yours."""
    random = np.random.default_rng(0)
    np.savez(home / "waves.npz", x=random.normal(size=(40, 8)), y=np.arange(40) % 2)
    for number in range(20):
        (folder := home / "pets" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    write_pairs(home / "cells", 5, [(8, 8)])
    (home / "reviews.csv").write_text("text,mood\na fine film,good\na dull film,bad\n")
    (home / "sts.csv").write_text("sentence1,sentence2,score\na cat,a kitten,4\n")
    tiny.write_lines(home / "chats.jsonl", tiny.conversations())
    tiny.write_lines(home / "pairs.jsonl", tiny.pairs())
    for seed, name in enumerate(("train.conll", "dev.conll")):
        write_conll(home / name, sentences(seed=seed))
    (home / "en-fr.jsonl").write_text('{"en": "Go.", "fr": "Va !"}\n')
    hours = np.datetime64("2024-01-01T00:00") + 60 * np.arange(600)
    loads = (f"{hour},{at % 24 + random.normal():.2f}\n" for at, hour in enumerate(hours))
    (home / "load.csv").write_text("".join(["date,load\n", *loads]))
    (home / "runs" / "sft").mkdir(parents=True)
    chat = yaml.safe_load((ROOT / "recipes" / "chat.yaml").read_text())
    saved = {"data": {"type": "chat"}, "model": {"type": "huggingface", **chat["model"]}}
    (home / "runs" / "sft" / "config.yaml").write_text(yaml.safe_dump(saved))
    (home / "train.key").write_text("ab" * 32)
    (home / ".train-token").write_text("a long secret")


def add_program(home, name, script):
    """Write a shell script, and return a PATH that finds it."""
    (home / "bin").mkdir(exist_ok=True)
    (home / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (home / "bin" / name).chmod(0o755)
    return f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"


def run_script(script, home):
    """Run a block of the manual, and return its output. Only one with `&` or `>` needs a shell."""
    if "&" in script or ">" in script:
        env = {"PATH": add_program(home, "train", f'exec {shlex.join(TRAIN)} "$@"')}
        return train(script, program=["bash", "-ec"], cwd=home, env=env).stdout
    return "".join(
        train(*words, cwd=home, program=None if program == "train" else [program]).stdout
        for program, *words in lines(script)
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    make_clone(home := tmp_path_factory.mktemp("clone"), FILES)
    add_readers_data(home)
    train("+experiment=digits", "steps=2", "run_dir=runs/a", cwd=home)
    train("data.path=README.md", "data=text", "steps=1", "run_dir=runs/text", cwd=home)
    train("data.path=chats.jsonl", "steps=1", "run_dir=runs/chat", cwd=home)
    return home


def test_the_tutorial_runs_as_written(tmp_path):
    make_clone(tmp_path, files(TUTORIAL))
    for script in blocks(TUTORIAL, "sh"):
        run_script(script, tmp_path)
    runs = tmp_path / "runs"
    (resumed,) = events(runs / "killed", "resumed")
    assert 0 < resumed["step"] < summary(runs / "killed")["steps"]
    assert [event["source"] for event in events(runs / "recovered", "recovered")] == ["checkpoint"]
    with (runs / "predictions.csv").open() as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == ["0", "1", "2"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_trains(recipe, home):
    train(f"+experiment={recipe}", "epochs=1", f"run_dir=runs/{recipe}", cwd=home)
    log, *points = (home / "runs" / recipe).rglob("metrics.jsonl")
    assert rows(log)[-1][f"valid/{LOGGED.get(recipe, 'loss')}"] >= 0
    assert bool(points) == ("MULTIRUN" in FILES[f"recipes/{recipe}.yaml"])


def test_the_task_answers(home):
    words = "+experiment=own_task", "run_dir=runs/answering"
    train(*words, "epochs=1", cwd=home)
    printed = train("mode=predict", "trust_code=true", words[1], cwd=home).stdout
    assert printed.splitlines()[0] == "split,index,upper_bound"


def test_the_callbacks_are_called(home):
    words = "+experiment=own_callbacks", "eval_every=1", "run_dir=runs/watched"
    assert "The run has finished" in train(*words, cwd=home).stdout
    assert summary(home / "runs" / "watched")["steps"] == 10


def test_the_exported_graphs_open(home):
    pytest.importorskip("onnxruntime")
    (source,) = (b for b in blocks(DOCS / "interchange.md", "python") if "def open_onnx" in b)
    exec(source, functions := {})
    for name, function in [("a.onnx", "open_onnx"), ("a.pt2", "open_program")]:
        train("mode=export", "run_dir=runs/a", f"output={name}", cwd=home)
        _, preprocessing = functions[function](str(home / name))
        assert len(preprocessing["label"]["classes"]) == 10


def test_no_example_goes_untested():
    """Those of the exports are run above and in tests/export, and the Job is composed below."""
    unnamed = {
        page.name: len(blocks(page, "python") + blocks(page, "yaml")) - len(files(page))
        for page in PAGES
    }
    assert {name: count for name, count in unnamed.items() if count} == {
        "hosts.md": 1,
        "python.md": 2,  # run in tests/api
        "interchange.md": 2,
    }
    modules = [name.removesuffix(".py") for name in FILES if name.endswith(".py")]
    recipes = "".join(FILES[f"recipes/{recipe}.yaml"] for recipe in RECIPES)
    assert [module for module in modules if f" {module}." not in recipes] == []


@pytest.fixture
def compose(home, monkeypatch):
    """A function that checks a command's config, and starts nothing."""
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TRAIN_TOKEN", "a long secret")
    monkeypatch.setenv("PATH", add_program(home, "srun", "exit 1"))

    def compose(words):
        if "-m" not in words and not asks_for_sweep(Command(tuple(words), home)):
            return [load_request(words, home)]
        library = Library(home)
        _, _, points = plan_points([word for word in words if word != "-m"], library)
        return [compose_point(point, library, None).request for point in points]

    return compose


@pytest.mark.parametrize("page", list(filter(train_commands, GUIDES)), ids=lambda page: page.name)
def test_commands_compose(page, compose):
    for words in train_commands(page):
        assert words == ["--help"] or compose(words), words


def test_the_kubernetes_job_composes(compose):
    _, job = yaml.safe_load_all(*blocks(DOCS / "hosts.md", "yaml"))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    words = [word.replace("$(INDEX)", "3") for word in container["command"][1:] + container["args"]]
    (request,) = compose(words)
    assert request.spec.parallel.nodes == job["spec"]["completions"]


@pytest.mark.slow
def test_each_page_opens_with_a_command_that_runs(tmp_path):
    # These need other hosts or the Hub, call make, or never end.
    left_out = {"config", "hosts", "install", "performance", "pretrained", "serving", "tutorial"}
    left_out |= {"seq2seq", "similarity"}
    for page in sorted(DOCS.glob("*.md")):
        if page.stem not in left_out:
            make_clone(home := tmp_path / page.stem, {})
            add_readers_data(home)
            assert run_script(blocks(page, "sh")[0], home), page.name
