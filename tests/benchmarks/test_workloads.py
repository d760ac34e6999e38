"""A comparison of speeds means something only if both sides train the same model."""

from dataclasses import replace

import pytest
import torch

from benchmarks.speed.race import unlike_losses
from benchmarks.workloads import ADAMW, DECODER, WORKLOADS
from trainer.builder.plan import build_plan
from trainer.config.request import load_request

CASES = WORKLOADS | {"L": replace(DECODER, layers=1, heads=2, width=16, context=16, symbols=2000)}


@pytest.mark.parametrize("workload", CASES.values(), ids=CASES)
def test_train_and_the_peers_get_the_same_model_and_optimizer(workload, tmp_path):
    request = load_request([*workload.definition(tmp_path), "steps=1"], tmp_path)
    plan, theirs = build_plan(request.spec, None), workload.model()
    inputs, _ = workload.data()

    with torch.no_grad():
        for ours, weight in zip(plan.model.parameters(), theirs.parameters(), strict=True):
            assert ours.shape == weight.shape
            weight.copy_(ours)
        torch.testing.assert_close(plan.model.train()(inputs[:2]), theirs.train()(inputs[:2]))

    assert plan.timeline.steps_per_epoch * workload.batch_size == len(inputs)
    settings = plan.spec.optimizer.model_dump()
    assert settings | {"betas": tuple(settings["betas"])} == settings | ADAMW
    assert settings["clip_norm"] is None


@pytest.mark.parametrize("loss", [1.2, 0.8, float("nan")])
def test_a_side_that_learns_otherwise_is_named(loss):
    losses = {"plain": 1.0, "tuned": 1.02, "odd": loss, "keras": 0.97, "train": 1.01}
    complaints = unlike_losses([{"name": name, "loss": value} for name, value in losses.items()])
    assert [complaint.split()[0] for complaint in complaints] == ["odd"]
