"""FLOPs against closed formulas, which are written out here."""

import pytest
import torch
from torch import nn

from tests import support
from tests.launcher import fit
from trainer.callbacks.flops.counting import count
from trainer.callbacks.flops.peak import known_peak

LAYERS, WIDTH, CONTEXT, BATCH = 2, 16, 32, 4
TEXT = "the quick brown fox jumps over the lazy dog. " * 40
TOKENS = BATCH * CONTEXT
# A multiplication and an addition per weight and token; attention has two products of its own.
BLOCK_FORWARD = TOKENS * (2 * 12 * WIDTH**2 + 2 * 2 * CONTEXT * WIDTH)
HEAD_FORWARD = TOKENS * 2 * WIDTH * len(set(TEXT))
GPT_FLOPS = 3 * (LAYERS * BLOCK_FORWARD + HEAD_FORWARD)


@pytest.fixture
def gpt(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return (
        *("data.path=text.txt", f"data.context={CONTEXT}", "model=gpt", "model.heads=2"),
        *(f"model.layers={LAYERS}", f"model.width={WIDTH}", f"batch_size={BATCH}"),
        *("steps=4", "device=cpu", "sink.compile=false"),
    )


def test_a_gpt_agrees_with_the_formula(tmp_path, gpt):
    printed = fit(tmp_path / "run", *gpt, "sink.size=1", "callbacks.flops.every=2")
    flops = support.summary(tmp_path / "run")["flops"]
    assert flops["model_flops"] == pytest.approx(GPT_FLOPS, rel=0.02)
    assert flops["hardware_flops"] == flops["model_flops"]
    assert flops["peak_source"] == "measured" and 0 < flops["mfu"] == flops["hfu"]
    assert printed.count("of a measured peak") == 3 and "overall  model" in printed


def test_recomputation_counts_for_the_hardware_only(tmp_path, gpt):
    words = "recompute=true", "model.dropout=0.1", "micro_batch_size=3", "callbacks.flops.peak=1e9"
    assert "of a given peak of 1 GFLOP/s" in fit(tmp_path / "run", *gpt, *words)
    flops = support.summary(tmp_path / "run")["flops"]
    assert flops["model_flops"] == pytest.approx(GPT_FLOPS, rel=0.02)
    assert flops["hardware_flops"] == pytest.approx(GPT_FLOPS + LAYERS * BLOCK_FORWARD, rel=0.02)
    assert flops["hfu"] == pytest.approx(flops["hardware_flops"] / flops["step_seconds"] / 1e9)


def test_stages_are_counted_apart():
    model = support.mlp(64, 10, hidden=[32, 16])
    counts = count(model, torch.zeros(8, 64), False, {"fc1": 0, "fc2": 1, "fc3": 2})
    # No gradient is taken for the inputs.
    assert counts == {0: 8 * 4 * 64 * 32, 1: 8 * 6 * 32 * 16, 2: 8 * 6 * 16 * 10}


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_convolutions_agree_with_the_formula(kind, groups):
    model = nn.Sequential(nn.BatchNorm2d(8), kind(8, 16, 3, stride=2, padding=1, groups=groups))
    places = 5 * 5 if kind is nn.Conv2d else 10 * 10
    forward = 4 * places * 2 * (16 * 8 // groups * 3 * 3)
    assert count(model, torch.zeros(4, 8, 10, 10), False, {}) == {0: 3 * forward}


class Curious(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs + torch.rand(()) if inputs.sum() > 0 else inputs)


def test_a_model_that_looks_at_values_is_counted_and_left_as_it_was():
    model = Curious(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    model[2].weight.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator = torch.get_rng_state()
    assert count(model, torch.ones(8, 6), False, {}) == {0: 8 * (4 * 6 * 5 + 4 * 5 * 3)}
    assert all(torch.equal(before[name], now) for name, now in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(
    ("gpu", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989e12),
        ("NVIDIA H100 PCIe", "fp16", 756e12),
        ("NVIDIA A100-SXM4-80GB", "fp32", 19.5e12),
        ("NVIDIA L40S", "bf16", 362e12),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA T400", "fp32", None),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(gpu, precision, peak):
    assert known_peak(gpu, precision) == peak
