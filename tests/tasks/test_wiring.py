"""Which fields a model's `forward` gets, and what `from_model` makes of its outputs."""

from types import SimpleNamespace

import pytest
import torch

from trainer import Task
from trainer.errors import InputError
from trainer.signature import DataInfo, Field, Target
from trainer.tasks.from_model import FromModel
from trainer.tasks.losses import LossShapeError, example_losses
from trainer.tasks.wiring import connect, unused_inputs

ONE, TWO = ["inputs"], ["image", "mask"]


def connected(kind, names, forward, weight=None):
    task, fields = kind(), dict.fromkeys(names, Field((), "float32"))
    task.data = DataInfo(fields, Target("regression"), weight)
    connect(task, SimpleNamespace(forward=forward))
    return task


@pytest.mark.parametrize(
    ("kind", "names", "forward", "fed", "unused"),
    [
        (Task, ONE, lambda x: 0, "inputs", []),
        (Task, ONE, lambda *args: 0, "inputs", []),
        (Task, ONE, lambda x, target=None: 0, "inputs", []),
        (Task, ONE, lambda *, x: 0, {"x": "inputs"}, []),
        (Task, TWO, lambda mask, image: 0, {"image": "image", "mask": "mask"}, []),
        (Task, TWO, lambda **fields: 0, {"image": "image", "mask": "mask"}, []),
        (Task, TWO, lambda image, scale=1: 0, {"image": "image"}, ["mask"]),
        (FromModel, ONE, lambda x, truth: 0, ("inputs", "target"), []),
        (FromModel, ONE, lambda x, y=None: 0, ("inputs", "target"), []),
        (FromModel, ONE, lambda x, scale=1: 0, "inputs", ["target"]),
        (FromModel, ONE, lambda x, m=None, labels=None: 0, {"x": "inputs", "labels": "target"}, []),
        (FromModel, TWO, lambda mask, y: 0, {"mask": "mask", "y": "target"}, ["image"]),
    ],
)
def test_forward_gets_the_fields_that_it_names(kind, names, forward, fed, unused):
    task = connected(kind, names, forward)
    assert task.feed({name: name for name in (*names, "target")}) == fed
    assert unused_inputs(task) == unused


@pytest.mark.parametrize(
    ("names", "forward", "reason"),
    [
        (TWO, lambda image, depth: 0, "takes depth, and the data has no such input"),
        (TWO, lambda image, masks=None: 0, 'Did you mean "mask"'),
        (TWO, lambda *args: 0, "names none of the inputs"),
        (ONE, lambda x, y: 0, "only under task=from_model"),
    ],
)
def test_a_mismatch_is_refused(names, forward, reason):
    with pytest.raises(InputError, match=reason):
        connected(Task, names, forward)


@pytest.mark.parametrize("total", [False, True])
def test_a_mean_stands_for_the_count_beside_it(total):
    task, counts = connected(FromModel, ONE, lambda x: 0), torch.tensor([1.0, 5.0])
    outputs = {"loss": torch.tensor(3.0), "count": counts.sum() if total else counts}
    found = example_losses(task, outputs, {"inputs": counts})
    assert (found.sums.sum(), found.counts.sum(), task.averages) == (18, 6, True)


def test_a_mean_cannot_be_weighted():
    task, ones = connected(FromModel, ONE, lambda x: 0, "weight"), torch.ones(2)
    with pytest.raises(LossShapeError, match=r"data\.weight cannot weigh"):
        example_losses(task, ones.mean(), {"inputs": ones, "weight": ones})
