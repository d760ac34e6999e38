"""The saved config as the base of a later command."""

import random
import shutil

import pytest
import yaml

from trainer.config.changes import Change
from trainer.rundir.paths import RunDir
from trainer.schema.base import Role

RUN = "data.path=t.csv data.label=y run_dir=a"


def changed(request):
    return {change.key: change.new for change in request.changes}


def test_the_command_line_changes_the_saved_config(project):
    first = project.start(f"{RUN} epochs=3 optimizer=sgd ~callbacks.progress callbacks=history")
    again = project.request("run_dir=a")
    assert (again.spec, again.changes, again.name) == (first.spec, [], "t")
    assert project.request("run_dir=a steps=9 optimizer.lr=0.5").changes == [
        Change("epochs", 3, None, Role.NEUTRAL),
        Change("steps", None, 9, Role.NEUTRAL),
        Change("optimizer.lr", 0.01, 0.5, Role.SHAPING),
    ]


@pytest.mark.parametrize(
    "word",
    ["seed=1", "model.width=3", "data.label=x", "optimizer.type=sgd", "data.columns.x=number"],
)
def test_a_change_that_would_falsify_the_state_is_refused_by_key(project, word):
    project.start(RUN)
    assert list(project.problems("run_dir=a", word)) == [f"{word} (command line)"]


def test_another_type_brings_its_own_defaults(project):
    project.start(f"{RUN} schedule=step schedule.warmup=5")
    fresh = project.spec("schedule=exponential schedule.warmup=5")
    assert project.request("run_dir=a schedule=exponential").spec.schedule == fresh.schedule


@pytest.mark.parametrize("line", ["run_dir=a", "+experiment=r run_dir=a"])
def test_only_the_recipes_edits_apply(project, line):
    project.recipe("epochs: 3\nbatch_size: 8\nlog_every: 5\ncallbacks: [history]\nsink: {size: 4}")
    project.start("+experiment=r run_dir=a batch_size=16 sink.size=2")
    assert project.request(line).changes == []
    project.recipe("steps: 50\nbatch_size: 8\noptimizer: {lr: 0.5}")
    assert changed(project.start(line)) == {
        "epochs": None,
        "steps": 50,
        "log_every": "1epochs",
        "optimizer.lr": 0.5,
        "callbacks.history": None,
    }
    project.start(f"{line} optimizer.lr=0.25")
    assert project.request(line).spec.optimizer.lr == 0.25


def test_an_edit_of_a_parent_recipe_is_checked_and_named(project):
    project.recipe("seed: 1", name="base")
    project.recipe("defaults: [base]")
    project.start("+experiment=r run_dir=a")
    project.recipe("seed: 2", name="base")
    assert list(project.problems("run_dir=a")) == ["seed=2 (recipes/base.yaml)"]


def test_a_recipe_that_is_gone_is_not_replaced_by_its_namesake(project):
    recipe = project.recipe("epochs: 2", name="digits")
    project.start("+experiment=digits run_dir=a")
    recipe.unlink()
    assert project.request("run_dir=a").changes == []


def test_resuming_from_another_folder(project):
    project.recipe("epochs: 2")
    project.start("+experiment=r run_dir=a")
    project.recipe("epochs: 4")
    project.home = project.home.parent
    assert changed(project.request("run_dir=project/a")) == {"epochs": 4}


def test_a_project_that_moved(project):
    project.write("start.ckpt", "")
    project.recipe("epochs: 2\nmodel: {init_from: start.ckpt}")
    project.start("+experiment=r run_dir=runs/a")
    project.home = project.home.rename(project.home.with_name("moved"))
    project.recipe("epochs: 4\nmodel: {init_from: start.ckpt}")
    expected = {"epochs": 4, "data.path": f"{project.home}/t.csv"}
    assert changed(project.request("run_dir=runs/a")) == expected
    assert project.request("mode=predict run_dir=runs/a input=t.csv output=p.csv").spec.epochs == 2


def test_a_run_that_moved_alone_keeps_its_data(project):
    project.start(RUN)
    shutil.move(project.home / "a", project.home.parent / "b")
    assert project.request("run_dir=../b").changes == []


def test_an_auto_is_settled_once(project):
    line = f"{RUN} threads=auto task=auto sink.compile=auto"
    project.start(line, settle={"threads": 2, "task.type": "regression", "sink.compile": True})
    request = project.start(line)
    assert (request.spec.threads, request.spec.sink.compile, request.changes) == (2, True, [])
    assert changed(project.request("run_dir=a threads=1")) == {"threads": 1}


def test_placement_is_settled_again_and_a_change_shows(project):
    project.start(f"{RUN} device=cuda")
    request = project.request("run_dir=a")
    assert (request.spec.device, request.changes) == ("auto", [])
    assert request.settle({"device": "cuda"}).changes == []
    assert request.settle({"device": "cpu"}).changes == [
        Change("device", "cuda", "cpu", Role.PLACEMENT)
    ]


def test_a_recipes_placement_holds_at_each_launch(project):
    project.recipe("device: cpu")
    project.start("+experiment=r run_dir=a")
    assert project.request("run_dir=a").spec.device == "cpu"


def test_invocation_keys_are_never_read_from_a_run(project):
    project.start(RUN)
    config = project.home / "a/config.yaml"
    config.write_text(config.read_text() + "mode: export\noutput: x\nrun_dir: b\n")
    spec = project.request("run_dir=a").spec
    assert (spec.mode, spec.output, spec.run_dir) == ("fit", None, f"{project.home}/a")


def test_the_environment_is_not_saved(project, monkeypatch):
    monkeypatch.setenv("WHERE", "hush-hush")
    monkeypatch.setenv("RATE", "0.123")
    project.recipe("data:\n  path: in/${oc.env:WHERE}.csv\n  label: y\n  test: ${data.path}")
    first = project.start("+experiment=r run_dir=a optimizer.lr=${oc.env:RATE}")
    for file in (project.home / "a").iterdir():
        assert "hush" not in file.read_text() and "0.123" not in file.read_text()
    project.home = project.home.parent
    assert project.request("run_dir=project/a").spec == first.spec

    monkeypatch.setenv("RATE", "0.5")
    assert changed(project.request("run_dir=project/a")) == {"optimizer.lr": "${oc.env:RATE}"}
    monkeypatch.delenv("WHERE")
    assert "data.path" in next(iter(project.problems("run_dir=project/a")))
    assert project.request("mode=predict run_dir=project/a input=i output=o").saved is not None


def test_shipped_data_is_saved_by_name(project):
    project.start("+experiment=digits run_dir=a")
    config = yaml.safe_load((project.home / "a/config.yaml").read_text())
    assert config["data"]["path"] == "${shipped:digits.csv}"


def test_any_text_survives_saving(project):
    rng = random.Random(0)
    pieces = [
        *"\\${}'\": #-~é\n\t\x85",
        "${",
        "${seed}",
        "${oc.env:HOME}",
        "null",
        "1e5",
        "no",
        "???",
    ]
    request = project.request(RUN)
    run = RunDir(request.spec.run_dir)
    run.path.mkdir()
    for _ in range(50):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        values = {"data.label": text, "data.ignore": [text], "checkpoint.metadata": {text: text}}
        changed_request = request.settle(values)
        changed_request.save(run)
        assert project.request("run_dir=a").spec == changed_request.spec, repr(text)


def test_a_mode_that_does_not_train_ignores_no_key(project):
    project.start(f"{RUN} epochs=3")
    assert list(project.problems("mode=eval run_dir=a epochs=4")) == ["epochs=4 (command line)"]
    request = project.request(f"{RUN} epochs=3 mode=eval task.metrics=[f1] device=cpu")
    assert request.spec.task.metrics == ["f1"]


@pytest.mark.parametrize(
    ("file", "content"), [("config.yaml", ""), ("config.yaml", "a: 1"), ("launch.json", "{")]
)
def test_a_damaged_run_is_named(project, file, content):
    project.start(RUN)
    project.write(f"a/{file}", content)
    (subject,) = project.problems("run_dir=a")
    assert subject.endswith(file)


def test_reload_sees_the_run_in_a_chosen_directory(project):
    request = project.request("data.path=t.csv data.label=y").at("a")
    project.start(f"{RUN} epochs=7")
    assert (request.saved, request.reload().spec.epochs) == (None, 7)


def test_a_written_recipe_and_a_saved_config_both_repeat_the_run(project):
    line = f"{RUN} optimizer=sgd optimizer.lr=1e-3 ~callbacks.progress callbacks=history"
    request = project.start(line)
    request.settle({"threads": 1}).write_recipe(project.home / "recipes/short.yaml")
    assert yaml.safe_load((project.home / "recipes/short.yaml").read_text()) == {
        "data": {"path": f"{project.home}/t.csv", "label": "y"},
        "model": {"type": "tabular"},
        "optimizer": {"type": "sgd", "lr": 1e-3},
        "callbacks": {"progress": None, "history": {}},
    }
    for recipe in ("short", "a/config.yaml"):
        assert project.request(f"+experiment={recipe}").at("a").spec == request.spec


def test_an_edit_reaches_the_keys_that_refer_to_it(project):
    text = "optimizer: {lr: 0.01, groups: [{match: fc1.*, lr: '${optimizer.lr}'}]}"
    project.recipe(text)
    project.start("+experiment=r run_dir=run")
    assert project.request("run_dir=run").changes == []
    project.recipe(text.replace("0.01", "0.5"))
    assert project.request("run_dir=run").spec.optimizer.groups[0].lr == 0.5


def test_a_copied_project_reads_its_own_recipe(project, tmp_path):
    project.recipe("steps: 3")
    project.start("+experiment=r run_dir=run")
    copy = type(project)(shutil.copytree(project.home, tmp_path / "copy"))
    copy.recipe("steps: 6")
    assert copy.request("run_dir=run").spec.steps == 6
