"""Muon against `torch.optim`, and which parameters it takes."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from tests.optim.test_optimizers import engine
from tests.support import DIGITS
from trainer.builder.plan import build_plan
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.models.token_head import SMALL_VOCABULARY, TokenHead
from trainer.optim import build_optimizer
from trainer.optim.matrices import find_matrices
from trainer.optim.optimizer import by_name
from trainer.optim.orthogonalize import orthogonalize
from trainer.schema.optimizer import MuonSpec


class Odd(nn.Module):
    """Neither its names nor its order tell the roles."""

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(6, 3)  # a head
        self.b = nn.Parameter(torch.randn(6, 2))  # another
        self.c = nn.Embedding(9, 6)
        self.d = nn.Parameter(torch.randn(4, 6))  # positions
        self.e = nn.Conv1d(4, 4, 3, padding=1)
        self.f = nn.LayerNorm((4, 6))
        self.g = nn.Parameter(torch.randn(2, 6, 6))  # a stack
        self.head = nn.Linear(6, 20)
        self.output = nn.Linear(20, 6)
        self.same = nn.Linear(6, 6, bias=False)
        self.gate = nn.Linear(6, 1)

    def forward(self, tokens):
        states = self.f(self.e(self.c(tokens) + self.d))
        states = states + self.output(self.head(states).relu()) * self.gate(states)
        states = self.same(torch.einsum("btw,kvw->btv", states, self.g.double().float()))
        second = states.new_zeros(len(tokens), 4, 3)
        second[..., 1:] = states @ self.b
        return {"first": self.a(states).log_softmax(2), "second": second}


TOKENS = torch.arange(8).view(2, 4)
HIDDEN = {
    "g": (6, 6),
    "e.weight": (4, 12),
    "head.weight": (20, 6),
    "output.weight": (6, 20),
    "same.weight": (6, 6),
}


def muon_for(model, *inputs, **keys):
    spec = MuonSpec.model_validate(keys)
    return build_optimizer(spec, model, lambda: find_matrices(model, lambda: model(*inputs)))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_roles_follow_from_what_a_parameter_does(device):
    assert muon_for(Odd().to(device), TOKENS.to(device)).matrices == HIDDEN


@pytest.mark.parametrize("vocabulary", [9, SMALL_VOCABULARY + 1])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_token_head_ends_the_hidden_layers(vocabulary, frozen):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(vocabulary, 4)
            self.last = TokenHead(4, vocabulary).requires_grad_(not frozen)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
            self.memory = nn.GRU(4, 4, batch_first=True)
            self.unused = nn.Linear(4, 4)

        def forward(self, tokens):
            states = self.tokens(tokens)
            states = states + self.attention(states, states, states)[0] + self.memory(states)[0]
            return self.last(states, tokens)

    assert set(muon_for(Model(), TOKENS).matrices) == {
        *("attention.in_proj_weight", "attention.out_proj.weight", "unused.weight"),
        *("memory.weight_ih_l0", "memory.weight_hh_l0"),
    }


def test_groups_override_the_roles():
    groups = [{"match": "a.weight", "rule": "muon"}, {"match": "[eg]*", "rule": "adamw"}]
    chosen = muon_for(Odd(), TOKENS, groups=[*groups, {"match": "same.*", "lr": 0.1}]).matrices
    assert set(chosen) == {"a.weight", "head.weight", "output.weight", "same.weight"}


def test_what_muon_cannot_update_is_refused():
    with pytest.raises(InputError, match=r"a\.bias is no matrix"):
        muon_for(Odd(), TOKENS, groups=[{"match": "a.*", "rule": "muon"}])
    with pytest.raises(InputError, match="none is trained here"):
        muon_for(nn.Sequential(nn.Linear(4, 3)), TOKENS.float())


def ours(model, gradients, **keys):
    muon = muon_for(model, TOKENS, **keys)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    slots = muon.new_slots(weights)
    for update, gradient in enumerate(gradients, start=1):
        numbers = torch.tensor(muon.numbers(update, 1 / update)).unbind()
        muon.update(weights, gradient.clone(), slots, numbers)
    assert sum(map(len, slots)) == 2 * len(weights) - sum(
        model.get_parameter(n).numel() for n in HIDDEN
    )
    return weights


def torchs(model, gradients, lr, weight_decay, **keys):
    """torch's Muon takes single matrices, so it gets views."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()

    def parted(flat):
        views = by_name(flat, shapes)
        matrices = [one for n, shape in HIDDEN.items() for one in views[n].view(-1, *shape)]
        return matrices, [view for name, view in views.items() if name not in HIDDEN]

    matrices, others = parted(weights)
    both = [
        optim.Muon(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw", **keys),
        optim.AdamW(others, lr, weight_decay=weight_decay),
    ]
    for update, gradient in enumerate(gradients, start=1):
        for optimizer, own in zip(both, parted(gradient), strict=True):
            (group,) = optimizer.param_groups
            group["lr"] = lr / update
            for parameter, its_gradient in zip(group["params"], own, strict=True):
                parameter.grad = its_gradient
            optimizer.step()
    return weights


@pytest.mark.parametrize("keys", [{}, {"momentum": 0.6, "nesterov": False}, {"ns_steps": 7}])
def test_it_matches_torchs_muon_and_adamw(keys, monkeypatch):
    torch.manual_seed(0)
    model, keys = Odd(), {"lr": 0.05, "weight_decay": 0.2, **keys}
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    gradients = torch.randn(6, len(start))
    moved = ours(model, gradients, **keys) - start
    in_bfloat16 = torchs(model, gradients, **keys) - start
    assert (moved - in_bfloat16).norm() < 0.03 * moved.norm()
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    torch.testing.assert_close(moved, torchs(model, gradients, **keys) - start, rtol=0, atol=1e-5)


@pytest.mark.parametrize("steps", [5, 20])
@pytest.mark.parametrize("seed", range(4))
def test_orthogonalizing_stays_bounded_at_any_rank_and_scale(seed, steps):
    draw = torch.Generator().manual_seed(seed)
    rows, columns = torch.randint(2, 200, (2,), generator=draw).tolist()
    rank = [1, 2, 10, 300][seed]
    matrix = torch.randn(rows, rank, generator=draw) @ torch.randn(rank, columns, generator=draw)
    found = orthogonalize(torch.stack([matrix * scale for scale in (0, 1e-5, 1, 1e9)]), steps)
    assert not found[0].any()
    values = torch.linalg.svdvals(found[1:])
    assert values[:, 0].min() > 0.6 and values.max() < 1.25
    assert (functional.cosine_similarity(found[1:].flatten(1), matrix.flatten()[None]) > 0).all()


def test_the_native_step_follows_the_eager_one(tmp_path):
    """Its matrices are square, tall and wide, and nothing is left for AdamW."""
    words = [
        *(f"data.path={DIGITS}", "data.label=label", "model.hidden=[8,8,24]", "optimizer=muon"),
        *("model.freeze=['*.bias','fc4.*']", "model.activation=tanh", "optimizer.ns_steps=2"),
        *("steps=10", "log_every=1", "data.valid=0", "optimizer.lr=0.02"),
    ]
    (losses, weights), (compiled_losses, compiled_weights) = (
        engine(build_plan(load_request(words, tmp_path).spec), compiled)
        for compiled in (False, True)
    )
    assert compiled_losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(compiled_weights, weights, rtol=0, atol=1e-5)
