"""The engine against a plain PyTorch loop that is given the same weights and batches."""

import math

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from trainer.builder.assembly import ReplicatedAssembly
from trainer.builder.plan import build_plan
from trainer.config.request import load_request
from trainer.distributed.group import Group
from trainer.engine import feed
from trainer.engine.order import batch_of
from trainer.process.heartbeat import Heartbeat

ROWS, BATCH, EPOCHS = 75, 16, 5
STEPS = EPOCHS * math.ceil(ROWS / BATCH)
GROUPS = "optimizer.groups=[{match:'*.bias',weight_decay:0},{match:'fc2.*',lr:0.005}]"


def grouped(model):
    return [
        {"params": [model[0].weight]},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0},
        {"params": [model[2].weight], "lr": 0.005},
    ]


# Each case is the config, and the same in torch.optim. These also run compiled.
FULL = {
    "adamw": (
        f"optimizer=adamw optimizer.weight_decay=0.3 optimizer.clip_norm=0.5 {GROUPS}",
        lambda model: optim.AdamW(grouped(model), 0.02, weight_decay=0.3),
    ),
    "adam": (
        "optimizer=adam optimizer.weight_decay=0.1 optimizer.betas=[0.8,0.9] optimizer.eps=1e-3",
        lambda model: optim.Adam(model.parameters(), 0.02, (0.8, 0.9), 1e-3, weight_decay=0.1),
    ),
    "sgd-nesterov": (
        "optimizer=sgd optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=0.1 "
        f"optimizer.clip_norm=0.5 micro_batch_size=6 {GROUPS}",
        lambda model: optim.SGD(grouped(model), 0.02, 0.9, weight_decay=0.1, nesterov=True),
    ),
    "rmsprop": (
        "optimizer=rmsprop optimizer.alpha=0.9 optimizer.momentum=0.5 optimizer.weight_decay=0.1",
        lambda model: optim.RMSprop(model.parameters(), 0.02, 0.9, weight_decay=0.1, momentum=0.5),
    ),
    "adagrad": (
        "optimizer=adagrad optimizer.weight_decay=0.1",
        lambda model: optim.Adagrad(model.parameters(), 0.02, weight_decay=0.1),
    ),
}
CASES = FULL | {
    "adamw-defaults": ("", lambda model: optim.AdamW(model.parameters(), 0.02)),
    "adamw-micro": ("micro_batch_size=5", lambda model: optim.AdamW(model.parameters(), 0.02)),
    "adam-defaults": ("optimizer=adam", lambda model: optim.Adam(model.parameters(), 0.02)),
    "sgd-defaults": ("optimizer=sgd", lambda model: optim.SGD(model.parameters(), 0.02)),
    "sgd-momentum": (
        "optimizer=sgd optimizer.momentum=0.9",
        lambda model: optim.SGD(model.parameters(), 0.02, momentum=0.9),
    ),
    "rmsprop-defaults": ("optimizer=rmsprop", lambda m: optim.RMSprop(m.parameters(), 0.02)),
    "adagrad-defaults": ("optimizer=adagrad", lambda m: optim.Adagrad(m.parameters(), 0.02)),
    "frozen": (
        "model.freeze=[fc1.*] optimizer.clip_norm=0.5",
        lambda model: optim.AdamW(model[2].parameters(), 0.02),
    ),
}


@pytest.fixture
def plan_for(tmp_path):
    features = np.random.default_rng(0).normal(size=(ROWS, 5))
    lines = (",".join([*map(str, row), "xyz"[row[:3].argmax()]]) for row in features)
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,d,e,label", *lines]))
    # tanh has no kink at which rounding could send the two loops different ways.
    common = (
        "data.path=t.csv data.label=label data.valid=0 model.hidden=[7] model.activation=tanh "
        f"batch_size={BATCH} epochs={EPOCHS} log_every=1 schedule=cosine optimizer.lr=0.02"
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda keys: build_plan(load_request(f"{common} {keys}".split(), tmp_path).spec, None)
    torch.set_num_threads(threads)


def plain_loop(plan, make_optimizer):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    for own, given in zip(model.parameters(), plan.model.parameters(), strict=True):
        own.requires_grad_(given.requires_grad).data.copy_(given.data)
    optimizer = make_optimizer(model)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    inputs, targets = (torch.tensor(plan.dataset.train.arrays[n]) for n in ("inputs", "target"))
    losses = []
    for step in range(1, STEPS + 1):
        batch = batch_of(plan.spec.seed, plan.timeline, step)
        loss = functional.cross_entropy(model(inputs[batch]), targets[batch])
        optimizer.zero_grad()
        loss.backward()
        if limit := plan.spec.optimizer.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses, nn.utils.parameters_to_vector(model.parameters()).detach()


def engine(plan, compiled=False):
    assembly, rows = ReplicatedAssembly(plan, torch.device("cpu"), Heartbeat()), []
    if compiled:
        assembly.sink(ranks=1).compile()
    assembly.loop(Group(), [], [], lambda: False, lambda new, lap: rows.extend(new)).run()
    weights = nn.utils.parameters_to_vector(plan.model.parameters()).detach()
    return [row["train/loss"] for row in rows], weights


@pytest.mark.parametrize(
    ("case", "mode"), [*((c, "eager") for c in CASES), *((c, "compiled") for c in FULL)]
)
def test_the_engine_matches_a_plain_loop(case, mode, plan_for):
    keys, make_optimizer = CASES[case]
    expected_losses, expected_weights = plain_loop(plan_for(keys), make_optimizer)
    losses, weights = engine(plan_for(keys), compiled=mode == "compiled")
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)


def test_the_comparison_can_tell_a_missing_clip(plan_for):
    _, clipped = engine(plan_for("optimizer.clip_norm=0.5"))
    _, unclipped = engine(plan_for(""))
    assert (clipped - unclipped).abs().max() > 1e-3


def test_micro_batches_draw_the_dropout_of_the_whole_batch(plan_for):
    _, whole = engine(plan_for("model.dropout=0.5"))
    _, pieces = engine(plan_for("model.dropout=0.5 micro_batch_size=3"))
    torch.testing.assert_close(pieces, whole, rtol=0, atol=1e-5)
    assert (whole - engine(plan_for(""))[1]).abs().max() > 1e-3


@pytest.mark.parametrize(
    "keys",
    ["", "sink.resident=false sink.prefetch=0", "sink.resident=false sink.prefetch=3 sink.size=2"],
)
def test_feeding_in_many_small_blocks_changes_no_bit(keys, plan_for, monkeypatch):
    common = "model.dropout=0.5 micro_batch_size=6"
    expected_losses, expected_weights = engine(plan_for(common))
    monkeypatch.setattr(feed, "MAX_BLOCK_STEPS", 3)
    losses, weights = engine(plan_for(f"{common} {keys}"))
    assert losses == expected_losses
    assert torch.equal(weights, expected_weights)
