"""Recomputation trades arithmetic for memory, and changes no bit."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.engine.precision.running import Run
from trainer.engine.pass_context import PassContext
from trainer.errors import InputError


@pytest.mark.parametrize(
    ("model", "choice", "words"),
    [
        ("mlp", "true", "micro_batch_size=6"),
        ("mlp", "[BatchNorm1d,'dropout*']", ""),
        ("tabular", "true", ""),
        ("cnn", "true", "precision=bf16"),
        ("resnet", "true", "model.freeze=['layer1.*']"),
        ("gpt", "true", "precision=bf16 precision.keep_fp32=[Attention]"),
        ("gpt", "[blocks.1,Attention]", "precision=fp16 precision.loss_scale=64"),
    ],
)
def test_it_changes_no_bit(models, model, choice, words):
    plain, recomputing = (
        Run(*models[model], *words.split(), f"recompute={how}").to(3) for how in ("false", choice)
    )
    assert recomputing.losses == plain.losses
    assert recomputing.bits() == plain.bits()


@pytest.mark.parametrize("model", ["mlp", "resnet", "gpt"])
def test_it_keeps_less_and_computes_more(models, model):
    def cost(choice):
        run, kept = Run(*models[model], f"recompute={choice}"), []

        def keep(tensor):
            kept.append(tensor.nbytes)
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        with FlopCounterMode(display=False) as counter, hooks:
            run.sink.gradients(1)
        return sum(kept), counter.get_total_flops()

    (bytes_before, flops_before), (bytes_after, flops_after) = cost("false"), cost("true")
    assert bytes_after < 0.8 * bytes_before
    assert flops_before < flops_after < 1.5 * flops_before


def test_a_layer_that_reads_its_own_buffer_sees_the_same_one_again():
    def passed(recompute):
        torch.manual_seed(0)
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        model = nn.Sequential(nn.Sequential(layer, nn.RReLU()))
        pass_context = PassContext(model, recompute=recompute)
        with pass_context.installed():
            with pass_context.forward_pass(torch.arange(3)):
                outputs = model(torch.randn(3, 4))
            outputs.square().sum().backward()
        return [p.grad for p in model.parameters()], model.state_dict()

    torch.testing.assert_close(passed(["0"]), passed(False), rtol=0, atol=0)


def test_a_model_without_blocks_is_asked_for_names():
    with pytest.raises(InputError, match=r"no stack of blocks.*out_proj"):
        PassContext(nn.MultiheadAttention(2, 1), recompute=True)
