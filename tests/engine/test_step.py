"""The eager step's short cuts give the bits of the step as it is traced."""

import math

import pytest
from torch.utils._pytree import tree_map

from tests.engine.precision.running import MLP, Run
from trainer.engine.sink import BadStepError
from trainer.engine.update import Verdict


def as_traced(run, monkeypatch):
    for module in ("engine.batch", "engine.scalars", "engine.step", "runtime.noise"):
        monkeypatch.setattr(f"trainer.{module}.is_readable", lambda tensor: False)
    run.sink.operands = tree_map(lambda tensor: tensor, run.sink.operands)
    assert run.sink.operands.state is not run.learner.update_state
    run.sink.run_eagerly()
    return run


@pytest.mark.parametrize(
    "words",
    [
        "model.norm=none batch_size=400",
        "ema.decay=0.9 optimizer.clip_norm=0.1 micro_batch_size=6",
        "optimizer=sgd optimizer.momentum=0.9 optimizer.nesterov=true model.freeze=[fc1.*]",
        "optimizer=rmsprop optimizer.groups=[{match:'*.bias',lr:0.02}] precision=bf16",
    ],
)
def test_good_steps(words, monkeypatch):
    quick = Run(*MLP, *words.split()).to(12)
    traced = as_traced(Run(*MLP, *words.split()), monkeypatch).to(12, sink_size=5)
    assert quick.bits() == traced.bits()
    assert (quick.losses, quick.norms) == (traced.losses, traced.norms)


@pytest.mark.parametrize("verdict", [Verdict.NONFINITE, Verdict.SPIKE])
@pytest.mark.parametrize("traced", [False, True])
def test_a_bad_step_changes_nothing(verdict, traced, monkeypatch):
    run = Run(*MLP, "fault_tolerance.spike_factor=3", "ema.decay=0.9")
    run = (as_traced(run, monkeypatch) if traced else run).to(3)
    if verdict is Verdict.SPIKE:
        run.learner.update_state.typical_loss.div_(4)
    else:
        run.sink.operands.injected_factor.fill_(math.inf)
    before = run.bits()
    with pytest.raises(BadStepError) as caught:
        run.to(6)
    assert (caught.value.step, caught.value.verdict) == (4, verdict)
    assert run.bits() == before
