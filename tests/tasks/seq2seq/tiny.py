"""Tiny random encoder-decoders, and sentences for them to translate."""

import json
import random

import torch

PROMPT = "data.prompt='to French: {en}'"
_WORDS = {"tea": "thé", "cake": "gâteau", "milk": "lait", "fig": "figue", "rice": "riz"}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
_T5 |= {"decoder_start_token_id": 0}
_BART = {"d_model": 16, "max_position_embeddings": 64, "init_std": 0.3, "bos_token_id": 3}
_BART |= {"decoder_start_token_id": 1, "forced_eos_token_id": 1}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}


def tokenizer(starts):
    """A token for each letter. As BART's does, it `starts` a text with a token, and T5's not."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, processors

    special = ["<pad>", "</s>", "<unk>", "<s>"]
    pieces = [*special, *"abcdefghijklmnopqrstuvwxyzâéF0123456789 :.!"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(special)
    backend.post_processor = processors.TemplateProcessing(
        "<s> " * starts + "$A </s>", special_tokens=[("</s>", 1), ("<s>", 3)]
    )
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


@torch.no_grad()
def save(folder, kind="t5", separate_head=False, **config):
    """Save a model with spare rows, and with settings for generation that a run must not take."""
    import transformers

    made = tokenizer(starts=kind == "bart")
    sizes = (_T5 if "t5" in kind else _BART) | {"pad_token_id": 0, "eos_token_id": 1}
    sizes |= {"vocab_size": len(made) + 5, "tie_word_embeddings": not separate_head}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes | config)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        if separate_head:
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    forced = {"forced_bos_token_id": 3} if kind == "mbart" else {}
    model.generation_config.update(num_beams=2, min_length=9, no_repeat_ngram_size=2, **forced)
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return folder


def sentences(count=40, seed=0):
    """Every fourth English sentence has two French ones."""
    draw, rows = random.Random(seed), []
    for at in range(count):
        words = draw.sample(sorted(_WORDS), 1 + at % 3)
        english, french = f"{at} {' '.join(words)}", " ".join(map(_WORDS.get, words))
        endings = [".", " !"] if at % 4 == 0 else ["."]
        rows += [{"en": english, "fr": f"le {french} {at}{ending}"} for ending in endings]
    return rows


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
