"""The head in chunks against whole logits, and attention over packed rows against each alone."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.models import token_head
from trainer.models.packing import Packing
from trainer.models.token_head import TokenHead, score_logits

WIDTH, VOCABULARY = 12, 1500


@pytest.fixture(autouse=True)
def narrow_chunks(monkeypatch):
    monkeypatch.setitem(token_head._CHUNK_VALUES, "cpu", 1)
    torch.manual_seed(0)


def examples(dtype=torch.float64):
    targets = torch.randint(VOCABULARY - 30, (3, 7), dtype=torch.int32)
    targets[0, :3], targets[1], targets[2, :2] = -1, -100, torch.tensor([511, 512])
    return torch.randn(3, 7, WIDTH, dtype=dtype, requires_grad=True), targets


def whole(head, states, targets):
    bias = None if head.bias is None else head.bias.to(states.dtype)
    logits = functional.linear(states, head.weight.to(states.dtype), bias) * head.scale
    logits = logits if head.cap is None else head.cap * (logits / head.cap).tanh()
    return score_logits(logits[..., : head.vocabulary], targets)


def with_gradients(scores, leaves, names=("log_probs", "summed_log_probs")):
    weights = torch.linspace(-1, 2, 21).view(3, 7)
    total = sum((scores[name] * weights).sum() for name in names)
    return [scores[name] for name in names], torch.autograd.grad(total, leaves)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "traits", [{}, {"bias": True, "scale": 0.25}, {"cap": 1.5, "scale": 2}, {"vocabulary": 1480}]
)
def test_chunks_give_the_scores_and_gradients_of_whole_logits(frozen, traits):
    head = TokenHead(WIDTH, VOCABULARY, traits.get("bias", False), dtype=torch.float64)
    vars(head).update({name: value for name, value in traits.items() if name != "bias"})
    states, targets = examples()
    leaves = [states, *([] if frozen else head.parameters())]
    head.requires_grad_(not frozen)
    for names in (["log_probs"], ["summed_log_probs"], ["log_probs", "summed_log_probs"]):
        torch.testing.assert_close(
            with_gradients(head(states, targets), leaves, names),
            with_gradients(whole(head, states, targets), leaves, names),
        )
    with torch.no_grad():
        targets[2, 2:] = head(states)[2, 2:, : head.vocabulary].argmax(dim=1)
        scores = head(states, targets)
        torch.testing.assert_close(scores, whole(head, states, targets))
    assert scores["hits"].sum() == 5
    assert not any(each[targets < 0].any() for each in scores.values())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_trace_holds_for_other_targets(frozen):
    head = TokenHead(WIDTH, VOCABULARY, False, dtype=torch.float64).requires_grad_(not frozen)

    def run(states, targets):
        return with_gradients(head(states, targets), [states])

    graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples())
    states, targets = examples()
    torch.testing.assert_close(graph(states, targets.flip(0)), run(states, targets.flip(0)))


def test_a_narrow_head_is_never_widened_whole_and_only_targets_get_logits():
    head = TokenHead(WIDTH, VOCABULARY, False, dtype=torch.bfloat16).requires_grad_(False)
    (states, targets), shapes = examples(torch.float32), set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                shapes.add(result.shape)
            return result

    with Watch():
        scores = head(states, targets)
    assert (11, 512) in shapes
    assert max(shape.numel() for shape in shapes) == 512 * WIDTH
    torch.testing.assert_close(
        with_gradients(scores, [states], ["log_probs"]),
        with_gradients(whole(head, states, targets), [states], ["log_probs"]),
    )


def test_under_autocast_it_is_as_near_as_whole_logits_are():
    head, (states, targets) = TokenHead(WIDTH, VOCABULARY), examples(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = head(states, targets), whole(head, states, targets)
    leaves = [states, *head.parameters()]
    found, wanted = (with_gradients(each, leaves, ["log_probs"]) for each in (found, wanted))
    torch.testing.assert_close(found, wanted, atol=0.03, rtol=0.02)


def test_a_pass_with_no_target_has_a_gradient_of_zero():
    head, (states, targets) = TokenHead(WIDTH, VOCABULARY), examples(torch.float32)
    scores = head(states, torch.full_like(targets, -1))
    _, gradients = with_gradients(scores, [states, head.weight])
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("window", [None, 2, 4])
@pytest.mark.parametrize("traced", [False, True])
def test_a_packed_conversation_attends_as_it_does_alone(window, traced):
    positions = torch.tensor([[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 1]], dtype=torch.int32)
    query, key, value = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8)

    def attend(positions, *three):
        return Packing(positions).attend(*three, scale=0.5, window=window)

    attend = make_fx(attend)(positions.flip(0), query, key, value) if traced else attend
    mixed = attend(positions, query, key, value)
    for row, start, end in [(0, 0, 3), (0, 3, 5), (0, 5, 6), (1, 0, 4), (1, 4, 6)]:
        seen = torch.ones(end - start, end - start, dtype=torch.bool).tril().triu(1 - (window or 9))
        alone = (each[row, :, start:end] for each in (query, key, value))
        wanted = functional.scaled_dot_product_attention(*alone, seen, scale=0.5, enable_gqa=True)
        torch.testing.assert_close(mixed[row, :, start:end], wanted)
