"""Arguments that are `_target_`s themselves, and keys that a node shares with its class."""

import json
import random
import shlex
import sys
from functools import partial

import hydra
import pytest
import yaml

from tests.launcher import train
from tests.support import DIGITS, summary
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.plugins import Plugin
from trainer.rundir.paths import RunDir
from trainer.schema.custom import code_targets

PIECES = """
import torch
from torch import nn

from trainer import Task

def record(*args, **kwargs):
    return "made", args, kwargs

def pair(first: int, second=0, /, third: int = 3):
    return first, second, third

def net(in_features, num_classes, layers, head):
    return nn.Sequential(*layers, head(num_classes))

def ignoring(outputs, targets, scale=1.0):
    return scale * nn.functional.cross_entropy(outputs, targets, reduction="none")

def agreement(y_true, y_pred, reduce):
    return reduce(y_true == y_pred)

def plain(size=1): ...
def folded(fold=9, allow_drift=None, group: str = ""): ...
def anything(**options): ...
"""
INNER = """
from pathlib import Path
from torch import nn

Path("imported").touch()
Relu = nn.ReLU
"""
RECIPE = f"""\
epochs: 2
sink: {{compile: false}}
data: {{path: "{DIGITS}", label: label}}
model:
  _target_: pieces.net
  layers: [{{_target_: torch.nn.Linear, _args_: [64, 8]}}, {{_target_: inner.Relu}}]
  head: {{_target_: torch.nn.Linear, _partial_: true, _args_: [8], bias: true}}
task:
  loss:
    _target_: torch.nn.CrossEntropyLoss
    weight: {{_target_: torch.linspace, _args_: [1, 2, 10]}}
  metrics:
    - accuracy
    - {{_target_: pieces.agreement, reduce: {{_target_: numpy.mean, _partial_: true}}}}
"""
TABLE = f"data.path={shlex.quote(str(DIGITS))} data.label=label epochs=1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name, text in {"pieces.py": PIECES, "inner.py": INNER, "r.yaml": RECIPE}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("pieces", "inner"):
        sys.modules.pop(name, None)


def request(line, *words):
    return load_request([*shlex.split(line), *words])


def start(line, *words):
    started = request(f"{line} run_dir=run", *words)
    run = RunDir(started.spec.run_dir)
    run.path.mkdir(exist_ok=True)
    started.save(run)
    return started.spec


def refused(action):
    with pytest.raises(InputError) as caught:
        action()
    return {p.subject.split("=")[0].split(" ")[0]: p.reason for p in caught.value.problems}


def random_value(rng, depth):
    kind = rng.choice(["call", "call", "list", "dict", "plain"]) if depth else "plain"
    if kind == "plain":
        return rng.choice([1, 0.5, "text", None, True])
    if kind == "list":
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 2))]
    values = {name: random_value(rng, depth - 1) for name in rng.sample("abc", 2)}
    return values if kind == "dict" else random_call(rng, depth, values, partial=0.3)


def random_call(rng, depth, values, partial):
    more = {
        "_args_": (0.4, [random_value(rng, depth - 1)]),
        "_partial_": (partial, True),
        "_recursive_": (0.2, rng.random() < 0.3),
    }
    chosen = {name: value for name, (odds, value) in more.items() if rng.random() < odds}
    return {"_target_": "pieces.record", **chosen, **values}


def comparable(value):
    if isinstance(value, partial):
        return "partial", value.func, comparable(value.args), comparable(value.keywords)
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    return [comparable(item) for item in value] if isinstance(value, list | tuple) else value


def test_arguments_are_instantiated_as_by_hydra(home):
    for seed in range(60):
        rng = random.Random(seed)
        names = rng.sample(["layers", "hidden", "inner"], 2)
        node = random_call(rng, 3, {name: random_value(rng, 3) for name in names}, partial=0)
        (home / "n.yaml").write_text(yaml.safe_dump({"model": node}))
        spec = request(f"{TABLE} +experiment=n.yaml").spec.model
        theirs = hydra.utils.instantiate(node, _convert_="all")
        assert comparable(Plugin("model", spec).create()) == comparable(theirs), node


def test_a_partial_leaves_a_missing_value_to_its_caller():
    inner = "model.inner={_target_: pieces.pair, _partial_: true, third: ???}"
    spec = request(f"{TABLE} model._target_=pieces.record", inner).spec.model
    assert Plugin("model", spec).create()[2]["inner"](1, third=5) == (1, 0, 5)


@pytest.mark.parametrize(
    ("inner", "key", "words"),
    [
        ("_target_: pieces.pari", "_target_", 'Did you mean "pair"'),
        ("_target_: pieces.pair", "_args_", "needs first"),
        ("_target_: pieces.pair, _args_: [a]", "_args_.0", "takes int"),
        ("_target_: pieces.pair, _args_: [1, 2, 3, 4]", "_args_", "at most 3"),
        ("_target_: pieces.pair, _args_: [1, 2, 3], third: 3", "third", "by position"),
        ("_target_: pieces.pair, _partial_: true, thrd: 3", "thrd", 'Did you mean "third"'),
        ("_target_: pieces.net, in_features: 1, num_classes: 1, head: 1", "layers", "needs this"),
    ],
)
def test_a_nested_argument_is_checked_before_anything_is_called(inner, key, words):
    spec = request(f"{TABLE} model._target_=pieces.record", f"model.inner=[{{{inner}}}]").spec
    assert words in refused(lambda: Plugin("model", spec.model))[f"model.inner.0.{key}"]


@pytest.mark.parametrize(
    "words",
    [
        "model.layers.0.bias=false model.head.bias=false",
        "model.layers[0].bias=false model.args.head.bias=false",
        "model.args.layers.0.bias=false model.head={bias:${model.layers.0.bias}}",
    ],
)
def test_nested_arguments_are_overridden_and_fixed_for_a_run(words):
    model = Plugin(
        "model",
        request(f"+experiment=r.yaml {words}").spec.model,
        {"in_features": 64, "num_classes": 10},
    ).create()
    assert [getattr(layer, "bias", "relu") for layer in model] == [None, "relu", None]
    start("+experiment=r.yaml")
    added = refused(lambda: request("run_dir=run trust_code=true model.head.device=cpu"))
    assert list(added) == ["model.args.head.device"]


@pytest.mark.parametrize(
    ("word", "keys"),
    [
        ("task.loss._target_=a.B", ["task.loss._target_"]),
        ("task.loss={_target_: a.B, _partial_: true}", ["task.loss._target_"]),
        ("task.metrics=[accuracy,{_target_: a.B}]", ["task.metrics.1._target_"]),
        ("task._target_=a.B", ["task._target_"]),
        ("task={_target_: a.B, loss: {_target_: a.C}}", ["task._target_", "task.loss._target_"]),
        ("task=from_model", []),
        (
            "callbacks.mine={_target_: a.B, all: [{_target_: a.C}]}",
            ["callbacks.mine._target_", "callbacks.mine.all.0._target_"],
        ),
        (
            "optimizer={_target_: a.B, base: {_target_: a.C}}",
            ["optimizer._target_", "optimizer.base._target_"],
        ),
    ],
)
def test_a_target_composes_alike_from_a_recipe_and_resumes_with_trust(home, word, keys):
    spec = start(TABLE, word)
    targets = code_targets(spec)
    assert [".".join(target.key) for target in targets] == keys
    name, _, text = word.partition("=")
    for part in reversed(name.split(".")):
        text = f"{{{part}: {text}}}"
    (home / "n.yaml").write_text(text)
    assert request(f"{TABLE} +experiment=n.yaml").at("run").spec == spec
    if keys:
        assert list(refused(lambda: request("run_dir=run"))) == keys
    again = [f"{key}={target.path}" for key, target in zip(keys, targets, strict=True)]
    for words in (["trust_code=true"], [word], again, ["+experiment=n.yaml"]):
        assert request("run_dir=run", *words).changes == []


def test_a_run_with_nested_targets_recovers_and_alone_imports_nothing(home):
    train("+experiment=r.yaml", "run_dir=a", cwd=home)
    metrics = summary(home / "a")["metrics"]
    assert metrics["valid/agreement"] == pytest.approx(metrics["valid/accuracy"])
    kill = "fault_tolerance.inject=[{kind: kill, step: 60}]"
    train("+experiment=r.yaml", "run_dir=b", "epochs=1", cwd=home)
    train("run_dir=b", "epochs=2", "trust_code=true", kill, cwd=home)
    assert summary(home / "b")["faults"] == 1
    weights = [(home / name / "model.safetensors").read_bytes() for name in "ab"]
    assert weights[0] == weights[1]

    (home / "imported").unlink()
    outer = "run_dir=a model._target_=pieces.net"
    for mode in ("fit", "eval", f"predict input={shlex.quote(str(DIGITS))}", "export output=a.pt2"):
        done = train(*shlex.split(f"{outer} mode={mode}"), cwd=home, status=2)
        assert "model.layers.1._target_=inner.Relu" in done.stderr
    for mode in ("inspect", "report"):
        train("run_dir=a", f"mode={mode}", cwd=home)
    assert not (home / "imported").exists()


def test_a_loss_and_metrics_are_swept(home):
    words = [
        *("-m", *shlex.split(TABLE), "model=mlp", "sink.compile=false", "run_dir=s"),
        "task.loss=cross_entropy,{_target_: pieces.ignoring, scale: 2}",
        "task.metrics=[accuracy,{_target_: sklearn.metrics.cohen_kappa_score}]",
    ]
    train(*words, cwd=home)
    assert (home / "s/results.csv").read_text().count("finished") == 2
    assert "valid/cohen_kappa_score" in (home / "s/results.csv").read_text()
    assert train(*words, cwd=home).stdout.count("finished earlier") == 2


def test_a_run_of_the_first_release_keeps_the_arguments_that_it_had(home):
    line = f"{TABLE} model._target_=pieces.record model.inner._target_=absent.Net"
    start(line, "model.norm='true'")
    file = home / "run/launch.json"
    unversioned = {"version": None, "first_version": None}
    file.write_text(json.dumps(json.loads(file.read_text()) | unversioned))
    for again in ("trust_code=true", f"{line} model.norm=true"):
        made = Plugin("model", start(again).model).create()
        assert made[2] == {"inner": {"_target_": "absent.Net"}, "norm": "true"}


@pytest.mark.parametrize(
    ("words", "own", "arguments"),
    [
        ("plain data.allow_drift=true", True, {}),
        ("folded data.allow_drift=true data.fold=3", False, {"allow_drift": True, "fold": 3}),
        ("anything data.allow_drift=7", False, {"allow_drift": 7}),
        ("anything data.weight=0.5 data.time=[1,2]", False, {"weight": 0.5, "time": [1, 2]}),
        ("folded data.fold=1 data.group=7", False, {"fold": 1, "group": "7"}),
        ("anything data._allow_drift_=true", True, {}),
        ("folded data._allow_drift_=true data.allow_drift=1", True, {"allow_drift": 1}),
    ],
)
def test_a_new_key_of_a_node_goes_to_a_class_that_takes_it(home, words, own, arguments):
    line = f"epochs=1 data._target_=pieces.{words}"
    data = start(line).data
    assert (data.allow_drift, data.args) == (own, arguments)
    request(line).write_recipe(home / "n.yaml")
    for recipe in ("n.yaml", "run/config.yaml"):
        assert request(f"+experiment={recipe}").spec.data == data
    (home / "pieces.py").unlink()  # A resume has no need to ask the class.
    sys.modules.pop("pieces", None)
    for again in (line, "trust_code=true", line):
        assert start(again).data == data
