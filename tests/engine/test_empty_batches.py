"""A batch with no target is no fault, and changes no state."""

import pytest

from tests import support
from tests.engine.precision.running import MLP, RESTLESS, Run
from tests.launcher import fit
from tests.support import logged, weights

FEW = (
    *MLP[:-1],
    "model=mlp",
    "batch_size=4",
    "task._target_=tests.engine.parts.FewTargets",
    "ema.decay=0.9",
)


def check_each_step(run, steps):
    for step in range(1, steps + 1):
        before = run.bits()
        assert (run.to(step).bits() == before) == (run.losses[-1][1] == 0), step
    assert 2 < sum(count == 0 for _, count in run.losses) < steps - 2


@pytest.mark.parametrize(
    "words", [(), RESTLESS, ("micro_batch_size=2", "task.shortcut=true")], ids=str
)
def test_eagerly(words):
    run = Run(*FEW, *words)
    check_each_step(run, 20)
    assert Run(*FEW, *words).to(20).bits() == run.bits()


@pytest.mark.slow
def test_compiled():
    run = Run(*FEW, compiled=True)
    check_each_step(run, 20)
    assert Run(*FEW, compiled=True).to(20).bits() == run.bits()


@pytest.mark.parametrize("layout", [(), ("parallel.shard=2",)], ids=str)
def test_neither_a_stop_nor_the_sink_size_changes_a_bit(layout, tmp_path):
    words = (*FEW, *layout, "device=cpu", "log_every=1", "sink.compile=false", "schedule=constant")
    fit(whole := tmp_path / "whole", *words, "steps=20")
    fit(parts := tmp_path / "parts", *words, "steps=11", "sink.size=1")
    fit(parts, *words, "steps=20", "sink.size=3")

    assert weights(parts) == weights(whole)
    assert logged(parts) == logged(whole) and 2 < len(logged(whole)) < 18
    assert not support.events(whole, "fault")
