"""A model's own defaults hold for each key that nobody sets, on resume as in a new run."""

import json
from importlib.metadata import version

import pytest

from tests.launcher import train
from tests.support import DIGITS, summary
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.launch.preparation import prepare_run
from trainer.rundir.paths import RunDir

TABLE = (f"data.path={DIGITS}", "data.label=label", "device=cpu", "sink.compile=false", "epochs=2")


@pytest.fixture(autouse=True)
def _few_trees(monkeypatch):
    monkeypatch.setattr("trainer.models.tabular.sizes._TREES", 1)


def prepared(home, *words):
    return prepare_run(load_request(words, home))


def begin(home, *words):
    preparation, run = prepared(home, *words, "run_dir=a"), RunDir(home / "a")
    run.path.mkdir()
    preparation.plan.dataset.preprocessing.save(run.preprocessing)
    preparation.request.save(run)


@pytest.mark.parametrize(
    ("first", "then", "fresh"),
    [
        ("optimizer.lr=0.5", "~optimizer.lr", ""),
        ("optimizer.lr=0.5 batch_size=7", "~optimizer.lr ~batch_size", ""),
        ("schedule=step", "~schedule", ""),
        ("schedule=step", "~schedule.type", ""),
        ("", "schedule=step", "schedule=step"),
        ("schedule.warmup=3", "schedule=step", "schedule=step schedule.warmup=3"),
        (
            "schedule=step schedule.gamma=0.1",
            "schedule=exponential",
            "schedule=exponential schedule.gamma=0.1",
        ),
        ("optimizer.lr=0.5", "", "optimizer.lr=0.5"),
    ],
)
def test_a_resume_takes_the_defaults_of_a_new_run(tmp_path, first, then, fresh):
    begin(tmp_path, *TABLE, *first.split())
    resumed = prepared(tmp_path, "run_dir=a", *then.split()).request.spec
    expected = prepared(tmp_path, *TABLE, *fresh.split()).request.spec
    for name in ("optimizer", "schedule", "batch_size"):
        assert getattr(resumed, name) == getattr(expected, name)


def test_keys_that_leave_a_recipe_go_back_to_the_models_defaults(tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text("model: tabular\noptimizer: {lr: 0.5}\nschedule: step")
    expected = prepared(tmp_path, *TABLE).request.spec
    unset = prepared(tmp_path, *TABLE, "+experiment=r.yaml", "~optimizer.lr").request.spec
    assert unset.optimizer == expected.optimizer != load_request(TABLE).spec.optimizer
    begin(tmp_path, *TABLE, "+experiment=r.yaml")
    recipe.write_text("# nothing")
    resumed = prepared(tmp_path, "run_dir=a").request.spec
    assert (resumed.optimizer, resumed.schedule) == (expected.optimizer, expected.schedule)


def test_a_run_dir_is_not_named_after_a_default_that_the_model_replaces(tmp_path):
    with pytest.raises(InputError, match="run_dir: It refers to a key"):
        prepared(tmp_path, *TABLE, "run_dir=r/${optimizer.lr}")


def test_the_plan_counts_the_steps_that_are_left_at_a_new_batch_size(tmp_path):
    train(*TABLE, "model=mlp", "run_dir=a", "batch_size=100", cwd=tmp_path)
    file = tmp_path / "a/launch.json"
    launch = json.loads(file.read_text())
    assert launch["first_version"] == launch["version"] == version("train")
    assert summary(tmp_path / "a")["version"] == version("train")
    file.write_text(json.dumps(launch | {"first_version": "0.1.9", "version": "0.1.9"}))

    printed = train("run_dir=a", "batch_size=500", "epochs=4", cwd=tmp_path).stdout
    assert summary(tmp_path / "a")["steps"] == 2 * 15 + 2 * 3
    assert "length     36 steps, 3 to an epoch" in printed
    launch = json.loads(file.read_text())
    assert (launch["first_version"], launch["version"]) == ("0.1.9", version("train"))


def test_the_command_is_composed_once_and_keeps_what_was_settled(tmp_path, monkeypatch):
    request = load_request([*TABLE, "checkpoint.mirror=copy"], tmp_path)
    monkeypatch.setattr("trainer.config.stacking.parse_arguments", None)
    spec = prepare_run(request.settle({"checkpoint.mirror": None})).plan.spec
    assert (spec.batch_size, spec.checkpoint.mirror) == (128, None)


def test_a_reference_follows_the_models_default_unless_the_default_rests_on_it(tmp_path):
    spec = prepared(tmp_path, *TABLE, "log_every=${batch_size}").plan.spec
    assert spec.log_every.amount == spec.batch_size == 128
    with pytest.raises(InputError, match="model: It refers to a key"):
        prepared(tmp_path, *TABLE, "model.width=${batch_size}")
