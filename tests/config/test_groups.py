"""A group's option takes the place of earlier choices, as it does for `hydra.compose`."""

import json
import random

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

from trainer.config.library import Library
from trainer.schema.run import RunSpec
from trainer.sweep.space import parse_space

DATA = {"type": "table", "path": "/t.csv", "label": "y"}
KEYS = {
    "model": {"dropout": [0.1, 0.5], "hidden": [[8], [9, 9]], "activation": ["gelu", "tanh"]},
    "optimizer": {"lr": [0.1, 0.2], "weight_decay": [0.3, 0.4], "clip_norm": [1.0, 2.0]},
    "checkpoint": {"keep": [4, 5], "every": [7, 8]},
    "callbacks": {"history": [{}], "loss_monitor": [{}], "early_stopping": [{"patience": 2}]},
}
TYPES = {"model": {"type": "mlp"}, "optimizer": {"type": "adamw"}}
OPTIONS = ["a", "b", "c"]


def some(rng, choices):
    return [choice for choice in choices if rng.random() < 0.5]


def write_project(project, rng):
    """Options that may inherit, two recipes of which one inherits, and a primary config."""

    def write(name, tree, header=""):
        project.write(f"conf/{name}.yaml", header + yaml.safe_dump(tree))

    def choice(group):
        if group == "callbacks" and rng.random() < 0.5:
            return rng.sample(["a", "c"], rng.randint(1, 2))
        return rng.choice(OPTIONS)

    for group, keys in KEYS.items():
        for name in OPTIONS:
            body = {key: rng.choice(keys[key]) for key in some(rng, keys)}
            parents = some(rng, ["a"]) if name == "b" else []
            write(f"{group}/{name}", {"defaults": [*parents, "_self_"], **body})
    for name, parents in {"base": [], "child": ["base"]}.items():
        overrides = [{f"override /{group}": choice(group)} for group in some(rng, KEYS)]
        tree = {"defaults": [*parents, "_self_", *overrides], "seed": rng.randrange(9)}
        write(f"experiment/{name}", tree, "# @package _global_\n")
    first = [{group: rng.choice([None, choice(group)])} for group in KEYS]
    recipe = {"experiment": rng.choice([None, "base", "child"])}
    write("config", {"defaults": ["_self_", *first, recipe], "data": DATA, "epochs": 3, **TYPES})
    words = [f"{group}={choice(group)}".replace("'", "") for group in some(rng, KEYS)]
    return words + some(rng, [f"experiment={rng.choice(['base', 'child'])}", "++optimizer.lr=0.7"])


@pytest.mark.parametrize("seed", range(40))
def test_the_same_files_compose_as_in_hydra(project, seed):
    rng = random.Random(seed)
    words = write_project(project, rng)
    rng.shuffle(words)
    with hydra.initialize_config_dir(str(project.home / "conf"), version_base="1.3"):
        theirs = OmegaConf.to_container(hydra.compose("config", words))
    assert project.request("", *words).spec == RunSpec.model_validate(theirs), words


@pytest.fixture
def options(project):
    project.write("conf/model/big.yaml", "type: mlp\nhidden: [99]\ndropout: 0.5")
    project.write("conf/model/small.yaml", "type: mlp\nhidden: [8]")
    project.write("conf/optimizer/slow.yaml", "lr: 0.001\nweight_decay: 0.5\nclip_norm: 3")
    project.write("conf/optimizer/fast.yaml", "lr: 0.1")
    project.recipe(
        "defaults:\n- override /model: big\n- override /optimizer: slow\n"
        "- override /callbacks: [history]\nepochs: 2\nmodel: {activation: tanh}"
    )
    return project


def on(spec):
    return {name for name, value in spec.callbacks if value} - {"sample_answers"}


@pytest.mark.parametrize(
    "line",
    [
        "+experiment=r model=small",
        "+model=small +experiment=r",
        "+experiment=r model=big model=small",
        "+experiment=[r,other]",
    ],
)
def test_an_option_replaces_the_recipes_choice_but_not_its_keys(options, line):
    options.recipe("defaults: [{override /model: small}]", name="other")
    model = options.request(line).spec.model
    assert (model.hidden, model.dropout, model.activation) == ([8], 0, "tanh")


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("callbacks=loss_monitor", {"progress", "loss_monitor"}),
        ("+callbacks=loss_monitor", {"progress", "history", "loss_monitor"}),
        ("callbacks=empty", {"progress"}),
        ("callbacks=none", set()),
    ],
)
def test_callbacks_are_replaced_or_added(options, word, expected):
    options.write("conf/callbacks/empty.yaml", "")
    assert on(options.request(f"+experiment=r {word}").spec) == expected
    options.start("+experiment=r run_dir=a")
    assert on(options.start(f"run_dir=a {word}").spec) == expected
    assert options.request("run_dir=a").changes == []


@pytest.mark.parametrize("word", ["callbacks=none", "~callbacks", "callbacks=[]", "callbacks=null"])
def test_all_callbacks_includes_third_party_ones(project, word):
    project.recipe("epochs: 1\ncallbacks: {history: {}, mine: {_target_: mine.Watcher}}")
    assert on(project.request(f"+experiment=r {word}").spec) == set()


def test_a_group_is_cleared_before_its_keys_are_set(options):
    optimizer = options.request("+experiment=r ~optimizer optimizer.lr=0.3").spec.optimizer
    assert optimizer == options.spec("optimizer.lr=0.3").optimizer
    (reason,) = options.problems("+experiment=r ~callbacks=history").values()
    assert "~callbacks.history" in reason


@pytest.mark.parametrize("again", ["", "+experiment=r", "+experiment=r model=small optimizer=fast"])
def test_a_run_remembers_which_choices_it_replaced(options, again):
    options.start("+experiment=r model=small optimizer=fast run_dir=a")
    assert options.request(f"run_dir=a {again}").changes == []


@pytest.mark.parametrize("first", ["", "optimizer=slow"])
def test_another_option_on_resume_gives_what_a_new_run_would_have(options, first):
    line = "+experiment=r optimizer.clip_norm=7"
    options.start(f"{line} {first} run_dir=a")
    for name in ("fast", "slow", "fast"):
        fresh = options.request(f"{line} optimizer={name}").spec.optimizer
        resumed = options.start(f"run_dir=a optimizer={name}").spec.optimizer
        # `slow` sets the key itself, and is the later word.
        assert resumed.model_dump(exclude={"clip_norm"}) == fresh.model_dump(exclude={"clip_norm"})


def test_a_run_from_before_options_replaced_keeps_its_config(options):
    line = "+experiment=r model=small run_dir=a"
    options.start("+experiment=r model.hidden=[8] run_dir=a")
    file = options.home / "a/launch.json"
    launch = json.loads(file.read_text())
    del launch["options"]
    file.write_text(json.dumps(launch))
    for _ in range(2):
        request = options.start(line)
        assert (request.spec.model.dropout, request.changes) == (0.5, [])


def test_the_primary_config_lies_below_recipes_and_is_remembered(options):
    options.write("conf/config.yaml", "defaults: [{model: small}]\nseed: 5\nepochs: 9")
    assert (options.spec().seed, options.spec().model.hidden) == (5, [8])
    request = options.start("+experiment=r run_dir=a")
    assert (request.name, request.spec.seed, request.spec.epochs) == ("r", 5, 2)
    assert request.spec.model.hidden == [99]
    options.write("conf/config.yaml", "seed: 5\nlog_every: 3")
    assert [change.key for change in options.request("run_dir=a").changes] == ["log_every"]


def test_a_primary_config_is_checked_and_leaves_earlier_runs_alone(options):
    options.start("+experiment=r run_dir=a")
    options.write("conf/config.yaml", "unrelated: true")
    assert list(options.problems("+experiment=r")) == ["unrelated (conf/config.yaml)"]
    assert options.request("+experiment=r run_dir=a").changes == []


@pytest.mark.parametrize("word", ["+callbacks=loss_monitor", "+callbacks=loss_monitor,"])
def test_the_points_of_a_sweep_choose_as_single_runs_do(options, word):
    space = parse_space(["+experiment=r", "model=big,small", word], Library(options.home))
    specs = [options.request("", *point.words).spec for point in space.grid()]
    assert [spec.model.dropout for spec in specs] == [0.5, 0]
    assert on(specs[0]) == {"progress", "history", "loss_monitor"}
