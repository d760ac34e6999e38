"""Recipes, groups, YAML and references."""

import time

import pytest

from tests.support import DIGITS, ROOT
from trainer.config.library import GROUPS, Library
from trainer.schema import shape


def test_the_shipped_recipe_finds_its_data(project):
    request = project.request("+experiment=digits")
    assert (request.name, request.spec.data.path) == ("digits", str(DIGITS))


@pytest.mark.parametrize("pattern", ["sales/*.csv", "sales/**/part-?.csv", "sales/*/a/t.csv"])
def test_a_run_on_a_pattern_is_named_after_its_folder(project, pattern):
    assert project.request("data.label=y", f"data.path={pattern}").name == "sales"


def test_each_type_and_callback_is_an_option():
    for group in GROUPS:
        node = shape.ROOT.child(group)
        for name in node.switches if node.is_switch_map else node.types.keys() - {"custom"}:
            assert name in Library(ROOT).options(group)


def test_each_shipped_option_composes(project):
    required = {
        "huggingface": "model.name=x",
        "sequential": "model.layers=[relu]",
        "lr_function": "callbacks.lr_function.function=mine.rate",
        "lr_milestones": "callbacks.lr_milestones.at=[3]",
        "evaluate_at": "callbacks.evaluate_at.steps=[3]",
        "hooks": "callbacks.hooks.on_train_end=mine.hook",
    }
    for file in (file for group in GROUPS for file in (ROOT / "conf" / group).glob("*.yaml")):
        group, name = file.parent.name, file.stem
        data = "data.path=t.csv" if group == "data" else "data.path=t.csv data.label=y"
        needs = required.get(name, "")
        spec = project.request(f"{data} epochs=1 micro_batch_size=8 {group}={name} {needs}").spec
        assert getattr(getattr(spec, group), "type", name) == name


def test_the_users_files_come_first(project):
    project.recipe("seed: 7", name="digits")
    project.write("conf/optimizer/sgd.yaml", "type: sgd\nmomentum: 0.5")
    project.write("conf/model/wide.yaml", "defaults: [mlp]\nhidden: [999]")
    spec = project.request("+experiment=digits optimizer=sgd model=wide").spec
    assert (spec.seed, spec.optimizer.momentum, spec.model.hidden) == (7, 0.5, [999])


def test_a_recipe_by_its_path(project):
    project.write("else where/mine.v2.yaml", "defaults: [digits]\nseed: 3")
    request = project.request("'+experiment=else where/mine.v2.yaml'")
    assert (request.name, request.spec.seed, request.spec.epochs) == ("mine.v2", 3, 40)


def test_inheritance_and_group_overrides(project):
    project.recipe("epochs: 9\nseed: 4\nschedule: {type: step, gamma: 0.5, warmup: 3}", name="base")
    project.recipe(
        "defaults:\n  - base\n  - _self_\n  - override /schedule: cosine\n"
        "  - override /callbacks: [history, loss_monitor]\nsteps: 5\nschedule: {final_factor: 0.1}"
    )
    request = project.request("+experiment=r")
    spec = request.spec
    assert (spec.seed, spec.epochs, spec.steps) == (4, None, 5)
    assert spec.schedule.model_dump() == {"type": "cosine", "warmup": 3, "final_factor": 0.1}
    assert spec.callbacks.history is not None and spec.callbacks.loss_monitor is not None
    assert request.notices == ["schedule=cosine drops schedule.gamma (recipes/base.yaml)"]


@pytest.mark.parametrize("switch", ["optimizer=adam", "optimizer.type=adam", "+optimizer=adam"])
def test_a_switch_wins_over_the_recipe_and_drops_what_the_type_lacks(project, switch):
    project.recipe("optimizer: {type: sgd, lr: 0.5, momentum: 0.9}")
    request = project.request(f"optimizer.eps=0.25 {switch} +experiment=r")
    optimizer = request.spec.optimizer
    assert (optimizer.type, optimizer.lr, optimizer.eps) == ("adam", 0.5, 0.25)
    assert request.notices == ["optimizer=adam drops optimizer.momentum (recipes/r.yaml)"]


def test_a_switch_hides_no_typo(project):
    project.recipe("optimizer: {type: sgd, momentun: 0.9}")
    assert list(project.problems("+experiment=r optimizer=adam")) == [
        "optimizer.momentun (recipes/r.yaml)"
    ]


def test_shorthands(project):
    project.recipe("optimizer: sgd\ntask: regression\nprecision: fp32\ncallbacks:\n  history:\n")
    spec = project.request("+experiment=r").spec
    assert (spec.optimizer.type, spec.task.type) == ("sgd", "regression")
    assert spec.callbacks.history is not None


@pytest.mark.parametrize("label", ["no", "2020", "1_0", "3:50:00", "2020-01-01", "0x1F", ".inf"])
def test_yaml_text_arrives_as_written(project, label):
    project.recipe(f"data:\n  path: t.csv\n  label: {label}\n  ignore:\n    - {label}\n")
    data = project.request("+experiment=r").spec.data
    assert (data.label, data.ignore) == (label, [label])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["yaml", "yml"])
def test_files_from_other_editors(project, encoding, suffix):
    text = "# @package _global_\r\ndata:\r\n  path: t.csv\r\n  label: espèce\r\n"
    project.write(f"recipes/r.{suffix}", text.encode(encoding))
    assert project.request("+experiment=r").spec.data.label == "espèce"


def test_a_recipe_may_end_in_capitals(project):
    project.write("Mine.YAML", "seed: 7")
    assert project.spec("+experiment=Mine.YAML").seed == 7


def test_quotes_make_text_only_where_text_will_do(project):
    project.recipe(
        'epochs: "60"\nmodel: {hidden: ["8"]}\noptimizer: {lr: "1e-3"}\nsink: {compile: "false"}\n'
        'checkpoint: {metadata: {a: "7", b: "true", c: TRUE, d: False}}'
    )
    spec = project.spec("+experiment=r")
    assert (spec.epochs, spec.model.hidden, spec.optimizer.lr) == (60, [8], 0.001)
    assert spec.sink.compile is False
    assert repr(spec.checkpoint.metadata) == repr({"a": "7", "b": "true", "c": True, "d": False})
    project.recipe('data: {path: t.csv, label: y, valid: "0.25", test: "2024"}\nepochs: ""')
    assert "whole number" in "".join(project.problems("+experiment=r").values())
    data = project.request("+experiment=r epochs=1").spec.data
    assert (data.valid, data.test) == (0.25, f"{project.home}/2024")


def test_anchors_and_merge_keys(project):
    project.recipe("optimizer:\n  groups:\n  - &a {match: a, lr: 1}\n  - {<<: *a, match: b}")
    groups = project.request("+experiment=r").spec.optimizer.groups
    assert [(group.match, group.lr) for group in groups] == [("a", 1), ("b", 1)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
BAD_FILES = {
    "duplicate": ("seed: 1\nepochs: 2\nseed: 3", 'line 3: "seed" is given twice'),
    "tab": ("model:\n\thidden: 1", "line 2: This is not valid YAML"),
    "list": ("- a", "key: value"),
    "two documents": ("a: 1\n---\nb: 1", "not valid YAML"),
    "latin-1": (b"a: 1\nb: \xe9", "line 2: This is not UTF-8"),
    "binary": (b"a: \x00\x01", "not valid YAML"),
    "object": ("a: !!python/object/apply:os.getcwd []", "plain data"),
    "large": ("#" * 2**20 + "\n", "at most 1,048,576 bytes"),
    "deep": ("a: " + "[" * 40 + "]" * 40, "at most 32 levels"),
    "endless": ("a: " + "[" * 100_000, "line 1"),
    "long": ("a: [" + "1," * 60_000 + "]", "at most 50,000"),
    "aliases": (BOMB, "aliases expand"),
    "own alias": ("a: &a [*a]", "aliases expand"),
    "own parent": ("defaults: [r]", "circle"),
    "no parent": ("defaults: [digit]", "Did you mean +experiment=digits?"),
    "no option": ("defaults: [{override /schedule: cosin}]", "Did you mean schedule=cosine?"),
    "no group": ("defaults: [{override /shedule: cosine}]", "shedule"),
    "not a list": ("defaults: digits", "defaults"),
    "odd entry": ("defaults: [[a], {a: {b: c}}]", "defaults"),
    "open choice": ("defaults: [{override /schedule: '???'}]", "defaults"),
    "many typos": ("".join(f"k{i}: 1\n" for i in range(5000)), "no such key"),
}


@pytest.mark.parametrize("case", BAD_FILES)
@pytest.mark.usefixtures("no_garbage_collection")
def test_a_bad_file_is_named_and_refused_quickly(project, case):
    content, expected = BAD_FILES[case]
    project.write("recipes/r.yaml", content)
    started = time.process_time()
    subject, reason = next(iter(project.problems("+experiment=r").items()))
    assert time.process_time() - started < 2
    assert "recipes/r.yaml" in subject
    assert expected in f"{subject}: {reason}"


def test_references_to_keys_see_later_layers_and_defaults(project):
    project.recipe("run_dir: runs/${optimizer.type}-${seed}\nmicro_batch_size: ${batch_size}")
    spec = project.request("+experiment=r batch_size=8").spec
    assert (spec.run_dir, spec.micro_batch_size) == (f"{project.home}/runs/adamw-0", 8)


def test_the_environment_is_read_as_typed(project, monkeypatch):
    monkeypatch.setenv("N", "007")
    spec = project.spec("epochs=${oc.env:N} data.label=${oc.env:N} seed=${oc.env:UNSET_HERE,3}")
    assert (spec.epochs, spec.data.label, spec.seed) == (7, "007", 3)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("seed=${oc.env:UNSET_HERE}", "UNSET_HERE"),
        ("data.path=${shipped:digit.csv}", "digits.csv"),
        ("seed=${epochs} epochs=${seed}", "circle"),
        ("seed=${optimizer.lrr}", 'Did you mean "optimizer.lr"?'),
        ("run_dir=${then:%H}", "A reference is"),
        ("run_dir=r/${optimiser.lr}", 'Did you mean "optimizer.lr"?'),
        ("run_dir=r/${lr}", "lr, which is not a key"),
        ("run_dir=r/${optimizer.lr", "A reference is"),
        ("run_dir=r/${model.hidden[9]}", "model.hidden.9, which is not a key"),
        ("run_dir=r/${}", "A reference is"),
        ("data.ignore=[a,${lable}]", "lable, which is not a key"),
        ("checkpoint.metadata.note=${usd}", "For plain text"),
        ("run_dir=???", "run_dir=VALUE"),
        ("data.label=???", "data.label=VALUE"),
        ("data.ignore=???", "data.ignore=VALUE"),
        ("data.ignore=[a,???]", "must be given"),
        ("run_dir=${oc.env:UNSET_HERE,???}", "must be given"),
    ],
)
def test_a_bad_reference(project, line, expected):
    assert expected in next(iter(project.problems(f"+experiment=digits {line}").values()))


@pytest.mark.parametrize("mark", ["???", "'???'"])
def test_a_recipe_can_ask_for_values(project, mark):
    project.recipe(f"run_dir: r/${{seed}}\nseed: {mark}\ndata: {mark}")
    assert "seed=VALUE" in project.problems("+experiment=r")["run_dir=r/${seed} (recipes/r.yaml)"]
    project.start("+experiment=r seed=3 data.path=t.csv data.label=y")
    assert project.request("run_dir=r/3").changes == []


def test_a_files_open_value_leaves_an_earlier_one(project):
    project.recipe("seed: 4")
    project.write("conf/data/mine.yaml", "path: ???\nvalid: 0.5")
    assert project.request("+experiment=r data=mine").spec.data.path.endswith("t.csv")


def test_escaped_marks_are_text_and_stay_so(project):
    first = project.start("data.path=t.csv run_dir=a", r"data.label=\???", r"data.ignore=\${usd}")
    assert (first.spec.data.label, first.spec.data.ignore) == ("???", ["${usd}"])
    for line in ("run_dir=a", "+experiment=a/config.yaml run_dir=b"):
        assert project.request(line).spec.data == first.spec.data


def test_a_run_dir_that_refers_to_an_inferred_type_is_found_again(project):
    line = "data.path=t.csv data.label=y run_dir=r/${model.type}"
    assert project.start(line).spec.run_dir.endswith("r/tabular")
    assert project.request(line).saved is not None
