"""Evaluation of a model that samples."""

import torch

from tests.engine.precision.running import MLP, plan_of
from trainer.engine.evaluate import evaluate


def test_it_repeats_its_scores_and_leaves_the_generator_alone():
    plan = plan_of(*MLP)

    def score():
        def guess(inputs):
            return torch.randn(len(inputs), 10)

        return evaluate(guess, plan.task, plan.dataset.valid, torch.device("cpu"))

    first = score()
    torch.rand(1)
    state = torch.get_rng_state()
    assert score() == first
    assert torch.equal(torch.get_rng_state(), state)
