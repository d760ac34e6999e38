"""A large model's eager step adds its gradients up in place, and updates in pieces."""

import pytest
import torch

from tests.engine.precision.running import MLP, RESTLESS, Run
from tests.ratings import ratings_run
from trainer.engine import piecewise

GROUPS = "optimizer.groups=[{match: '*.bias', lr: 0.01}]"


def assert_same_bits_in_pieces(monkeypatch, *words):
    # A fused update rounds the last few numbers of each piece otherwise.
    words = *words, "sink.compile=false", "sink.fast_kernels=false"
    whole = Run(*words).to(8)
    monkeypatch.setattr(piecewise, "PIECE", 100)
    cut = Run(*words).to(8)
    assert cut.sink._step.is_large and not whole.sink._step.is_large
    assert (cut.losses, cut.norms, cut.scaling) == (whole.losses, whole.norms, whole.scaling)
    states = (dict(run.learner.state.tensors) for run in (cut, whole))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    "words",
    [
        (GROUPS, "optimizer.clip_norm=0.1", "ema.decay=0.9"),
        ("micro_batch_size=6", "optimizer=sgd", *RESTLESS),
        ("micro_batch_size=6", "parallel.reproducible=true"),
        ("optimizer=muon", "recompute=true"),
        ("optimizer.centralize=true",),
        ("optimizer._target_=torch.optim.NAdam",),
    ],
)
def test_it_has_the_bits_of_a_small_ones(words, monkeypatch):
    assert_same_bits_in_pieces(monkeypatch, *MLP, *words)


@pytest.mark.parametrize("words", [(), (GROUPS, "ema.decay=0.9")])
def test_with_fast_kernels_it_differs_only_in_rounding(words, monkeypatch):
    words = *MLP, "model.norm=none", "sink.compile=false", *words
    whole = Run(*words).to(8)
    monkeypatch.setattr(piecewise, "PIECE", 100)
    states = (dict(run.learner.state.tensors) for run in (Run(*words).to(8), whole))
    torch.testing.assert_close(*states)


def test_and_so_with_embedding_tables(ratings, monkeypatch):
    assert_same_bits_in_pieces(monkeypatch, *ratings_run(ratings, 32), "micro_batch_size=4")
