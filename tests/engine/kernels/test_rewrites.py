"""Each rewrite against the operator that it replaces, forward and backward."""

import math
from functools import partial
from random import Random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from tests.engine.kernels.products import product_by, scattered
from trainer.engine.kernels import rewrites
from trainer.engine.kernels.native import kernels
from trainer.engine.kernels.passes import rewritten

aten = torch.ops.aten


@pytest.fixture(scope="module", autouse=True)
def real_products():
    with torch.library._scoped_library("train", "IMPL") as library:
        library.impl("product", product_by(kernels()), "CPU")
        yield


def agrees(operator, *arguments, atol=1e-4, only=None, **options):
    """Asserts it, and returns torch's result."""
    expected = operator(*arguments, **options)
    found = rewrites.REWRITES[operator](*arguments, **options)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for at, (ours, torchs) in enumerate(pairs):
        if only is None or only[at]:
            torch.testing.assert_close(ours, torchs, atol=atol, rtol=1e-4, equal_nan=True)
    return expected


@pytest.mark.parametrize("seed", range(40))
def test_convolutions(seed):
    random = Random(seed)
    sides = random.choice([1, 2, 2, 3])
    kernel, stride, padding, dilation = (
        random.choices(choices, k=sides) for choices in ([1, 2, 3], [1, 1, 2], [0, 1, 3], [1, 1, 2])
    )
    count, before, after = (random.choice(c) for c in ([1, 3], [1, 3, 8, 17], [1, 5, 16, 20]))
    inputs = scattered(random, count, before, *random.choices([5, 6, 9], k=sides))
    weight = scattered(random, after, before, *kernel)
    bias = scattered(random, after) if seed % 2 else None
    settings = stride, padding, dilation, False, [0] * sides, 1
    outputs = agrees(aten.convolution.default, inputs, weight, bias, *settings)
    wanted = [seed % 5 > 0, seed % 7 > 0, bias is not None]
    arguments = scattered(random, *outputs.shape), inputs, weight, [after], *settings, wanted
    agrees(aten.convolution_backward.default, *arguments, atol=1e-3, only=wanted)


@pytest.mark.parametrize("seed", range(30))
def test_pooling_with_ties_and_ragged_edges(seed):
    random = Random(seed)
    inputs = scattered(random, 2, 3, *random.choices([3, 4, 7, 8], k=2)).round_()
    kernel = random.choices([1, 2, 3], k=2)
    settings = kernel, random.choice([[], kernel]), [0, 0], [1, 1], bool(seed % 2)
    outputs, indices = agrees(aten.max_pool2d_with_indices.default, inputs, *settings, atol=0)
    arguments = scattered(random, *outputs.shape), inputs, *settings, indices
    agrees(aten.max_pool2d_with_indices_backward.default, *arguments, atol=0)

    inputs[1, 2, 0, 0] = math.nan
    assert agrees(aten.max_pool2d_with_indices.default, inputs, *settings)[0].isnan().sum() == 1


@pytest.mark.parametrize("seed", range(24))
def test_attention(seed):
    random = Random(seed)
    count, heads, width = (random.choice(c) for c in ([1, 2], [1, 3], [4, 9, 32]))
    queries, keys = random.choices([1, 7, 16, 35], k=2)
    query, key, value, gradient = (
        scattered(random, count, length, heads, width).contiguous().transpose(1, 2)
        for length in (queries, keys, keys, queries)
    )
    causal, mask = seed % 3 == 0, None
    if seed % 3 == 1:
        mask = torch.where(scattered(random, count, 1, queries, keys) > 0.5, -math.inf, 0.25)
        mask[0, 0, 0] = -math.inf
    options = {"attn_mask": mask, "scale": random.choice([None, 0.3])}
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    saved = agrees(forward, query, key, value, 0.0, causal, **options)
    agrees(backward, gradient, query, key, value, *saved, 0.0, causal, **options)


@pytest.mark.parametrize("poisoned", range(3))
def test_attention_passes_a_nan_on(poisoned):
    inputs = [scattered(Random(seed), 1, 2, 5, 4) for seed in range(3)]
    inputs[poisoned][0, 1, 2, 3] = math.nan
    mixed, _ = rewrites.attention(*inputs, is_causal=True)
    assert mixed[0, 1, 2].isnan().any() and mixed[0, 0].isfinite().all()


@pytest.mark.parametrize("length", [4096, 4099])
@pytest.mark.parametrize("last", [1000, math.nan, math.inf])
def test_long_sums(length, last):
    values = scattered(Random(0), length)
    values[-1] = last
    agrees(aten.sum.default, values, atol=1e-3)


def test_what_the_kernel_lacks_is_left_to_torch():
    ones = partial(torch.ones, 2, 2, 4, 4)
    assert rewrites.mm(torch.ones(2, 0), torch.ones(0, 2)) is None
    for dtype in (torch.float16, torch.float64, torch.int64):
        assert rewrites.mm(*torch.ones(2, 3, 3, dtype=dtype)) is None
    assert rewrites.addmm(*torch.ones(3, 3, 3), alpha=2) is None
    for transposed, groups in [(True, 1), (False, 2)]:
        assert (
            rewrites.convolution(ones(), ones(), None, [1], [0], [1], transposed, [0], groups)
            is None
        )
    assert rewrites.max_pool(ones(), [3, 3], [2, 2]) is None
    assert rewrites.attention(*torch.ones(3, 1, 1, 300, 4)) is None


@pytest.mark.parametrize(
    ("units", "dtype", "side", "ours"),
    [
        ({"avx2": True}, torch.float32, 128, True),
        ({"avx512_f": True}, torch.float32, 512, False),
        ({"avx512_f": True, "sse4a": True}, torch.float32, 512, True),
        ({"avx512_bf16": True}, torch.bfloat16, 128, True),
        ({"avx512_bf16": True, "amx_bf16": True}, torch.bfloat16, 128, False),
        ({"neon": True, "bf16": True}, torch.bfloat16, 128, False),
    ],
)
def test_the_choice_follows_the_processor_and_the_shape(monkeypatch, units, dtype, side, ours):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    matrix = torch.empty(side, side, dtype=dtype, device="meta")
    assert (rewrites.mm(matrix, matrix) is not None) == ours


@pytest.mark.parametrize("branches", [False, True])
def test_a_rewritten_graph_gives_the_same_flat_gradient(branches):
    def gradient(pixels, *weights):
        filters, dense = leaves = [weight.detach().requires_grad_() for weight in weights]
        activations = functional.conv2d(pixels, filters, padding=1).relu()
        pooled = functional.max_pool2d(activations, 2).flatten(1)
        loss = functional.linear(pooled, dense).sin().sum()
        loss = loss + activations.mean() if branches else loss
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, leaves)])

    shapes = [(3, 2, 5, 6), (4, 2, 3, 3), (7, 24)]
    tensors = [scattered(Random(0), *shape).contiguous() for shape in shapes]
    graph = rewritten(make_fx(gradient, tracing_mode="fake")(*tensors), tensors)
    assert "convolution" not in graph.code and "aten.mm" not in graph.code
    torch.testing.assert_close(graph(*tensors), gradient(*tensors), atol=1e-3, rtol=1e-3)


def test_bf16_through_convolution_attention_and_products():
    def gradient(pixels, filters, dense):
        leaves = [weight.detach().requires_grad_() for weight in (filters, dense)]
        with torch.autocast("cpu", torch.bfloat16):
            planes = functional.max_pool2d(functional.conv2d(pixels, leaves[0] / 4).relu(), 2)
            heads = planes.contiguous()
            mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            loss = functional.linear(mixed.flatten(1), leaves[1]).float().square().mean()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, leaves)])

    shapes = [(3, 2, 8, 10), (4, 2, 3, 3), (7, 48)]
    tensors = [scattered(Random(0), *shape).contiguous() for shape in shapes]
    graph = rewritten(make_fx(gradient, tracing_mode="fake")(*tensors), tensors)
    expected = gradient(*tensors)
    assert (graph(*tensors) - expected).norm() < 0.03 * expected.norm()
