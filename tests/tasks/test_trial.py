"""A user's part that cannot work is exit 2, before anything is started or written."""

import pytest
import torch

import trainer
from tests.tasks.making import PARTS, QUICK, table_words

KINDS, AMOUNTS = (*table_words("kind"), "model=mlp"), table_words("amount")
OWN_LOSS = (*AMOUNTS, "task=from_model", f"model._target_={PARTS}.OwnLoss")


class Tempered(trainer.Task):
    def __init__(self):
        self.temperature = torch.nn.Parameter(torch.ones(()))

    def losses(self, outputs, batch):
        return (outputs / self.temperature).logsumexp(dim=1)


class OneScore(trainer.Task):
    def losses(self, outputs, batch):
        return outputs.logsumexp(dim=1)

    def score(self, outputs, batch):
        return outputs.mean()


class NoScore(trainer.Task):
    def losses(self, outputs, batch):
        return outputs.logsumexp(dim=1)

    def metrics(self, rows):
        return {"mean": rows.mean()}


class OtherField(trainer.Task):
    def losses(self, outputs, batch):
        return outputs[:, 0] - batch["y"]


def loader():
    return torch.utils.data.DataLoader([(torch.ones(2), 0)])


@pytest.mark.parametrize(
    ("words", "key", "reason"),
    [
        ((*KINDS, f"task.loss._target_={PARTS}.batch_mean"), "task.loss", "has shape []"),
        (
            (*KINDS, f"task.loss._target_={PARTS}.by_class"),
            "task.loss",
            "2 examples it has shape [3]",
        ),
        ((*KINDS, f"task.loss._target_={PARTS}.not_reduced"), "task.loss", "has shape [3, 3]"),
        ((*KINDS, f"task.loss._target_={PARTS}.error_rate"), "task.loss", "no gradient"),
        ((*KINDS, f"task.metrics=[{{_target_:{PARTS}.broken_metric}}]"), "task.metrics", "no good"),
        ((*KINDS, "task.loss._target_=torch.nn.PoissonNLLLoss"), "task.loss", "type=regression"),
        ((*KINDS, f"task._target_={__name__}.OtherField"), "task", "fields: inputs, target"),
        ((*AMOUNTS, "model._target_=torch.nn.LazyLinear"), "model", "weight is lazy"),
        (
            (*AMOUNTS, "model._target_=torch.nn.Linear", "model.out_features=3"),
            "model",
            "set task.type=classification",
        ),
        ((f"data._target_={__name__}.loader",), "data._target_", "__len__ and __getitem__"),
        ((*KINDS, "task=from_model"), "model", "one number for each example"),
        ((*KINDS, "task._target_=trainer.Task"), "task", "no method losses"),
        (
            (*KINDS, f"task._target_={__name__}.Tempered"),
            "task",
            "temperature would not be trained",
        ),
        ((*KINDS, f"task._target_={__name__}.OneScore"), "task", "a row for each"),
        ((*KINDS, f"task._target_={__name__}.NoScore"), "task", "gets the rows of score"),
        (
            (*AMOUNTS, f"model._target_={PARTS}.WantsMask"),
            "model",
            "takes mask, and the data has no",
        ),
        ((*AMOUNTS, f"model._target_={PARTS}.Interval"), "model", "It returns low, high"),
        ((*OWN_LOSS, "model.form=mean", "sink.compile=true"), "sink.compile", "returns a mean"),
        ((*OWN_LOSS, "objective.metric=valid/size"), "objective.direction", "which way"),
    ],
)
def test_it_is_refused_with_the_key_at_fault(home, command, words, key, reason):
    said = " ".join(command(*words, *QUICK, "steps=2", "mode=check", status=2).split())
    assert f"started {key}" in said and reason in said


def test_a_metric_of_several_numbers_is_no_objective(home, command):
    metric = "task.metrics=[{_target_:sklearn.metrics.f1_score,average:null}]"
    said = command(*KINDS, metric, "objective.metric=valid/f1_score", "mode=check", status=2)
    assert "No evaluation of this run gives that metric" in said
