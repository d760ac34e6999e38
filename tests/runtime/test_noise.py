"""Dropout, whose noise follows from an example's position."""

import pytest
import torch
from torch.nn import functional

from trainer.engine.order import Division, plan_passes
from trainer.engine.timeline import Timeline
from trainer.runtime.noise import PositionalNoise
from trainer.schema.interval import Interval


def two_dropouts(p, examples=1024, width=256):
    timeline = Timeline(examples, examples, Interval(1, "epochs"))
    _, keys = plan_passes(0, timeline, Division(examples, examples), 0, range(1, 2))
    with PositionalNoise(torch.from_numpy(keys[0])):
        return [functional.dropout(torch.ones(examples, width), p) for _ in range(2)]


@pytest.mark.parametrize("p", [0.01, 0.2, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    outputs, _ = two_dropouts(p)
    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    dropped = (outputs == 0).double()
    assert dropped.mean() == pytest.approx(p, abs=4 * (p * (1 - p) / dropped.numel()) ** 0.5)
    # The counts of each unit and of each example vary as those of independent draws do.
    for axis in (0, 1):
        binomial = dropped.shape[axis] * p * (1 - p)
        assert dropped.sum(axis).var().item() == pytest.approx(binomial, rel=0.3)


def test_dropout_is_uncorrelated_between_units_and_layers():
    masks = torch.cat(two_dropouts(0.5, examples=4096, width=64), dim=1)
    correlations = masks.T.corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5 / 4096**0.5


def test_dropout_is_off_in_evaluation_and_draws_nothing_from_torch():
    state, values = torch.get_rng_state(), torch.ones(3, 8)
    with PositionalNoise(torch.arange(3)):
        assert torch.equal(functional.dropout(values, 0.5, training=False), values)
        functional.dropout(values, 0.5)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_dropout_on_the_host_has_the_bits_of_the_traced_one(dtype, monkeypatch):
    values = torch.randn(5, 7, 3).to(dtype)
    with PositionalNoise(torch.arange(5)):
        on_host = functional.dropout(values, 0.3)
    monkeypatch.setattr("trainer.runtime.noise.is_readable", lambda _: False)
    with PositionalNoise(torch.arange(5)):
        assert torch.equal(functional.dropout(values, 0.3), on_host)
