"""The eager step's shortcuts: a replayed pass, a fused update, and oneDNN's dense layers."""

import pytest
import torch

from tests import support
from tests.engine.precision.running import MLP, RESTLESS, Run, plan_of
from trainer.builder import assembly
from trainer.builder.autos import replays_passes
from trainer.models import dense
from trainer.optim.fused import FusedAdam
from trainer.runtime.replay import Replay, as_one_operator

EAGER = "sink.compile=false"
GROUPS = "optimizer.groups=[{match: '*.bias', lr: 0.01, weight_decay: 0}]"
WIDE = (*MLP, "model.hidden=[520]", "model.norm=none")


def count_forwards(run):
    calls = []
    run.learner.model.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(
    "words",
    [
        (*MLP, "batch_size=500"),  # an epoch ends with padding
        (*MLP, *RESTLESS, "ema.decay=0.9"),
        (*MLP, "precision=bf16", "recompute=true", "sink.resident=false"),
        (*WIDE, "optimizer=muon"),
        (*MLP, "data.fold=all", "data.folds=2", "task.loss=focal"),
        (f"data.path={support.DIGITS}", "data.label=label", "data.valid=0.2", "batch_size=8"),
    ],
)
def test_a_replayed_pass_has_the_bits_of_an_eager_one(words, monkeypatch):
    monkeypatch.setattr(dense, "is_amd_with_avx512", torch.backends.mkldnn.is_available)
    replayed = Run(*words, EAGER)
    monkeypatch.setattr(assembly, "replays_passes", lambda plan: False)
    eager = Run(*words, EAGER)
    calls = count_forwards(replayed), count_forwards(eager)
    assert replayed.to(7, sink_size=3).losses == eager.to(7).losses
    assert replayed.bits() == eager.bits()
    assert not calls[0] and (calls[1] or "data.fold=all" in words)


@pytest.mark.parametrize(
    "words",
    [
        ("sink.fast_kernels=false",),
        ("task.loss._target_=torch.nn.CrossEntropyLoss",),
        ("model.hidden=[4000,4000]",),
    ],
)
def test_only_small_passes_of_our_own_code_are_replayed(words):
    assert not replays_passes(plan_of(*MLP, EAGER, *words))


def test_a_replay_follows_its_inputs_and_starts_what_it_changes_afresh():
    values = torch.arange(6.0)

    def function():
        total = torch.zeros(2).add_(values.view(2, 3).T.sum(0))
        return total * as_one_operator(lambda t: torch.tensor(t.tolist()[-1]), values[1:])

    replay = Replay(function)
    for _ in range(2):
        values.mul_(2)
        assert replay().tolist() == function().tolist()


@pytest.mark.parametrize("steered", [torch.Tensor.item, torch.nonzero, torch.rand_like])
def test_what_values_or_chance_steer_is_not_replayed(steered):
    with pytest.raises(NotImplementedError):
        Replay(lambda: steered(torch.ones(1)))


@pytest.mark.parametrize(
    "words",
    [
        (GROUPS, "optimizer.clip_norm=0.1", "ema.decay=0.9"),
        ("optimizer=adam", "optimizer.weight_decay=0.1", "optimizer.eps=1e-3"),
        (*RESTLESS, "optimizer.eps=1e-2"),
    ],
)
def test_fast_kernels_differ_only_in_rounding(words, monkeypatch):
    monkeypatch.setattr(dense, "is_amd_with_avx512", torch.backends.mkldnn.is_available)
    fast, plain = (
        Run(*WIDE, "model.activation=tanh", EAGER, *words, f"sink.fast_kernels={on}").to(12)
        for on in ("auto", "false")
    )
    assert [isinstance(run.learner.optimizer, FusedAdam) for run in (fast, plain)] == [True, False]
    assert fast.scaling == plain.scaling
    states = (dict(run.learner.state.tensors) for run in (fast, plain))
    torch.testing.assert_close(*states, rtol=1e-3, atol=2e-5)
