"""The gradients and norms that observers get are the step's own."""

import pytest
import torch

from tests.engine.precision.running import MLP, Run


@pytest.mark.parametrize(
    "words", ["", "micro_batch_size=6", "precision=fp16 precision.loss_scale=64 recompute=true"]
)
def test_they_are_what_the_step_uses_and_asking_changes_nothing(words):
    run = Run(*MLP, "optimizer=sgd", "optimizer.lr=1", *words.split()).to(2)
    state, weights = run.bits(), run.learner.weights.clone()

    gradient = torch.cat([part.flatten() for part in run.sink.gradients(3).values()])

    assert run.bits() == state
    torch.testing.assert_close(weights - run.to(3).learner.weights, gradient)
    assert run.norms[-1] == pytest.approx(float(gradient.norm()), rel=1e-5)
