"""Answers, with a cache and without, in any batch."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.generation.models import CHATS, STORY, tuned, writer_of
from trainer.data.formats.conversations import ChatPrompt, Conversation
from trainer.generation.caches import CachedTexts
from trainer.generation.decoding import Order, TokenGenerator
from trainer.generation.exact_match import compared_part, describe, marker_for
from trainer.generation.sampling import Sampler
from trainer.schema.generate import GenerateSpec

DECODER = ("model=decoder", "model.layers=2", "model.width=16", "model.heads=2")
GREEDY = GenerateSpec(temperature=0, tokens=10)


@pytest.mark.parametrize(
    ("words", "has_cache"),
    [
        (("model.name=llama", "model.lora.rank=2"), True),
        (("model.name=gemma2",), True),
        (("model.name=gpt2",), True),
        (("model.name=mamba",), False),
        (DECODER, True),
        ((*DECODER, "data.path=chats.jsonl", "data=chat", "data.context=48"), True),
    ],
)
def test_a_cached_batch_writes_what_the_plain_model_writes_for_each_prompt(words, has_cache):
    plan, draw = tuned(*(() if "data=chat" in words else STORY), *words), random.Random(0)
    writer, plain = writer_of(plan), writer_of(plan, cached=False)
    assert bool(writer.generator.start_cache) == has_cache
    # Some reach the end of the window of the decoder or of GPT-2, and some begin beyond it.
    texts = ["".join(draw.choices("the cafe", k=size)) for size in (1, 4, 9, 14, 28, 40)]
    prompts = list(map(writer.prompter.encode, texts))
    for spec in (GREEDY, GenerateSpec(tokens=10, seed=3, batch_size=4)):
        answers = writer.answers(prompts, spec)
        assert answers == [plain.answers([prompt], spec)[0] for prompt in prompts]
        assert len({answer.text for answer in answers}) > 1
    pieces = list(writer.stream(prompts[1], spec))
    assert "".join(piece.text for piece in pieces) == answers[1].text
    assert [piece.finish for piece in pieces] == [None] * (len(pieces) - 1) + [answers[1].finish]


class Rounding(CachedTexts):
    """Tokens 1 and 2 nearly tie, and a batch tips the balance."""

    def _read(self, tokens, positions, real):
        return torch.tensor([0, 10, 10 + (1e-6 if len(tokens) > 1 else -1e-6)]).repeat(len(real), 1)

    def _keep(self, rows):
        pass


def test_a_near_tie_is_settled_without_the_batch():
    cpu, order = torch.device("cpu"), Order([0], 3, frozenset(), [])
    generator = TokenGenerator(None, lambda: Rounding(None, 3, cpu), 8, cpu)
    assert generator.complete([order] * 2, 2, None) == [([1, 1, 1], "length")] * 2


@pytest.mark.parametrize("top_k", [None, 5])
def test_tokens_are_drawn_as_torch_draws_them(top_k):
    sampler, generator = Sampler(0.7, top_k, 1, [3]), torch.Generator().manual_seed(1)
    for logits in torch.randn(200, 30, generator=torch.Generator().manual_seed(0)).double():
        sampler.advance(30)
        token, _ = sampler.choose(logits)
        best, tokens = logits.index_fill(0, torch.tensor(3), -torch.inf).topk(top_k or 30)
        assert token == tokens[torch.multinomial((best / 0.7).exp(), 1, generator=generator)]


def test_an_answer_ends_with_the_window_and_an_overlong_prompt_leaves_it_room():
    writer = writer_of(tuned(*CHATS, "model.name=llama"))
    near, over = (writer.prompter.encode(Conversation.of_text("a" * n)) for n in (73, 200))
    assert (len(near.tokens), writer.window) == (93, 96)
    found = [(answer.tokens, answer.finish) for answer in writer.answers([near, over], GREEDY)]
    assert found == [(4, "length"), (10, "length")]
    assert writer.seen(over, 10) == over.tokens[-86:]


def test_a_chat_model_that_is_tuned_on_text_answers_and_a_base_model_continues(chat_models):
    prompter = writer_of(tuned(*STORY, "model.name=llama")).prompter
    assert prompter.applies_template("Why?", "auto")
    assert not prompter.applies_template("<|im_start|>user\nWhy?<|im_end|>", "auto")
    assert prompter.encode("a").tokens[0] == 0
    assert prompter.encode("<s>a") == prompter.encode("a")
    assert prompter.ends == [3, 1]

    Path("base").mkdir()
    for file in (chat_models / "llama").iterdir():
        content = file.read_bytes()
        if file.name == "tokenizer_config.json":
            content = content.replace(b"<|im_end|>", b"<|endoftext|>")
        content = b'{"eos_token_id": 1}' if file.name == "generation_config.json" else content
        Path("base", file.name).write_bytes(content)
    prompter = writer_of(tuned(*STORY, "model.name=base")).prompter
    assert prompter.template and not prompter.applies_template("Why?", "auto")


def test_a_marker_that_the_data_lacks_is_pointed_out():
    prompts = [ChatPrompt(Conversation([]), text, "") for text in ("So: 1", "so 2", "3")]
    told = describe(SimpleNamespace(final_answer="So:"), SimpleNamespace(prompts=prompts))
    assert "missing in 2 of them" in told


def test_only_the_final_answer_counts_where_every_answer_has_one():
    worked = ["2 * 500 = 1000\n#### 1,000", "#### 7\n"]
    assert marker_for("auto", worked) == "####"
    assert marker_for("auto", [*worked, "#### A heading\nText"]) is None
    assert (marker_for(False, worked), marker_for("So:", worked)) == (None, "So:")
    assert compared_part(worked[0], "####") == compared_part("Oh.\n####1000\nBye", "####") == "1000"
    assert compared_part("1000", "####") is None
    assert compared_part(" 1,000 \n", None) == "1,000"
