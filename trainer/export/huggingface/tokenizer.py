"""Writes a run's tokenizer, so that transformers gives the model the tokens that the run did."""

from pathlib import Path
from typing import Any

from trainer.data.columns.chat_tokens import END_OF_TEXT
from trainer.data.columns.tokenizers import Characters, Pretrained
from trainer.data.columns.tokens import TextFeatures
from trainer.generation.prompts import Prompter
from trainer.rundir.files import write_json, write_text

_PADDING, _UNKNOWN = "<pad>", "<unk>"


def write_classifier_tokenizer(folder: Path, features: TextFeatures) -> None:
    """Write it so that texts are cut and padded on the right, and hold no special token."""
    settings = {
        "model_max_length": features.inputs.length,
        "padding_side": "right",
        "split_special_tokens": True,
    }
    _write(folder, _backend(features.tokenizer), features.tokenizer, settings)


def write_language_tokenizer(folder: Path, prompter: Prompter) -> None:
    """Write it with the chat template, and so that a text gets the run's start token alone."""
    from tokenizers import processors

    tokenizer, template = prompter.tokenizer, prompter.template
    backend = _backend(tokenizer)
    start = (
        {} if tokenizer.start is None else {backend.id_to_token(tokenizer.start): tokenizer.start}
    )
    if backend.encode("").ids != [*start.values()]:
        backend.post_processor = processors.TemplateProcessing(
            single=[*start, "$A"], pair=[*start, "$A", "$B:1"], special_tokens=[*start.items()]
        )
    settings: dict[str, Any] = {"model_max_length": prompter.window, "padding_side": "left"}
    if template:  # which may write a start token only if the tokenizer names one
        settings |= {"bos_token": None} | template.special
    _write(folder, backend, tokenizer, settings)
    if template:
        write_text(folder / "chat_template.jinja", template.source)
    if template and template.tool_source:
        (further := folder / "additional_chat_templates").mkdir()
        write_text(further / "tool_use.jinja", template.tool_source)


def _backend(tokenizer: Any) -> Any:
    from tokenizers import Tokenizer, decoders, models

    if isinstance(tokenizer, Pretrained):
        backend = Tokenizer.from_str(tokenizer.definition)
        if backend.id_to_token(tokenizer.padding) is None:  # the run made one up, after the last
            backend.add_special_tokens([_PADDING])
        return backend
    assert isinstance(tokenizer, Characters)  # no model that can be exported takes words
    pieces = [_PADDING if tokenizer.end is None else END_OF_TEXT, _UNKNOWN, *tokenizer.alphabet]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], unk_token=_UNKNOWN))
    backend.decoder = decoders.Fuse()
    return backend


def _write(folder: Path, backend: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
    roles = {"bos": tokenizer.start, "eos": tokenizer.end, "unk": tokenizer.unknown}
    config = {
        # A model's own class would build its parts anew, and this one takes the file as it is.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": backend.id_to_token(t) for role, t in roles.items() if t is not None},
        **getattr(tokenizer, "special", {}),
        "pad_token": backend.id_to_token(tokenizer.padding),
    }
    write_text(folder / "tokenizer.json", backend.to_str())
    write_json(folder / "tokenizer_config.json", config | settings)
