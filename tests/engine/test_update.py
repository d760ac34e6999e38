"""The one update, on plain numbers and as a traced graph, through steps of every kind."""

import math
from random import Random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from trainer.engine.loss_scale import LossScaler
from trainer.engine.update import Contribution, Update, Verdict, new_update_state
from trainer.optim.custom import CustomOptimizer
from trainer.optim.optimizer import RuleOptimizer
from trainer.schema.optimizer import (
    AdagradSpec,
    AdamWSpec,
    CustomOptimizerSpec,
    GroupSpec,
    RmspropSpec,
    SgdSpec,
)
from trainer.schema.precision import EmaSpec, Fp16Spec

SHAPES = {"a": torch.Size([5]), "b": torch.Size([2])}
ADAMW = AdamWSpec(lr=0.1, clip_norm=0.5, groups=[GroupSpec(match="b", lr=0.3)])
FP16 = Fp16Spec(scale_window=2)
SETTINGS = {
    "adamw": (ADAMW, None, EmaSpec(decay=0.9)),
    "sgd": (SgdSpec(momentum=0.9, nesterov=True), None, EmaSpec()),
    "rmsprop": (RmspropSpec(), Fp16Spec(loss_scale=8), EmaSpec(decay=0.5, warmup=False)),
    "adagrad": (AdagradSpec(), None, EmaSpec()),
    "fp16": (ADAMW, FP16, EmaSpec(decay=0.9)),
}


def contribution(kind, seed):
    random = torch.Generator().manual_seed(seed)
    gradient, change = torch.randn(7, generator=random), torch.randn(3, generator=random)
    count = 1 + 9 * torch.rand((), generator=random)
    loss = count * (1 + torch.rand((), generator=random))
    if kind == "empty":
        gradient, change, loss, count = (0 * tensor for tensor in (gradient, change, loss, count))
    if kind == "overflow":
        gradient[3] = math.inf
    loss = loss * {"nan": math.nan, "spike": 100}.get(kind, 1)
    return Contribution(gradient, [change, count.clone()], loss, count, [loss / 3])


class Stepper:
    def __init__(self, optimizer, precision, ema, traced=False):
        kind = CustomOptimizer if isinstance(optimizer, CustomOptimizerSpec) else RuleOptimizer
        optimizer = kind(optimizer, SHAPES)
        scaler = precision and LossScaler(precision, terms=8)
        self.update = Update(optimizer, 10.0, scaler, ema)
        buffers = {"mean": torch.zeros(3), "calls": torch.tensor(0)}
        self.state = new_update_state(torch.ones(7), buffers, optimizer, scaler, ema)
        self.tables = self.update.new_step_tables(50, torch.device("cpu"), terms=1)
        self._apply = self._traced() if traced else self.update.apply

    def _traced(self):
        tensors, tree = tree_flatten((self.state, self.tables, contribution("good", 0)))

        def flat(*tensors):
            self.update.apply(*tree_unflatten(tensors, tree))

        graph = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
        return lambda *operands: graph(*tree_leaves(operands))

    def take(self, steps, sink_size=50, schedule=lambda step: 1.0):
        """`steps` are (kind, seed). Returns what each completed one logged, and the verdict."""
        logged = []
        for done in range(0, len(steps), sink_size):
            sink = steps[done : done + sink_size]
            empty = sum(not losses[1] for losses, *_ in logged)
            numbers = range(done + 1, done + len(sink) + 1)
            self.update.prepare(self.state, self.tables, numbers, empty, schedule)
            for step in sink:
                self._apply(self.state, self.tables, contribution(*step))
            found = self.update.outcome(self.tables, len(sink))
            scaling = found.scaling or [None] * len(found.norms)
            logged += zip(found.losses, found.norms, scaling, strict=True)
            if found.verdict:
                break
        return logged, found.verdict

    def bits(self):
        return [tensor.numpy().tobytes() for tensor in tree_leaves(self.state)]


def some_steps(random, fp16):
    kinds = ["good", "good", "empty", *["overflow"] * fp16]
    return [(kind, random.randrange(10**6)) for kind in random.choices(kinds, k=20)]


@pytest.mark.parametrize("name", SETTINGS)
def test_the_plain_and_the_traced_form_give_the_same_bits(name):
    plain, traced = Stepper(*SETTINGS[name]), Stepper(*SETTINGS[name], traced=True)
    random, fp16 = Random(name), SETTINGS[name][1] is not None
    endings = {"good": Verdict.GOOD, "nan": Verdict.NONFINITE, "spike": Verdict.SPIKE}
    endings["overflow"] = Verdict.GOOD if fp16 else Verdict.NONFINITE
    for ending, verdict in endings.items():
        steps = [*some_steps(random, fp16), (ending, 0), ("good", 1)]
        for stepper in (plain, traced):  # as each round counts its steps from 1
            stepper.state.scaling.get("skipped", torch.zeros(())).zero_()
        logged = plain.take(steps, random.randint(1, 9), lambda step: 1 / step)
        assert traced.take(steps, random.randint(1, 30), lambda step: 1 / step) == logged
        assert (len(logged[0]), logged[1]) == (20 if verdict else 22, verdict)
        assert traced.bits() == plain.bits()


@pytest.mark.parametrize("sink_size", [1, 3, 50])
@pytest.mark.parametrize("name", [*SETTINGS, "torch"])
def test_empty_steps_are_as_if_they_had_not_been(name, sink_size):
    nadam = CustomOptimizerSpec(target="torch.optim.NAdam")
    settings = SETTINGS.get(name, (nadam, None, EmaSpec()))
    steps = [("empty", 0), *some_steps(Random(sink_size), settings[1] is not None)]
    with_them, without = Stepper(*settings), Stepper(*settings)

    logged, verdict = with_them.take(steps, sink_size)
    without.take([step for step in steps if step[0] != "empty"])

    assert (len(logged), verdict) == (21, Verdict.GOOD)
    assert with_them.bits() == without.bits() != Stepper(*settings).bits()
