"""`_target_`: third-party models, optimizers, datasets and callbacks."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.launcher import train
from tests.support import DIGITS, summary
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.launch.preparation import prepare_run
from trainer.optim import build_optimizer
from trainer.rundir.paths import RunDir
from trainer.schema.optimizer import CustomOptimizerSpec

RECIPE = """\
epochs: 9
data: {_target_: parts.Blobs, size: 100}
model: {_target_: parts.flat_net, hidden: 5}
optimizer: {_target_: torch.optim.NAdam, lr: 0.01, betas: [0.8, 0.9]}
callbacks:
  third: {_target_: parts.StopAtThird}
  tally: {_target_: parts.Tally, path: tally.txt}
"""
FLAT_NET = """

def flat_net(in_features, num_classes, hidden):
    return nn.Sequential(nn.Flatten(), Net(in_features, num_classes, hidden, noisy=True))
"""
TABLE = f"data.path={shlex.quote(str(DIGITS))} data.label=label epochs=1"


@pytest.fixture
def home(tmp_path, monkeypatch):
    parts = shutil.copy(Path(__file__).with_name("parts.py"), tmp_path)
    Path(parts).write_text(Path(parts).read_text() + FLAT_NET)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/own.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("parts", None)


def request(line):
    return load_request(shlex.split(line))


def problems(action):
    with pytest.raises(InputError) as caught:
        action()
    return {
        problem.subject.split("=")[0].split(" ")[0]: problem.reason
        for problem in caught.value.problems
    }


def test_all_four_train_and_recover_bit_for_bit(home):
    train("+experiment=own", "run_dir=clean", cwd=home)
    assert (summary(home / "clean")["reason"], summary(home / "clean")["steps"]) == (
        "three are enough",
        9,
    )
    assert (home / "tally.txt").read_text().split() == ["3", "6", "9"]
    kill = "fault_tolerance.inject=[{kind: kill, step: 6}]"
    train(
        "+experiment=own",
        "run_dir=hit",
        "checkpoint.every=4",
        "checkpoint.background=none",
        kill,
        cwd=home,
    )
    assert summary(home / "hit")["faults"] == 1
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (home / "hit" / name).read_bytes() == (home / "clean" / name).read_bytes()

    (home / "imported").unlink()
    refused = train("mode=eval", "run_dir=clean", cwd=home, status=2)
    assert "trust_code=true" in refused.stderr
    assert not (home / "imported").exists()
    assert (
        "valid/accuracy" in train("mode=eval", "run_dir=clean", "trust_code=true", cwd=home).stdout
    )


def test_a_saved_target_needs_trust_or_naming_again(home):
    (home / "run").mkdir()
    request("+experiment=own run_dir=run").save(RunDir(home / "run"))
    keys = {
        f"{node}._target_"
        for node in ("data", "model", "optimizer", "callbacks.third", "callbacks.tally")
    }
    assert problems(lambda: request("run_dir=run")).keys() == keys
    assert problems(lambda: request("run_dir=run mode=predict input=x")).keys() >= {
        "model._target_"
    }
    assert request("run_dir=run trust_code=true").changes == []
    assert request("run_dir=run +experiment=own").changes == []
    assert request("run_dir=run mode=predict input=x model._target_=parts.flat_net").saved


def test_arguments_arrive_as_given(home):
    spec = request(f"{TABLE} model._target_=parts.Net model.hidden=7 model.noisy=true").spec
    assert spec.model.args == {"hidden": 7, "noisy": True}
    spec = request("+experiment=own model.hidden=3 ~callbacks.third callbacks.tally.path=t").spec
    assert spec.model.args == {"hidden": 3}
    assert spec.callbacks.custom["third"] is None
    assert spec.callbacks.custom["tally"].args == {"path": "t"}
    assert request("+experiment=own optimizer=sgd").spec.optimizer.lr == 0.01


@pytest.mark.parametrize(
    ("line", "key", "words"),
    [
        ("model._target_=parts.Nett", "model._target_", 'Did you mean "Net"'),
        ("model._target_=absent.Net", "model._target_", "cannot be imported"),
        ("model._target_=Net", "model.target", "import path"),
        ("model._target_=parts.Net model.hiden=3", "model.hiden", 'Did you mean "hidden"'),
        ("model._target_=parts.Net model.hidden=wide", "model.hidden", "takes int"),
        ("model._target_=parts.Net model.num_classes=3", "model", "needs 10 outputs"),
        ("model._target_=parts.StopAtThird", "model._target_", "not a torch.nn"),
        ("optimizer._target_=torch.optim.SGD optimizer.momentum=-1", "optimizer", "momentum"),
        ("optimizer._target_=torch.optim.LBFGS", "optimizer", "closure"),
        ("callbacks.t._target_=parts.Tally", "callbacks.t.path", "needs this argument"),
    ],
)
def test_a_wrong_target_is_refused_by_key(home, line, key, words):
    assert words in problems(lambda: prepare_run(request(f"{TABLE} {line}")))[key]


@pytest.mark.parametrize("name", ["NAdam", "Rprop", "Adagrad", "ASGD", "Adafactor"])
def test_a_custom_optimizer_takes_the_steps_of_its_class(name):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    groups = [{"match": "bias", "lr": 0.1}]
    ours = build_optimizer(
        CustomOptimizerSpec(target=f"torch.optim.{name}", lr=0.01, groups=groups), model
    )
    theirs = getattr(torch.optim, name)(
        [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.1}], lr=0.01
    )
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    slots = ours.new_slots(weights)
    for update in range(1, 6):
        gradient = torch.randn(8)
        model.weight.grad, model.bias.grad = gradient[:6].view(2, 3).clone(), gradient[6:].clone()
        theirs.step()
        ours.update(weights, gradient, slots, torch.tensor(ours.numbers(update, 1.0)))
    assert torch.equal(weights, nn.utils.parameters_to_vector(model.parameters()))
