"""Hooks and monitors under `mode=eval`."""

import json
import re

import pytest

HOOKS = """
import json

def note(moment):
    with open("moments.jsonl", "a") as file:
        seen = [moment.event, moment.metrics, moment.run_dir.name, moment.model.training]
        print(json.dumps(seen), file=file)

def stop(moment):
    moment.request_stop()

def fail(moment):
    raise ValueError("no luck")
"""
EVAL = "mode=eval run_dir=run"


@pytest.fixture(autouse=True)
def hooks(home):
    (home / "eval_hooks.py").write_text(HOOKS)


def test_hooks_see_the_begin_and_the_metrics_and_monitors_print(command, home):
    named = " ".join(f"callbacks.hooks.on_eval_{end}=eval_hooks.note" for end in ("begin", "end"))
    monitors = "callbacks.time_monitor={} callbacks.loss_monitor={}"
    printed = command(f"{EVAL} {named} {monitors} input=new.csv output=scores.json")
    scores = json.loads((home / "scores.json").read_text())
    moments = list(map(json.loads, (home / "moments.jsonl").read_text().splitlines()))
    assert moments == [["on_eval_begin", {}, "run", False], ["on_eval_end", scores, "run", False]]
    assert re.search(r"input  60 examples in [\d.]+ s  [\d.]+ ms an example", printed)
    assert re.search(r"^input/loss [\d.]+  input/accuracy", printed, re.MULTILINE)


def test_the_saved_runs_own_are_left_alone(command, home):
    config = home / "run/config.yaml"
    own = "callbacks:\n  hooks: {on_eval_end: eval_hooks.fail}\n  time_monitor: {}\n"
    config.write_text(config.read_text().replace("callbacks:\n", own))
    assert own in config.read_text()
    assert "ms an example" not in command(EVAL)
    assert "no luck" in command(f"{EVAL} callbacks.hooks.on_eval_end=eval_hooks.fail", status=1)


@pytest.mark.parametrize(
    ("word", "status", "said"),
    [
        ("hooks.on_eval_begin=eval_hooks.stop", 1, "nothing was scored"),
        ("hooks.on_eval_end=eval_hooks.absent", 2, "callbacks.hooks.on_eval_end"),
        ("hooks.on_train_end=eval_hooks.note", 2, "It is for training"),
        ("time_monitor.every=5", 2, "It is for training"),
        ("history={}", 2, "would ignore this"),
    ],
)
def test_what_ends_the_command(command, word, status, said):
    assert said in command(f"{EVAL} callbacks.{word}", status)
