"""The moving average of the weights."""

import pytest
import torch

from tests.engine.precision.running import MLP, RESTLESS, Run


@pytest.mark.parametrize("warmup", [False, True])
def test_it_follows_its_formula_over_the_updates_that_were_made(warmup):
    run = Run(*MLP, *RESTLESS, "optimizer.lr=0.05", "ema.decay=0.5", f"ema.warmup={warmup}")
    current, updates = run.learner.current, 0
    expected = {name: tensor.clone() for name, tensor in current.items()}
    for step in range(1, 26):
        if run.to(step).norms[-1] is not None:
            updates += 1
            decay = min(0.5, (1 + updates) / (10 + updates)) if warmup else 0.5
            expected = {
                name: expected[name].lerp(new, 1 - decay) if new.is_floating_point() else new
                for name, new in current.items()
            }

    assert 10 < updates < 25
    torch.testing.assert_close(run.learner.average, expected)


def test_it_changes_no_weight_and_keeps_ties(models):
    plain, averaging = (Run(*models["gpt"], *words).to(3) for words in ([], ["ema.decay=0.9"]))
    average = averaging.learner.average

    assert averaging.bits("model/", "optimizer/") == plain.bits("model/", "optimizer/")
    assert torch.equal(average["head.weight"], average["tokens.weight"])
    assert not torch.equal(average["head.weight"], averaging.learner.current["head.weight"])


@pytest.mark.parametrize(("evaluate", "prefix"), [(True, "average/"), (False, "model/")])
def test_the_best_weights_are_the_evaluated_ones(evaluate, prefix):
    run = Run(*MLP, "ema.decay=0.9", f"ema.evaluate={evaluate}").to(3)
    run.learner.keep_as_best()

    assert list(run.bits("best/").values()) == list(run.bits(prefix).values())


def test_a_state_without_them_starts_the_average_and_the_scale_afresh():
    plain, mixed = Run(*MLP).to(5), Run(*MLP, *RESTLESS, "ema.decay=0.9").to(9)
    mixed.learner.state.restore(plain.learner.state.snapshot())

    assert list(mixed.bits("average/").values()) == list(plain.bits("model/").values())
    assert mixed.learner.scaling() == {"loss_scale": 1e6, "skipped_updates": 0}
    assert mixed.learner.update_state.average["updates"] == 0
