"""fp16's loss scale: MindSpore's decisions, and what a skipped update leaves alone."""

import json
import math

import pytest
import torch

from tests import support
from tests.engine.precision.running import MLP, RESTLESS, Run
from trainer.engine.loss_scale import LossScaler
from trainer.engine.sink import BadStepError
from trainer.engine.update import Contribution, Update, Verdict, new_update_state
from trainer.errors import RunError
from trainer.optim.optimizer import RuleOptimizer
from trainer.schema.optimizer import AdamWSpec, GroupSpec
from trainer.schema.precision import EmaSpec, Fp16Spec

ADAMW = AdamWSpec(lr=0.1, groups=[GroupSpec(match="b", lr=0.3)])


def updated(precision, gradients, sink_size, schedule=lambda step: 1.0):
    """Two weights after these gradients, the rows of the steps that count, and the verdict."""
    optimizer = RuleOptimizer(ADAMW, dict.fromkeys("ab", torch.Size([1])))
    scaler, rows, one = LossScaler(precision, terms=1), [], torch.ones(())
    state = new_update_state(torch.ones(2), {}, optimizer, scaler, EmaSpec())
    update = Update(optimizer, None, scaler, EmaSpec())
    step_tables = update.new_step_tables(sink_size, torch.device("cpu"))
    for first in range(1, len(gradients) + 1, sink_size):
        steps = range(first, min(first + sink_size, len(gradients) + 1))
        update.prepare(state, step_tables, steps, 0, schedule)
        for step in steps:
            scaled = gradients[step - 1] * scaler.factor(state.scaling)
            update.apply(state, step_tables, Contribution(scaled, [], one, one))
        outcome = update.outcome(step_tables, len(steps))
        rows += outcome.scaling
        if outcome.verdict:
            break
    return state.weights, rows, outcome.verdict


@pytest.mark.parametrize("kind", ["dynamic", "fixed"])
def test_every_decision_is_mindspores(kind):
    recorded = json.loads(support.shared("mindspore/loss_scale.json").read_text())
    assert set(recorded) == {"mindspore", "dynamic", "fixed"}
    assert recorded[kind]
    for case in recorded[kind]:
        options = {"loss_scale": 128 if kind == "fixed" else "dynamic"} | case["options"]
        gradients = torch.ones(case["steps"], 2)
        gradients[[step - 1 for step in case["overflow_at"]], 1] = math.inf
        _, rows, verdict = updated(Fp16Spec(**options), gradients, sink_size=300)

        scales = [case["initial_scale"], *(row["loss_scale"] for row in rows)]
        changes = [[n, scales[n]] for n in range(1, len(scales)) if scales[n] != scales[n - 1]]
        assert changes == case["changes"], case["name"]
        assert verdict is (Verdict.OVERFLOWING if case["error_at"] else Verdict.GOOD)
        assert len(rows) == (case["error_at"] - 1 if case["error_at"] else case["steps"])
        assert rows[-1]["skipped_updates"] == sum(n <= len(rows) for n in case["overflow_at"])


@pytest.mark.parametrize("seed", range(5))
def test_an_overflow_moves_the_schedule_but_not_the_bias_correction(seed):
    random = torch.Generator().manual_seed(seed)
    gradients = torch.randn(25, 2, generator=random)
    gradients[torch.rand(25, generator=random) < 0.4, 0] = math.nan
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    reference = torch.optim.AdamW([{"params": [a]}, {"params": [b]}])
    for step, gradient in enumerate(gradients, start=1):
        if gradient.isfinite().all():
            a.grad, b.grad = gradient.split(1)
            for group, peak in zip(reference.param_groups, (0.1, 0.3), strict=True):
                group["lr"] = peak / step
            reference.step()

    results = [updated(Fp16Spec(), gradients, n, lambda step: 1 / step)[0] for n in (1, 7, 25)]

    torch.testing.assert_close(results[0], torch.cat([a, b]).detach())
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_scale_never_becomes_infinite():
    precision = Fp16Spec(scale_window=1, scale_factor=2**16)
    _, rows, _ = updated(precision, torch.zeros(10, 2), sink_size=10)

    assert rows[-1] == {"loss_scale": 2.0**120, "skipped_updates": 0}


def test_an_overflow_changes_nothing_but_the_scale():
    run = Run(*MLP, "precision=fp16", "ema.decay=0.9")
    before = run.bits()
    after = run.to(1).bits()

    assert run.norms == [None]
    assert run.scaling == [{"loss_scale": 2.0**23, "skipped_updates": 1}]
    assert all("loss_scale" in name for name in before if before[name] != after[name])


def test_the_scale_saves_gradients_that_fp16_would_lose():
    def first_layer_gradient(*words):
        run = Run(*MLP, *words)
        run.learner.current["fc3.weight"].mul_(1e-7)
        return run.sink.gradients(1)["fc1.weight"]

    exact, fp16 = first_layer_gradient(), ("precision=fp16", "precision.keep_fp32=[fc3]")
    lost, saved = (
        (first_layer_gradient(*fp16, f"precision.loss_scale={scale}") - exact).norm()
        for scale in (1, 2**20)
    )
    assert saved < lost / 3


def test_sinks_change_no_bit():
    runs = [Run(*MLP, *RESTLESS, "micro_batch_size=6").to(25, size) for size in (1, 7)]

    assert None in runs[0].norms[10:]
    assert runs[0].scaling == runs[1].scaling
    assert runs[0].bits() == runs[1].bits()


def test_the_1001st_overflow_in_a_row_ends_the_run():
    run = Run(*MLP, "precision=fp16", "precision.loss_scale=1e12")
    run.learner.update_state.scaling["overflows_in_a_row"].fill_(995)

    with pytest.raises(RunError, match=r"1,001 steps in a row, up to step 6.*precision.loss_scale"):
        run.to(10)
    assert len(run.losses) == 5


def test_a_nonfinite_loss_is_a_fault_and_leaves_the_scale():
    run = Run(*MLP, "precision=fp16")
    run.learner.current["fc3.bias"].fill_(1e5)

    with pytest.raises(BadStepError) as caught:
        run.to(3)
    assert (caught.value.step, caught.value.verdict) == (1, Verdict.NONFINITE)
    assert run.learner.scaling() == {"loss_scale": 2.0**24, "skipped_updates": 0}


def test_an_overflow_that_may_not_be_dropped_is_a_fault():
    fixed = "precision=fp16", "precision.loss_scale=1e12", "precision.drop_overflow_update=false"
    run = Run(*MLP, *fixed)

    with pytest.raises(BadStepError):
        run.to(1)
    assert run.learner.weights.isfinite().all()
