"""Chooses the transformers class for a model's name and the task, and builds it."""

import json
from typing import Any

import torch

from trainer.errors import refuse
from trainer.extras import require
from trainer.hub import TIMM, model_config, require_timm
from trainer.signature import ImageInputs, Signature, TokenInputs
from trainer.wording import quoted

KEY = "model.name"
SEPARATE_HEAD = "separate_head"
"""In a saved config that ties the head to the embedding: the weights have a head of their own."""
WRITING_TASKS = ("language_model", "seq2seq")
"""Those whose head comes with the model."""

# Each of these can name code to fetch and run.
_NAMING_CODE = ("auto_map", "custom_pipelines", "quantization_config", "_implementation")
_NAMING_FILES = ("checkpoint_path", "pretrained", "cache_dir")
# RoBERTa and its kin number their places from after the padding token.
_OFFSET_PLACES = ("roberta", "camembert", "mpnet", "longformer")


def describe(name: str, signature: Signature) -> dict[str, Any]:
    """Read a model's config, check it against the data, and return it as a blueprint."""
    inputs = signature.inputs
    if not isinstance(inputs, TokenInputs | ImageInputs):
        raise refuse(
            "model.type",
            "huggingface takes text or images: data=text or data=images. For pairs of texts with "
            "a score, set task=similarity.",
        )
    config = model_config(KEY, name)
    if getattr(config, "quantization_config", None):
        raise refuse(KEY, "Its weights are quantized, and cannot be trained. Name the full model.")
    _network_for(config, signature)
    if isinstance(inputs, TokenInputs):
        _check_tokens(config, inputs)
    if signature.task not in (*WRITING_TASKS, "similarity"):
        config.num_labels = signature.outputs
        for stale in ("label_names", "label_descriptions"):  # timm's
            vars(config).pop(stale, None)
        if isinstance(inputs, TokenInputs):
            config.pad_token_id = inputs.padding  # a decoder finds a text's last token by it
    return {"config": saved_config(config), "pixels": None}


def saved_config(config: Any) -> dict[str, Any]:
    """Turn a transformers config into the plain JSON that `construct` takes."""
    for part in (config, config.get_text_config()):
        if hasattr(part, "use_cache"):
            part.use_cache = False  # with a cache, transformers would not look for packed rows
    return _inert(json.loads(config.to_json_string(use_diff=False)))


def construct(signature: Signature, saved: dict[str, Any], **options: Any) -> Any:
    """Build the network with random weights, from a saved config."""
    require("model.type", "huggingface", "transformers")
    from transformers import CONFIG_MAPPING

    if (kind := saved.get("model_type")) not in CONFIG_MAPPING:
        raise refuse("model.type", f"The installed transformers has no {kind}. Upgrade it.")
    if kind == TIMM:
        _check_timm(saved)
    config_class = CONFIG_MAPPING[kind]
    config = config_class.from_dict(config_class._decode_special_floats(_inert(saved)))
    model = _network_for(config, signature)._from_config(config, dtype=torch.float32, **options)
    if saved.get(SEPARATE_HEAD) and (head := model.get_output_embeddings()):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model


def _network_for(config: Any, signature: Signature) -> Any:
    import transformers

    if signature.task == "segmentation":
        raise refuse("model.type", "No pretrained model is adapted to masks. Use model=unet.")
    if signature.task == "language_model":
        networks, use = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "continue a text"
        # transformers would build it, and each place would see the token that it is to predict.
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if masked and not getattr(config, "is_decoder", False):
            networks = {}
    elif signature.task == "tagging":
        networks, use = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, "tag words"
    elif signature.task == "similarity":
        networks, use = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING, "embed texts"
        if type(config) not in networks and not config.is_encoder_decoder:
            networks = transformers.MODEL_MAPPING
    elif signature.task == "seq2seq":
        networks, use = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, "answer a text"
    elif isinstance(signature.inputs, ImageInputs):
        networks, use = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, "classify images"
    else:
        networks, use = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, "classify texts"
    if type(config) not in networks:
        reason = f"It is a {config.model_type} model, which cannot {use}."
        if signature.task == "language_model" and config.is_encoder_decoder:
            reason += " To have it answer texts, give a table of both, and set task=seq2seq."
        raise refuse(KEY, reason)
    network = networks[type(config)]
    return network[0] if isinstance(network, tuple | list) else network


def _check_timm(saved: dict[str, Any]) -> None:
    """Refuse a config that would have timm fetch or open something else."""
    require_timm(KEY)
    import timm

    if not timm.is_model(name := str(saved.get("architecture"))) or ":" in name:
        raise refuse(KEY, f"The installed timm has no {quoted(name)}. Upgrade it.")
    for argument in saved.get("model_args") or ():
        if argument.startswith(_NAMING_FILES):
            raise refuse(KEY, f"Its config passes timm {quoted(argument)}, which is not followed.")


def _check_tokens(config: Any, inputs: TokenInputs) -> None:
    config = config.get_text_config()
    if inputs.vocabulary > config.vocab_size:
        raise refuse(
            "data.tokenizer",
            f"It has {inputs.vocabulary:,} tokens, and the model knows {config.vocab_size:,}. "
            "Use the model's own: data.tokenizer=auto.",
        )
    if 0 < (places := most_tokens(config)) < inputs.length:
        raise refuse("data.context", f"The model reads at most {places:,} tokens at a time.")


def most_tokens(config: Any) -> int:
    """The tokens that a model reads at a time, or 0 if it has no limit."""
    config = config.get_text_config()
    places = getattr(config, "max_position_embeddings", None) or 0
    if any(kin in config.model_type for kin in _OFFSET_PLACES):
        places -= config.pad_token_id + 1
    return max(places, 0)


def _inert(config: dict[str, Any]) -> dict[str, Any]:
    """Drop a config's private entries, and those that could have transformers import something."""
    return {
        name: _inert(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name == "__float__" or not (name.startswith("_") or name.endswith(_NAMING_CODE))
    }
