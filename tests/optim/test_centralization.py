"""`optimizer.centralize`. `tests/interchange/test_continued_job.py` has MindSpore's own."""

import pytest
import torch
from torch import nn

from trainer.errors import InputError
from trainer.optim import build_optimizer
from trainer.optim.optimizer import by_name
from trainer.optim.rows import RowOptimizer
from trainer.schema.optimizer import SgdSpec


def model():
    layers = {"conv": nn.Conv2d(16, 4, 3), "odd": nn.Linear(5, 16), "ids": nn.Embedding(7, 32)}
    return nn.ModuleDict(layers)


def numbers_of(optimizer):
    return torch.tensor(optimizer.numbers(1, 1.0)).unbind()


@pytest.mark.parametrize(
    ("wanted", "names"),
    [(True, {"conv.weight", "ids.weight"}), (["conv.*"], {"conv.weight"}), (False, set())],
)
def test_each_chosen_row_moves_by_its_gradient_less_its_mean(wanted, names):
    optimizer = build_optimizer(SgdSpec(lr=1, centralize=wanted), model())
    size = sum(shape.numel() for shape in optimizer.shapes.values())
    weights, gradient = torch.zeros(size), torch.rand(size, generator=torch.Generator())
    optimizer.update(weights, gradient.clone(), optimizer.new_slots(weights), numbers_of(optimizer))
    moves = by_name(-weights, optimizer.shapes)
    for name, own in by_name(gradient, optimizer.shapes).items():
        expected = torch.stack([row - row.mean() for row in own]) if name in names else own
        torch.testing.assert_close(moves[name], expected)


def test_a_table_that_is_updated_by_rows_is_centralized_too():
    whole = build_optimizer(SgdSpec(lr=1, centralize=True), model())
    rows, gradient = torch.zeros(2, 32), torch.arange(64.0).view(2, 32)
    RowOptimizer(whole, "ids.weight").update(rows, gradient, [rows.clone()], numbers_of(whole))
    assert rows.tolist() == [[15.5 - at for at in range(32)]] * 2


@pytest.mark.parametrize(
    ("wanted", "network"), [(["odd.*"], model), (True, lambda: model()["odd"])]
)
def test_centralizing_nothing_is_refused(wanted, network):
    with pytest.raises(InputError, match="multiple of 16"):
        build_optimizer(SgdSpec(centralize=wanted), network())
