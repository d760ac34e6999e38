"""A bag: what its members learn from, how they are averaged, and whole runs of one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.launcher import train
from tests.support import summary
from tests.tasks.making import QUICK, numbers, read_csv, task_of, weights_of
from trainer import Task
from trainer.config.request import load_request
from trainer.engine.folds import training_outputs
from trainer.errors import InputError
from trainer.inference.opening import open_run
from trainer.launch.preparation import prepare_run
from trainer.models import mlp
from trainer.models.bag import Bag, join_members
from trainer.signature import FOLD, INPUTS, TARGET, DataInfo, Field
from trainer.tasks.folds import plain_mean, stand_ins
from trainer.tasks.losses import example_losses

TABLE = ("data.path=train.csv", "data.label=kind", "data.ignore=[tags,amount,visits,weight]")


class Pairwise(Task):
    """Each example's loss depends on the labels of all others."""

    def losses(self, outputs, batch):
        same = batch[TARGET][:, None] == batch[TARGET]
        return (torch.cdist(outputs, outputs + 1) * same).mean(dim=1)


class Together(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4, 2))

    def forward(self, inputs, fold=None, fold_member=None):
        outputs = torch.einsum("bi,kio->bko", inputs, self.weight)
        return outputs if fold_member is None else outputs[:, fold_member]


def copies():
    return Bag(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)) for _ in range(3))


def bagged(make_model, task):
    torch.manual_seed(0)
    target = task_of("classification", ["a", "b"], [5, 5]).data.target
    task.data = DataInfo({INPUTS: Field((4,), "float32")}, target, folds=3)
    join_members(model := make_model(), task.mean_of_members)
    return model


def some_batch():
    torch.manual_seed(1)
    return {INPUTS: torch.randn(12, 4), TARGET: torch.randint(2, (12,)), FOLD: torch.arange(12) % 3}


def backward(model, task, batch):
    losses = example_losses(task, training_outputs(model, task, batch), batch)
    (losses.sums.sum() / losses.counts.sum()).backward()
    return losses


@pytest.mark.parametrize("make_model", [copies, Together])
@pytest.mark.parametrize("coupled", [False, True])
def test_a_member_learns_nothing_from_its_own_fold(make_model, coupled):
    def learnt(batch):
        task = Pairwise() if coupled else task_of("classification", ["a", "b"], [5, 5])
        backward(model := bagged(make_model, task), task, batch)
        if isinstance(model, Together):
            return list(model.weight.grad)
        return [
            torch.cat([*(p.grad.flatten() for p in member.parameters()), member[1].running_mean])
            for member in model.fold_members
        ]

    batch, changed = some_batch(), some_batch()
    own = batch[FOLD] == 1
    changed[INPUTS][own] += 5
    changed[TARGET][own] = 1 - changed[TARGET][own]
    same = [torch.equal(*pair) for pair in zip(learnt(batch), learnt(changed), strict=True)]
    assert same == [False, True, False]


def test_a_member_gets_the_gradient_of_a_single_model_and_the_loss_is_a_mean():
    task, batch = task_of("classification", ["a", "b"], [5, 5]), some_batch()
    losses = backward(model := bagged(Together, task), task, batch)
    alone = model.weight.detach().requires_grad_()
    each = [
        functional.cross_entropy(batch[INPUTS][kept] @ alone[at], batch[TARGET][kept])
        for at, kept in enumerate(batch[FOLD] != fold for fold in range(3))
    ]
    sum(each).backward()
    torch.testing.assert_close(model.weight.grad, alone.grad)
    torch.testing.assert_close(losses.sums.mean(), sum(each) / 3)
    assert losses.counts.tolist() == [1] * 12


@pytest.mark.parametrize("seed", range(20))
def test_stand_ins_come_from_other_folds(seed):
    chance = np.random.default_rng(seed)
    folds = torch.tensor(chance.random(chance.integers(1, 200)) > chance.random() ** 0.2).long()
    rows, kept = stand_ins(folds, 0), folds != 0
    assert rows[kept].tolist() == kept.nonzero()[:, 0].tolist()
    assert kept[rows].all() == kept.any()


def test_classes_are_averaged_by_probability_and_counts_by_rate():
    torch.manual_seed(0)
    members, two = 3 * torch.randn(4, 6, 3), (["a", "b"], [5, 5])
    classes = task_of("classification", list("abc"), [1, 1, 1])
    mean = classes.mean_of_members({"logits": members, "other": members.clone()})
    torch.testing.assert_close(mean["logits"].softmax(1), members.softmax(2).mean(0))
    torch.testing.assert_close(mean["other"], members.mean(0))
    places = task_of("classification", [*"abcdef"], [1] * 6, target={"shape": (3,)})
    found = places.mean_of_members(members[:, None])[0]
    torch.testing.assert_close(found.softmax(0), members.softmax(1).mean(0))
    one_logit = task_of("classification", *two, loss={"target": "torch.nn.BCEWithLogitsLoss"})
    for task, given in (task_of("multilabel", *two), members), (one_logit, members[..., :1]):
        torch.testing.assert_close(task.mean_of_members(given).sigmoid(), given.sigmoid().mean(0))
    rates = task_of("regression", loss={"target": "torch.nn.PoissonNLLLoss"})
    torch.testing.assert_close(rates.mean_of_members(members).exp(), members.exp().mean(0))
    assert plain_mean(torch.tensor([[1, 7], [4, 7], [4, 2]])).tolist() == [4, 7]


def test_a_run_scores_out_of_fold_and_predicts_and_exports_the_mean(home, command):
    words = (*TABLE, *QUICK, "model=mlp", "model.norm=batch", "data.fold=all", "data.folds=3")
    printed = train(*words, "data.test=valid.csv", "steps=20", "run_dir=run", cwd=home).stdout
    assert "120 in 3 folds" in printed
    command("mode=eval", "run_dir=run", "output=scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores == summary(home / "run")["metrics"]
    with open_run(load_request(["mode=eval", "run_dir=run"])) as run, torch.no_grad():
        valid, test = (
            {name: torch.tensor(array) for name, array in split.arrays.items()}
            for split in run.held_out().values()
        )
        logits = torch.stack([member(valid[INPUTS]) for member in run.forward.fold_members])
        mean = sum(member(test[INPUTS]).softmax(1) for member in run.forward.fold_members) / 3
    own = logits[valid[FOLD], torch.arange(120)]
    assert scores["valid/loss"] == pytest.approx(
        functional.cross_entropy(own, valid[TARGET]).item()
    )
    assert scores["test/loss"] == pytest.approx(
        functional.nll_loss(mean.log(), test[TARGET]).item()
    )

    command("mode=export", "run_dir=run", "output=bag.onnx")
    for source in "run_dir=run", "weights=bag.onnx":
        command("mode=predict", source, "input=valid.csv", "output=out.csv")
        found = numbers(read_csv("out.csv")["probability_bee"])
        np.testing.assert_allclose(found, mean[:, 1], rtol=1e-4)
    printed = command("mode=eval", "run_dir=run", "weights=bag.onnx")
    assert "test/loss" in printed
    assert "valid/loss" not in printed


def prepared(*words):
    return prepare_run(load_request([*TABLE, "model=mlp", "device=cpu", *words]))


def test_each_of_several_labels_is_averaged_in_its_own_way(home):
    task = prepared("data.label=[kind,a]", "task=multi", "data.fold=all").plan.task
    mean = task.mean_of_members(members := torch.randn(5, 6, 4))
    torch.testing.assert_close(mean[:, :3].softmax(1), members[..., :3].softmax(2).mean(0))
    torch.testing.assert_close(mean[:, 3], members[..., 3].mean(0))


def test_a_model_may_ask_for_it_where_no_split_is_given(home, monkeypatch):
    monkeypatch.setattr(mlp, "default_folds", lambda spec, signature: 4, raising=False)
    for words in [], ["data.test=0.1"]:
        plan = prepared(*words).plan
        assert (plan.spec.data.fold, plan.spec.data.folds) == ("all", 4)
        assert len(plan.model.fold_members) == 4
        assert "data.valid=0.2" in plan.dataset.notices[-1]
    for word in "data.valid=0.2", "data.valid=valid.csv", "data.folds=3", "data.time=a":
        assert not isinstance(prepared(word).plan.model, Bag)
    monkeypatch.setattr(mlp, "default_folds", lambda spec, signature: 500)
    assert not isinstance(prepared().plan.model, Bag)


@pytest.mark.parametrize(
    ("word", "key"), [("data.valid=0.2", "data.valid"), ("parallel.shard=2", "data.fold")]
)
def test_keys_that_cannot_go_with_it_are_refused(home, word, key):
    with pytest.raises(InputError) as caught:
        prepared("data.fold=all", word)
    assert [problem.subject for problem in caught.value.problems] == [key]


def test_a_warm_start_follows_its_source_and_never_scores_what_that_trained_on(home):
    train(
        *TABLE,
        *QUICK,
        "model=mlp",
        "data.fold=all",
        "data.folds=3",
        "steps=2",
        "run_dir=a",
        cwd=home,
    )
    stored = weights_of(home / "a")
    again = prepared("model.init_from=a").plan
    assert again.spec.data.folds == 3
    torch.testing.assert_close(again.model.state_dict(), stored)
    for word in "data.valid=0.2", "data.split_seed=1":
        with pytest.raises(InputError, match="has trained on rows"):
            prepared("model.init_from=a", word)
    single = prepared("model.init_from=a", "data.valid=valid.csv").plan.model
    assert torch.equal(single.fc1.weight, stored["fold_members.0.fc1.weight"])
    other = prepared(
        "model.init_from=a", "data.path=valid.csv", "data.fold=all", "data.folds=4"
    ).plan
    assert "valid/* is better" in other.dataset.notices[-1]
    assert torch.equal(other.model.fold_members[3].fc1.bias, stored["fold_members.0.fc1.bias"])


def test_patterns_match_in_every_copy(home):
    words = "data.fold=all", "data.folds=2", "model.freeze=[fc1.bias]", "recompute=true"
    groups = (
        "optimizer.groups=[{match:fc2.*,lr:0.5}]",
        "precision=bf16",
        "precision.keep_fp32=[fc2]",
    )
    model = prepared(*words, *groups).plan.model
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    assert frozen == ["fold_members.0.fc1.bias", "fold_members.1.fc1.bias"]
