"""What a folder says of an encoder-decoder, so that transformers writes the run's answers."""

from pathlib import Path
from typing import Any

from trainer.data import Preprocessing
from trainer.data.columns.tokens import TextFeatures
from trainer.data.formats.chat_table import template_columns
from trainer.export.huggingface.tokenizer import write_classifier_tokenizer
from trainer.generation.seq2seq import Seq2SeqPrompter
from trainer.schema.generate import GenerateSpec


def write_seq2seq_tokenizer(folder: Path, fitted: Preprocessing) -> list[str]:
    """Write the tokenizer, and return a note on the prompts that it must be given."""
    features = Seq2SeqPrompter(fitted).features
    write_classifier_tokenizer(
        folder, TextFeatures(tokenizer=features.tokenizer, lengths=[features.context])
    )
    if not template_columns(features.prompt or ""):
        return []
    return [f"transformers adds no prefix. Give it whole prompts: {features.prompt!r}."]


def for_seq2seq(network: Any, fitted: Preprocessing) -> Any:
    """Replace the pretrained model's settings, such as its beams and least length, by the run's."""
    from transformers import GenerationConfig

    prompter = Seq2SeqPrompter(fitted)
    (start, *forced), tokenizer = prompter.starts, prompter.tokenizer
    spare = range(tokenizer.size, network.config.get_text_config().vocab_size)
    most = min(GenerateSpec().tokens + len(forced), prompter.answer_window)
    network.generation_config = GenerationConfig(
        decoder_start_token_id=start,
        forced_bos_token_id=forced[0] if forced else None,
        eos_token_id=prompter.ends,
        pad_token_id=tokenizer.padding,
        suppress_tokens=[*prompter.banned, *spare] or None,
        # Under an adapter, whatever is unset would come from the pretrained model.
        do_sample=False,
        num_beams=1,
        min_length=0,
        no_repeat_ngram_size=0,
        repetition_penalty=1.0,
        length_penalty=1.0,
        early_stopping=False,
        max_new_tokens=most,
    )
    # A pipeline would take beams and a prefix from these.
    if getattr(network.config, "task_specific_params", None):
        network.config.task_specific_params = None
    return network
