"""One function with every rewrite in it, really compiled for two threads, against torch."""

import hashlib
import math
from random import Random

import pytest
import torch
from torch.nn import functional

from tests.engine.kernels.products import scattered
from tests.tiers import leave_unit_tier
from trainer.engine.compile import ARITHMETIC, compile_for_cpu
from trainer.runtime import contention
from trainer.runtime.device import describe_machine

TABLE = torch.arange(12.0).view(4, 3).t()
SHAPES = [(3, 2, 7, 8), (8, 2, 3, 3), (8,), (24, 8), (5, 8)]
EDGES = [math.nan, math.inf, -math.inf, 0, -0.0, 200, -200, 1e-30]
BITS = {
    ("2.13.0+cpu", "Intel AVX512, features 2e1e6935"): {2: "8c7ab786394a65b8"},
}
"""By torch's version and the kind of processor, for each `ARITHMETIC`. Never change an entry."""


def gradient_of(pixels, *weights):
    filters, bias, mixer, head = leaves = [weight.detach().requires_grad_() for weight in weights]
    planes = functional.max_pool2d(functional.conv2d(pixels, filters, bias, padding=1).relu(), 2)
    tokens = functional.layer_norm(planes.flatten(2).transpose(1, 2), [8])
    parts = functional.linear(tokens, mixer / 4).unflatten(2, (3, 2, 4)).unbind(2)
    heads = (part.transpose(1, 2) for part in parts)
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        low = functional.linear(pixels[:, 0], head)
    loss = functional.linear(functional.gelu(mixed.flatten(2)), head).square().mean()
    gradients = torch.autograd.grad(loss + low.float().mean() / 64, leaves)
    return torch.cat([gradient.flatten() for gradient in gradients])


def step(on):
    on["gradient"].copy_(gradient_of(*(on[at] for at in range(len(SHAPES)))))
    on["exp"].copy_(on["x"].exp())
    on["erf"].copy_(on["x"].erf())
    # A constant with odd strides, and an operator that Inductor leaves to torch.
    on["sums"].copy_(TABLE.index_select(0, on["row"]).cumsum(1))
    on["totals"].copy_(torch.zeros(3, 16).index_put([on["bins"]], on["x"][8:].view(-1, 16), True))
    chosen = on[3][on[3][:, 0] > on["least"]]
    on["chosen"].copy_((chosen.sin() @ on[4].t()).sum())
    on["calls"].add_(1)
    on["halt"].copy_(on["calls"] == 10)


@pytest.fixture(scope="module")
def compiled():
    leave_unit_tier("compiles")
    x = torch.cat([torch.linspace(-87, 88, 20_000), torch.linspace(-5, 5, 20_000)])
    x = torch.cat([torch.tensor(EDGES), x])
    on = {at: scattered(Random(at), *shape).contiguous() for at, shape in enumerate(SHAPES)}
    size = sum(map(math.prod, SHAPES[1:]))
    on |= {"gradient": torch.zeros(size), "x": x, "exp": x.clone(), "erf": x.clone()}
    on |= {"row": torch.tensor([2]), "sums": torch.zeros(1, 4)}
    on |= {"bins": torch.arange(2500) % 3, "totals": torch.zeros(3, 16)}
    on |= {"least": torch.zeros(()), "chosen": torch.zeros(())}
    on |= {"calls": torch.zeros(()), "halt": torch.zeros(())}

    def function(*tensors):
        step(dict(zip(on, tensors, strict=True)))
        return ()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield compile_for_cpu(function, list(on.values()), on["halt"], operator_log=None), on
    torch.set_num_threads(threads)


@pytest.fixture
def program(compiled):
    program, on = compiled
    before = {name: tensor.clone() for name, tensor in on.items()}
    yield program
    for name, tensor in on.items():
        tensor.copy_(before[name])


@pytest.fixture
def on(compiled):
    return compiled[1]


def test_it_gives_torchs_results(program, on):
    expected = {name: tensor.clone() for name, tensor in on.items()}
    step(expected)
    program()
    torch.testing.assert_close(on["gradient"], expected["gradient"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(on["exp"], expected["exp"], atol=0, rtol=2.4e-7, equal_nan=True)
    torch.testing.assert_close(on["erf"], expected["erf"], atol=1e-6, rtol=0, equal_nan=True)
    assert on["sums"].tolist() == [[2, 7, 15, 26]]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("at", range(len(SHAPES)))
def test_a_nonfinite_input_or_weight_shows_in_the_gradient(program, on, at, poison):
    on[at].view(-1)[5] = poison
    program()
    assert not on["gradient"].isfinite().all()


def test_its_bits_change_only_with_the_version_of_the_kernels(program, on):
    program()
    results = b"".join(on[name].numpy().tobytes() for name in ("gradient", "exp", "erf"))
    found = hashlib.sha256(results).hexdigest()[:16]
    machine = tuple(describe_machine(torch.device("cpu")).values())
    if machine not in BITS:
        pytest.skip(f"no bits are recorded for {machine}, which gives {found}")
    assert BITS[machine].get(ARITHMETIC) == found, "Raise ARITHMETIC, and record its bits."


def test_on_a_busy_machine_one_thread_gives_the_bits_of_two(program, on, monkeypatch):
    results = []
    for busy in (False, True):
        monkeypatch.setattr(contention, "busy", busy)
        for name in ("gradient", "exp", "erf", "totals", "calls"):
            on[name].zero_()
        program()
        results.append([tensor.numpy().tobytes() for tensor in on.values()])
    assert results[0] == results[1]


def test_a_size_may_follow_the_data(program, on):
    for least in (1, -9, 9, 0):
        on["least"].fill_(least)
        program()
        expected = (on[3][on[3][:, 0] > least].sin() @ on[4].t()).sum()
        torch.testing.assert_close(on["chosen"], expected, atol=1e-4, rtol=1e-4)


def test_threads_do_not_race_to_add_to_one_row(program, on):
    first_to_last = torch.zeros(3, 16)
    for row, values in zip(on["bins"].tolist(), on["x"][8:].view(-1, 16), strict=True):
        first_to_last[row] += values
    for _ in range(20):
        program()
        assert torch.equal(on["totals"], first_to_last)


def test_repeats_end_by_count_by_time_and_on_a_halt(program, on):
    assert (program.repeat(3, 60), program.repeat(3, 0), program.repeat(99, 60)) == (3, 1, 6)
    assert on["calls"] == 10


def test_it_leaves_the_process_as_it_was_even_after_an_error(program, on):
    on["row"].fill_(3)
    with pytest.raises(RuntimeError, match="index out of bounds"):
        program()
    assert torch.is_grad_enabled()
    assert torch.tensor(1e-38) / 16 > 0
