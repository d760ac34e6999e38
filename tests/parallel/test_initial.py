"""Initial weights that are made one tensor at a time."""

import pytest
import torch
from torch import nn

from tests.parallel.ranks import GPT, MLP, SHARD, plan_of
from trainer.parallel import initial


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    """Small models, treated as large ones are."""
    monkeypatch.setattr(initial, "_LARGE_BYTES", 64)
    monkeypatch.setattr(initial, "_RESIDENT_BYTES", 0)


@pytest.mark.parametrize("words", [(*GPT, "model.width=64"), (*MLP, "model.hidden=[96,96]")])
def test_they_have_the_bits_of_a_whole_model(words):
    whole = plan_of(*words, "seed=3").model
    meta_model = plan_of(*words, "seed=3", SHARD).partition.structure.meta_model
    assert all(parameter.is_meta for parameter in meta_model.initial.model.parameters())
    for name, parameter in reversed(list(whole.named_parameters())):
        assert torch.equal(meta_model.initial.value(name), parameter), name


@torch.no_grad()
def intricate():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(5)))
    nn.init.trunc_normal_(model[0].weight)
    nn.init.orthogonal_(model[1].weight)
    model[2].weight.copy_(model[0].weight.T)
    model[0].weight[3:50].mul_(2)
    model[3].weight.detach().numpy()[:10] = 7
    model[4].weight.data = model[4].weight / float(model[1].weight.norm())
    model.register_buffer("table", torch.randn(96, 96))
    return model


def test_one_tensor_may_be_made_from_another():
    with torch.random.fork_rng():
        whole, made = intricate(), initial.InitialWeights(intricate)
    for name, parameter in whole.named_parameters():
        assert torch.equal(made.value(name), parameter), name
    assert torch.equal(made.model.table, whole.table)
