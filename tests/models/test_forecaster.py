"""`model=forecaster`."""

import pytest
import torch

from trainer.models.forecaster import Forecaster
from trainer.schema.model.forecaster import ForecasterSpec
from trainer.signature import SeriesInputs


def forecaster(context=10, season=3):
    inputs = SeriesInputs((2, context), horizon=4, season=season)
    return Forecaster(ForecasterSpec(width=8), inputs, (0.05, 0.5, 0.95)).eval()


def history(values):
    return torch.stack([values, torch.ones_like(values)], dim=1)


def test_it_starts_as_a_random_walk_from_the_last_value():
    low, point, high = forecaster()(history(torch.tensor([[5.0, 7.0] * 5])))[0].T
    reach = 1.644854 * 2 * torch.arange(1.0, 5).sqrt()
    torch.testing.assert_close(point, torch.full((4,), 7.0))
    torch.testing.assert_close((low, high), (7 - reach, 7 + reach))


@pytest.mark.parametrize(("context", "season"), [(10, 3), (12, 12), (1, 1)])
@torch.no_grad()
def test_any_weights_follow_the_level_and_the_scale_of_a_history(context, season):
    chance, model = torch.Generator().manual_seed(0), forecaster(context, season)
    for parameter in model.parameters():
        parameter.normal_(std=0.2, generator=chance)
    values = torch.randn(5, context, generator=chance)
    moved = (model(history(values * 50 + 300)) - 300) / 50
    torch.testing.assert_close(moved, model(history(values)), rtol=1e-4, atol=1e-4)
    assert (model(history(torch.full((1, context), 2.0))) == 2).all()
