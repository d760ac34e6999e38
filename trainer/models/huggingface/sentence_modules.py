"""Reads what a sentence-transformers model does around its transformer."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import InputError, refuse
from trainer.hub import model_config, reading
from trainer.models.huggingface.architecture import KEY, most_tokens
from trainer.wording import excerpt

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
DOCUMENT_PROMPTS = ("document", "passage", "corpus")

_OLDER_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_VECTOR = "sentence_embedding"
_USUAL_SETTINGS: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_READ_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_USUAL_CONTEXT = 512


@dataclass(frozen=True)
class SentenceModules:
    """A model's steps from a text to its vector."""

    context: int
    pooling: list[str]
    """The vectors of these modes lie side by side."""
    layers: list[dict[str, Any]] = field(default_factory=list)
    """After the pooling: each a `Dense` with its config and `path`, or a `Normalize`."""
    width: int | None = None
    """What the vector is cut to at last."""
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    similarity: str = "cosine"


def read_modules(name: str) -> SentenceModules:
    """Read a model's files for sentence-transformers. Without them, it gets the usual steps."""
    config = model_config(KEY, name)
    with reading(KEY, name, "modules") as path:
        limits = _json(path, "tokenizer_config.json").get("model_max_length"), most_tokens(config)
        context = min((int(n) for n in limits if n and 0 < n < 10**9), default=_USUAL_CONTEXT)
        if not (modules := _json(path, "modules.json")):
            causal = any(each.endswith("ForCausalLM") for each in config.architectures or ())
            causal = causal and getattr(config, "is_causal", True)
            return SentenceModules(context, ["lasttoken" if causal else "mean"])
        kinds = [_kind(module) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "Normalize"}:
            raise _unsupported(f"the modules {excerpt(', '.join(kinds))}")
        if modules[0]["path"]:
            raise _unsupported("its transformer in a folder of its own")
        own, whole = _transformer_settings(path), _json(path, "config_sentence_transformers.json")
        pooling, prompts = (
            _json(path, "config.json", modules[1]["path"]),
            whole.get("prompts") or {},
        )
        length = int(own.get("max_seq_length") or context)
        return SentenceModules(
            context=min(length, most_tokens(config) or length),
            pooling=_pooling_modes(pooling),
            layers=[_layer(path, module) for module in modules[2:]],
            width=whole.get("truncate_dim"),
            lower_case=bool(own.get("do_lower_case")),
            prompts={key: text for key, text in prompts.items() if text},
            default_prompt=prompts.get(whole.get("default_prompt_name")) or "",
            pools_prompt=pooling.get("include_prompt", True),
            similarity=whole.get("similarity_fn_name") or "cosine",
        )


def module_file(name: str, file: str, folder: str = "") -> Path | None:
    """Find or fetch a file of the model. None if it has no such file."""
    from transformers.utils import cached_file

    if Path(folder).is_absolute() or ".." in Path(folder).parts:
        raise _unsupported("a module outside its folder")
    found = cached_file(name, file, subfolder=folder, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _json(name: str, file: str, folder: str = "") -> Any:
    return json.loads(path.read_bytes()) if (path := module_file(name, file, folder)) else {}


def _kind(module: dict[str, str]) -> str:
    kind = module["type"]
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _transformer_settings(name: str) -> dict[str, Any]:
    files = (_json(name, f"sentence_{kind}_config.json") for kind in _OLDER_NAMES)
    settings: dict[str, Any] = next(filter(None, files), {})
    for key, value in settings.items():
        if value and key not in _READ_SETTINGS and value != _USUAL_SETTINGS.get(key):
            raise _unsupported(f"the setting {excerpt(f'{key}={value}')}")
    return settings


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not config or not POOLING_FLAGS.keys() >= set(modes):
        raise _unsupported(f"the pooling {excerpt(str(stated))}" if config else "no pooling config")
    return modes


def _layer(name: str, module: dict[str, str]) -> dict[str, Any]:
    kind, config = _kind(module), _json(name, "config.json", module["path"])
    ends = {config.get(f"module_{end}_name") or _VECTOR for end in ("input", "output")}
    if ends != {_VECTOR} or config.get("use_residual"):
        raise _unsupported(f"a {kind} that is residual, or not on the text's vector")
    if kind == "Normalize":
        return {"kind": kind}
    function = config.get("activation_function", "torch.nn.Tanh")
    if not function.startswith("torch.") or function.rpartition(".")[2] not in ACTIVATIONS:
        raise _unsupported(f"the activation {excerpt(function)}")
    return {
        "kind": kind,
        "path": module["path"],
        "in_features": config["in_features"],
        "out_features": config["out_features"],
        "bias": config.get("bias", True),
        "activation": function.rpartition(".")[2],
    }


def _unsupported(what: str) -> InputError:
    supported = "A Transformer, its Pooling, and plain Dense and Normalize modules can be trained."
    return refuse(KEY, f"This sentence-transformers model has {what}. {supported}")
