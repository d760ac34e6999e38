"""Which layers compute in which format, and what is refused."""

import pytest
import torch
from torch import nn

from tests.engine.precision.running import MLP, Run, plan_of
from trainer.engine.pass_context import PassContext
from trainer.errors import InputError
from trainer.schema.precision import Bf16Spec

LOW, FULL = torch.bfloat16, torch.float32


@pytest.mark.parametrize("model", ["mlp", "tabular", "cnn", "resnet", "gpt"])
def test_low_precision_gives_nearly_the_same_gradient(models, model):
    def gradient(*words):
        run = Run(*models[model], *words)
        found = torch.cat([g.flatten() for g in run.sink.gradients(1).values()])
        assert {t.dtype for t in run.to(1).learner.state.tensors.values()} <= {FULL, torch.int64}
        return found

    exact = gradient()
    for words in (["precision=bf16"], ["precision=fp16", "precision.loss_scale=128"]):
        assert 0 < (gradient(*words) - exact).norm() < 0.25 * exact.norm()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], [LOW, LOW, LOW]),
        (["precision.keep_fp32=[fc2]"], [LOW, FULL, LOW]),
        (["precision.keep_fp32=[fc1,'*3']"], [FULL, LOW, FULL]),
        (["precision.keep_fp32=[Linear]"], [FULL, FULL, FULL]),
        (["precision.only=[fc2]"], [FULL, LOW, FULL]),
        (["precision.only=[Linear]", "precision.keep_fp32=[fc3]"], [LOW, LOW, FULL]),
    ],
)
def test_chosen_layers_keep_their_format_and_evaluation_is_fp32(monkeypatch, words, expected):
    run = Run(*MLP, "precision=bf16", "sink.fast_kernels=false", *words)
    seen, linear = [], nn.functional.linear

    def watched(*arguments):
        seen.append((outputs := linear(*arguments)).dtype)
        return outputs

    monkeypatch.setattr(nn.functional, "linear", watched)
    learner = run.to(1).learner
    learner.forward_with(learner.current)(torch.tensor(run.plan.dataset.train.arrays["inputs"][:2]))

    assert seen == [*expected, FULL, FULL, FULL]


def test_a_list_of_layers_stands_for_its_members():
    model = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(2, 2)])})
    pass_context = PassContext(model, Bf16Spec(keep_fp32=["layers"]))

    with pass_context.installed(), pass_context.forward_pass(torch.arange(1)):
        assert model.layers[0](torch.ones(1, 2)).dtype == FULL


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("precision=bf16 precision.keep_fp32=[fc22]", 'keep_fp32.*Did you mean "fc2"'),
        ("precision=fp16 precision.only=[linear]", 'only.*Did you mean "Linear"'),
        ("recompute=[nrom1]", 'recompute.*Did you mean "norm1"'),
        ("precision.keep_fp32=[fc1]", "precision.keep_fp32"),
        ("precision=bf16 precision.loss_scale=8", "precision.loss_scale"),
        ("precision=fp16 precision.loss_scale=0.5", "precision.loss_scale"),
        ("precision=fp16 precision.loss_scale=8 precision.scale_window=5", "for a dynamic scale"),
        ("precision=fp16 precision.drop_overflow_update=false", "needs a fixed one"),
        ("ema.decay=1", "ema.decay"),
        ("ema.warmup=false", "Set ema.decay"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        plan_of(*MLP, *words.split())
