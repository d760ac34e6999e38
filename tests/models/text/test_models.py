"""Our own models for text, the language model's loss, and the sink's buckets."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models.text.samples import GPT, REVIEWS, plan_of, trained
from trainer.builder.assembly import ReplicatedAssembly
from trainer.engine import compile as compiler
from trainer.engine.evaluate import evaluate
from trainer.engine.order import batch_of
from trainer.models import text_classifier
from trainer.runtime.noise import PositionalNoise
from trainer.signature import INPUTS, TARGET

SMALL = (*REVIEWS, "model.width=8", "batch_size=6")


def test_gpt_sees_no_later_token_and_ties_its_head(home):
    model = plan_of(*GPT).model.eval()
    tokens = torch.randint(2, 12, (3, 16), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))
    assert model.head.weight is model.tokens.weight


def test_padding_changes_no_output_of_the_classifier(home):
    model = plan_of(*SMALL, "model.layers=2").model.eval()
    tokens = torch.tensor([[2, 3, 4], [5, 0, 0], [0, 0, 0]])
    torch.testing.assert_close(model(functional.pad(tokens, (0, 13))), model(tokens))


def test_each_real_token_weighs_the_same_in_the_metrics(home):
    plan = plan_of(*GPT, "data.valid=0.01", "task.metrics=[perplexity,accuracy]")
    split, model = plan.dataset.valid, plan.model.eval()
    assert (split.arrays[TARGET] >= 0).sum(axis=1).tolist() == [16, 2]
    logits, targets = (
        model(torch.tensor(split.arrays[INPUTS])),
        torch.tensor(split.arrays[TARGET]).long(),
    )
    loss = functional.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1).item()
    accuracy = (logits.argmax(2) == targets).sum().item() / 18
    assert evaluate(model, plan.task, split, torch.device("cpu")) == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "accuracy": accuracy}
    )


def test_a_step_follows_the_mean_over_real_tokens_however_it_is_divided(home):
    words = (*GPT, "data.valid=0.97", "optimizer=sgd", "optimizer.lr=1", "batch_size=4")
    plan = plan_of(*words)
    inputs, targets = (
        torch.tensor(a)
        for a in (plan.dataset.train.arrays[INPUTS], plan.dataset.train.arrays[TARGET])
    )
    assert (targets >= 0).sum(dim=1).tolist() == [16, 16, 16, 9]
    logits = plan.model(inputs).transpose(1, 2)
    functional.cross_entropy(logits, targets.long(), ignore_index=-1).backward()
    learner, losses = trained(*words, "micro_batch_size=3", steps=1)
    assert losses[0][1] == 57
    for name, weight in plan.model.named_parameters():
        torch.testing.assert_close(learner.current[name], weight - weight.grad)


def test_a_batch_is_cut_to_the_bucket_of_its_longest_text(home, monkeypatch):
    plan, seen = plan_of(*SMALL), []
    forward = text_classifier.TextClassifier.forward

    def watched(model, tokens):
        if model.training:
            seen.append(tokens.shape[1])
        return forward(model, tokens)

    monkeypatch.setattr(text_classifier.TextClassifier, "forward", watched)
    trained(*SMALL, "micro_batch_size=3", steps=16)
    sizes = (plan.dataset.train.arrays[INPUTS] != 0).sum(axis=1)
    longest = [sizes[batch_of(0, plan.timeline, step)].max() for step in range(1, 17)]
    assert seen == np.repeat([8 if size <= 8 else 16 for size in longest], 2).tolist()
    assert set(seen) == {8, 16}


@pytest.mark.parametrize("words", [SMALL, (*GPT, "model.dropout=0.2", "data.stride=5")])
def test_neither_the_sink_nor_prefetching_changes_a_bit(home, words):
    whole, _ = trained(*words, steps=20)
    pieces, _ = trained(*words, "sink.resident=false", steps=20, sink_size=3)
    assert torch.equal(whole.weights, pieces.weights)


def test_a_graph_is_traced_for_each_bucket_and_computes_what_eager_does(home, graphs):
    compiled, _ = trained(*SMALL, steps=20, compiled=True)
    assert len(graphs) == 2
    eager, _ = trained(*SMALL, "sink.fast_kernels=false", steps=20)
    assert torch.equal(compiled.weights, eager.weights)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}, {"attn_mask": True}])
def test_attention_with_dropout_is_torchs_attention_in_the_mean(options):
    draw = torch.Generator().manual_seed(0)
    parts = [torch.randn(1, 2, 4, 3, generator=draw).expand(4000, -1, -1, -1) for _ in range(3)]
    if "attn_mask" in options:
        options = {"attn_mask": torch.tensor([[True, False, True, True]])}
    expected = functional.scaled_dot_product_attention(*parts, **options)[0]
    with PositionalNoise(torch.randint(2**32, (4000,), generator=draw)):
        dropped = functional.scaled_dot_product_attention(*parts, dropout_p=0.25, **options)
    assert dropped.std(dim=0).mean() > 0.1
    torch.testing.assert_close(dropped.mean(dim=0), expected, atol=0.05, rtol=0)


def test_attention_dropout_follows_the_example_and_not_its_batch():
    states = torch.randn(4, 2, 5, 3, generator=torch.Generator().manual_seed(0))

    def attend(rows):
        with PositionalNoise(torch.tensor([11, 22, 33, 44])[rows]):
            return functional.scaled_dot_product_attention(*[states[rows]] * 3, None, 0.5)

    torch.testing.assert_close(attend(slice(4))[2:], attend(slice(2, 4)))


class Restless(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + torch.randn_like(inputs) * self.training)


def test_a_model_that_uses_the_generator_repeats_itself_and_is_not_compiled(home, monkeypatch):
    monkeypatch.setattr(nn, "Linear", Restless)
    whole, _ = trained(*SMALL, "micro_batch_size=4", steps=9)
    torch.manual_seed(123)
    pieces, _ = trained(*SMALL, "micro_batch_size=4", steps=9, sink_size=2)
    assert torch.equal(whole.weights, pieces.weights)
    with pytest.raises(compiler.CompileError, match="draws random numbers") as refusal:
        ReplicatedAssembly(plan_of(*SMALL), torch.device("cpu"), None).sink(ranks=1).compile()
    assert refusal.value.inherent  # so the eager run is exact
