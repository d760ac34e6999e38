"""The eager step's shortcuts: a replayed pass, a fused update, and oneDNN's dense layers."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import dropout, linear
from torch.utils.checkpoint import checkpoint

from tests import support
from tests.engine.precision.running import MLP, RESTLESS, Run, plan_of
from trainer.builder import assembly
from trainer.builder.autos import replays_passes
from trainer.config.request import load_request
from trainer.engine.fast_kernels import FastKernels
from trainer.launch.preparation import prepare_run
from trainer.models import dense
from trainer.optim.fused import FusedAdam
from trainer.rundir.paths import RunDir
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


def slope(x, w, b):
    return torch.autograd.grad(linear(x, w).tanh().sum(), x, create_graph=True)[0]


def tangent(x, w, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(linear(forward_ad.make_dual(x, x.detach()), w)).tangent


def checkpointed(x, w, b):
    return checkpoint(lambda: linear(dropout(linear(x, w, b[:256])), w), use_reentrant=False)


@pytest.mark.parametrize(
    "forward",
    [
        slope,
        tangent,
        checkpointed,
        lambda x, w, b: torch.vmap(lambda row: linear(row, w))(x),
        lambda x, w, b: torch.func.grad(lambda rows: linear(rows, w).tanh().sum())(x),
        lambda x, w, b: linear(x, w, b[::2]),
        lambda x, w, b: linear(x.view(2, 4, 256), w).relu_(),
        lambda x, w, b: linear(x[:, ::2], w.T[:, ::2]),
    ],
)
def test_whatever_a_model_does_with_a_dense_layer_has_torchs_gradients(forward, monkeypatch):
    monkeypatch.setattr(dense, "is_amd_with_avx512", torch.backends.mkldnn.is_available)
    found = []
    for mode in (nullcontext(), FastKernels(torch.arange(8))):
        torch.manual_seed(0)
        leaves = torch.randn(8, 256), torch.randn(256, 256) / 16, torch.randn(512)
        with mode:
            output = forward(*(leaf.requires_grad_() for leaf in leaves))
        gradients = torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)
        found.append([output, *gradients])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_recomputed_layers_keep_their_kernels_and_noise(monkeypatch):
    monkeypatch.setattr(dense, "is_amd_with_avx512", torch.backends.mkldnn.is_available)
    once, twice = (Run(*WIDE, EAGER, f"recompute={on}").to(2) for on in ("false", "true"))
    assert once.bits() == twice.bits()


def test_a_run_stored_without_the_key_resumes_without_them_and_reports_no_change(tmp_path):
    run = RunDir(tmp_path)
    begun = prepare_run(load_request([*MLP, "device=cpu", "steps=2", f"run_dir={tmp_path}"]))
    begun.plan.dataset.preprocessing.save(run.preprocessing)
    begun.request.save(run)
    run.config.write_text(run.config.read_text().replace("  fast_kernels: true\n", ""))
    request = prepare_run(load_request([f"run_dir={tmp_path}"])).request
    assert request.spec.sink.fast_kernels is False and request.changes == []


@pytest.mark.parametrize("more", [(), ("model.freeze=['0.*']",)])
def test_channels_last_gives_the_same_gradient(tmp_path, more):
    pixels = np.random.default_rng(0).normal(size=(40, 2, 8, 8)).astype(np.float32)
    np.savez(path := tmp_path / "made.npz", x=pixels, y=np.arange(40) % 3)
    stage = "{type:conv,channels:8},group_norm,batch_norm,tanh,max_pool,dropout"
    layers = f"model.layers=[{stage},{stage},flatten,linear]"
    words = f"data.path={path}", "model=sequential", layers, *more, EAGER
    fast, plain = (Run(*words, f"sink.fast_kernels={on}") for on in ("auto", "false"))
    torch.testing.assert_close(fast.sink.gradients(1), plain.sink.gradients(1))
    torch.testing.assert_close(fast.to(2).losses[0], plain.to(2).losses[0], rtol=1e-5, atol=0)
