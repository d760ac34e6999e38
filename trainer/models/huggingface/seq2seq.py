"""A pretrained encoder-decoder, which scores an answer's tokens given a prompt."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import refuse
from trainer.hub import model_config
from trainer.models.dense import Linear, linear, use_onednn
from trainer.models.huggingface.architecture import KEY, SEPARATE_HEAD
from trainer.models.huggingface.calling import call_network, with_members
from trainer.models.huggingface.language_model import head_input
from trainer.models.huggingface.writing import generation_config, writing_facts
from trainer.models.token_head import TokenHead, score_logits
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import Advice, Signature

T5_FAMILY = ("t5", "mt5", "umt5", "longt5")
_BART_FAMILY = ("bart", "mbart", "pegasus")
PLAIN_HEADS = (*T5_FAMILY, *_BART_FAMILY)
"""Tested to add nothing to the logits of their head but `final_logits_bias`."""
_NAMING_LANGUAGES = ("mbart", "m2m_100", "nllb-moe", "plbart")

_T5_RATE = 5e-4
"""Its weights are far larger than other models', so their usual rate hardly moves them."""
_BATCH_SIZES = 8, 64
_FEWEST_STEPS_PER_EPOCH = 128
_TOKENS_PER_PASS = 4096
_SCORES_PER_PASS = 2**20
"""Of one attention head."""
_EXAMPLES_TO_SEE = 10_000
_MOST_EPOCHS = 10


def design_seq2seq(name: str, blueprint: dict[str, Any]) -> dict[str, Any]:
    """Add to a blueprint the tokens that every answer `starts` with, and what ends one."""
    config, saved = model_config(KEY, name), blueprint["config"]
    stated = saved | {k: v for k, v in generation_config(name).items() if v is not None}
    start, forced = stated.get("decoder_start_token_id"), stated.get("forced_bos_token_id")
    if start is None:
        raise refuse(KEY, "Its config has no decoder_start_token_id, so an answer cannot start.")
    if forced is None and config.model_type in _NAMING_LANGUAGES:
        raise refuse(
            KEY,
            "It needs to be told both languages. Save it to a folder, with src_lang set in its "
            "tokenizer and forced_bos_token_id in its generation config, and name that folder.",
        )
    if forced is None and config.model_type in ("bart", "led"):
        forced = config.bos_token_id  # their tokenizers begin every label with it
    # The config of T5 1.1 says that the head is the embedding, and its files have another.
    if config.model_type in T5_FAMILY and not getattr(config, "scale_decoder_outputs", False):
        saved = saved | {SEPARATE_HEAD: True}
    starts = [start] if forced is None else [start, forced]
    return blueprint | writing_facts(name) | {"config": saved, "starts": starts}


def make_seq2seq(model: Any, vocabulary: int, starts: list[int]) -> nn.Module:
    """Give it `forward(tokens, targets)`, which returns `TokenScores`. Padding is negative."""
    if chunked := model.config.model_type in PLAIN_HEADS:
        head = model.get_output_embeddings()
        head.__class__, head.vocabulary, head.linear = _Head, vocabulary, linear
    use_onednn(model)

    def forward(self: Any, tokens: Tensor, targets: Tensor | None = None) -> Any:
        assert targets is not None  # `generation/seq2seq.py` has it write without them
        opening = [torch.full_like(targets[:, :1], token) for token in starts]
        given = encoder_arguments(tokens)
        given["decoder_input_ids"] = torch.cat([*opening, targets[:, :-1]], 1).clamp(min=0).long()
        # Without it, transformers would look for packed texts. Padding comes last, unseen.
        given["decoder_attention_mask"] = torch.ones_like(given["decoder_input_ids"])

        def logits() -> Tensor:
            return call_network(self, given | {"use_cache": False}, tokens.is_meta)

        first = len(starts) - 1  # a forced token is not scored
        if not chunked:
            return score_logits(logits()[:, first:, :vocabulary], targets)
        bias = getattr(self, "final_logits_bias", None)
        states = head_input(self, logits)[:, first:]
        return self.get_output_embeddings()(states, targets, None if bias is None else bias[0])

    return with_members(model, forward=forward, scores_targets=True)


class _Head(TokenHead, Linear):
    """Its whole logits go through oneDNN too."""


def encoder_arguments(tokens: Tensor) -> dict[str, Any]:
    """What transformers takes for prompts whose padding is negative."""
    return {"input_ids": tokens.clamp(min=0).long(), "attention_mask": (tokens >= 0).long()}


def advise_seq2seq(
    spec: HuggingFaceSpec, signature: Signature, blueprint: dict[str, Any], usual: Advice
) -> Advice:
    """Change the `usual` advice for a pretrained model."""
    examples, (least, most) = max(1, signature.examples), _BATCH_SIZES
    batch_size = min(most, max(least, 2 ** (examples // _FEWEST_STEPS_PER_EPOCH).bit_length() // 2))
    length = 2 * signature.inputs.shape[0]
    at_once = min(_TOKENS_PER_PASS // length, _SCORES_PER_PASS // length**2)
    optimizer = dict(usual.config["optimizer"])
    if blueprint["config"]["model_type"] in T5_FAMILY:
        optimizer["lr"] = _T5_RATE * (2 if spec.lora else 1)
    config = {
        "batch_size": batch_size,
        "micro_batch_size": 2 ** max(1, at_once).bit_length() // 2,
        "optimizer": optimizer,
        "schedule": {"warmup": 10},
    }
    if examples > _FEWEST_STEPS_PER_EPOCH * batch_size:
        config["log_every"] = 10  # an epoch may take hours
    epochs = min(_MOST_EPOCHS, math.ceil(_EXAMPLES_TO_SEE / examples))
    is_trained = spec.pretrained or spec.init_from
    return Advice(config, usual.patience, most_epochs=epochs if is_trained else None)
