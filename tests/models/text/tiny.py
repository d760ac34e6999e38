"""A tiny random Llama with a chat template, and conversations for it."""

import json
import random

import torch

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = ["tea", "cake", "milk", "bread", "soup", "rice", "fig"]


def tokenizer(template=CHATML, special=()):
    """Bytes and a few merges. Like many, it pads with its end of turn, and has no marks."""
    import tokenizers
    import transformers

    merges = [("t", "e"), ("te", "a"), ("Ċ", "Ċ"), ("Ġ", "c")]
    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += map("".join, merges)
    made = transformers.GPT2Tokenizer(
        vocab={piece: at for at, piece in enumerate(pieces)},
        merges=merges,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>", *special],
    )
    made.chat_template = template
    return made


def save_llama(folder, template=CHATML, dtype=torch.float32, **config):
    """Save the model and its tokenizer, for `model.name=folder`."""
    import transformers

    made = tokenizer(template)
    sizes = {
        "vocab_size": len(made),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": made.eos_token_id,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | config))
    model.to(dtype).save_pretrained(folder)
    made.save_pretrained(folder)
    return folder


def turns(*texts):
    """Messages in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


def conversations(count=40, seed=0):
    """The assistant repeats a word. Every fourth conversation has two turns."""
    draw, rows = random.Random(seed), []
    for at in range(count):
        first, second = draw.sample(WORDS, 2)
        more = (f"And {second}?", second) if at % 4 == 3 else ()
        rows.append({"messages": turns(f"{at}: {first}?", " ".join([first] * (1 + at % 3)), *more)})
    return rows


def pairs(count=40, seed=0):
    """The polite answer is chosen."""
    words = random.Random(seed).choices(WORDS, k=count)
    return [
        {"prompt": f"{at}: {word}?", "chosen": f"{word}, please", "rejected": "no" + "!" * (at % 9)}
        for at, word in enumerate(words)
    ]


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
