"""Texts, models and plans that are small enough to use by the dozen."""

import random

import torch

from trainer.builder.assembly import ReplicatedAssembly
from trainer.config.request import load_request
from trainer.distributed.group import Group
from trainer.launch.preparation import prepare_run
from trainer.process.heartbeat import Heartbeat

STORY = "the café is open.\nwe drink tea,\n" * 60
FILLERS = ["the", "tea", "is", "we", "drink", "open"]

GPT = ("data.path=story.txt", "data.context=16", "model.layers=1", "model.width=16")
REVIEWS = ("data=text", "data.path=reviews.csv", "data.label=mood")


def reviews(count=120, seed=0):
    """One word gives the mood. A few texts are far longer than the rest."""
    draw, rows = random.Random(seed), []
    for at in range(count):
        mood = draw.choice(["good", "bad"])
        words = [mood, *draw.choices(FILLERS, k=12 if at % 16 == 0 else draw.randrange(5))]
        draw.shuffle(words)
        rows.append((" ".join(words), mood))
    return rows


def write_files(folder):
    (folder / "story.txt").write_text(STORY, encoding="utf-8")
    lines = (f"{at},{text},{mood}\n" for at, (text, mood) in enumerate(reviews()))
    (folder / "reviews.csv").write_text("id,review,mood\n" + "".join(lines))


def save_pretrained(folder):
    import tokenizers
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *FILLERS]
    bert_tokenizer = transformers.BertTokenizer(vocab={p: at for at, p in enumerate(pieces)})
    alphabet = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "te"]
    gpt_tokenizer = transformers.GPT2Tokenizer(
        vocab={piece: at for at, piece in enumerate(alphabet)}, merges=[("t", "e")]
    )
    bert = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
    )
    gpt = transformers.GPT2Config(
        vocab_size=264, n_embd=16, n_layer=1, n_head=2, n_positions=32, eos_token_id=0
    )
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.BertForMaskedLM(bert).save_pretrained(folder / "bert")
        transformers.GPT2LMHeadModel(gpt).save_pretrained(folder / "gpt2")
        transformers.ResNetForImageClassification(resnet).save_pretrained(folder / "resnet")
    bert_tokenizer.save_pretrained(folder / "bert")
    gpt_tokenizer.save_pretrained(folder / "gpt2")
    scale = '{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3], "size": 16}'
    (folder / "resnet" / "preprocessor_config.json").write_text(scale)


def plan_of(*words):
    """As `fit` would make it in the working directory, with pretrained weights loaded."""
    return prepare_run(load_request([*map(str, words), "device=cpu"])).plan


def trained(*words, steps, compiled=False, sink_size=None):
    """A learner after `steps` steps in this process, and each step's loss sum and count."""
    plan = plan_of(*words, f"steps={steps}")
    assembly = ReplicatedAssembly(plan, torch.device("cpu"), Heartbeat())
    sink, losses = assembly.sink(ranks=1), []
    if compiled:
        sink.compile()
    sink.follow(Group(), plan.timeline, schedule=lambda step: 1.0)
    while (done := len(losses)) < steps:
        last = min(steps, done + (sink_size or steps))
        sink_result = sink.run(range(done + 1, last + 1), skipped=0, wants_to_end=lambda: False)
        if sink_result.error:
            raise sink_result.error
        losses += sink_result.losses
    return assembly.learner, losses
