"""Prepares pairs of texts for the model that is to embed them, and suggests how to train it."""

from typing import cast

from trainer.data import Dataset, prepare
from trainer.data.columns.text_pairs import TextEncoder, TextPairsFeatures
from trainer.errors import refuse
from trainer.models.huggingface.sentence_modules import DOCUMENT_PROMPTS, read_modules
from trainer.schema.data.text import MAX_CONTEXT
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec
from trainer.schema.shape import Tree

_BATCH_SIZE = 32
_TOKENS_PER_PASS = 4096
_FINE_TUNING_RATE = 2e-5
"""Less than for a classifier, as there is no new head to learn."""
_RANKING = "spearman"


def prepare_text_pairs(spec: RunSpec) -> Dataset:
    """Prepare a new run's data, with a pretrained model's tokenizer, prompts and length."""
    if not isinstance(spec.model, HuggingFaceSpec):
        return prepare(spec.data, spec.task.label_request)
    own = read_modules(name := str(spec.model.name))
    documents = (own.prompts[each] for each in DOCUMENT_PROMPTS if each in own.prompts)
    sided = own.prompts.get("query", ""), next(documents, "")
    query, document = sided if any(sided) else (own.default_prompt,) * 2
    context = min(own.context, MAX_CONTEXT)
    encoder = TextEncoder(name, context, own.lower_case, own.default_prompt, query, document)
    dataset = prepare(spec.data, spec.task.label_request, text_encoder=encoder)
    if not own.pools_prompt and any(
        cast(TextPairsFeatures, dataset.preprocessing.features).prefixes
    ):
        raise refuse(
            "model.name",
            "It leaves prompts out of its pooling, which is not supported. To train it with none, "
            "set data.first_prefix='' and data.second_prefix=''.",
        )
    if own.similarity != "cosine" and {"kind": "Normalize"} not in own.layers[-1:]:
        dataset.notices.append(
            f"The model was made for the {own.similarity} of vectors. It is trained for the cosine."
        )
    return dataset


def for_text_pairs(defaults: Tree, spec: RunSpec, dataset: Dataset) -> Tree:
    """Take passes of a bounded size, and judge scored pairs by their order."""
    features = cast(TextPairsFeatures, dataset.preprocessing.features)
    if isinstance(spec.model, HuggingFaceSpec):
        micro = max(1, _TOKENS_PER_PASS // (features.longest * len(features.columns)))
        defaults = defaults | {"batch_size": _BATCH_SIZE, "micro_batch_size": micro}
        if not spec.model.lora and (spec.model.pretrained or spec.model.init_from):
            defaults["optimizer"] = defaults["optimizer"] | {"lr": _FINE_TUNING_RATE}
    metrics, target = getattr(spec.task, "metrics", ()), dataset.preprocessing.info.target
    if target and not target.shape and (metrics == "auto" or _RANKING in metrics):
        # CoSENT is mostly the loss of a split's few worst pairs.
        return defaults | {"objective": {"metric": f"valid/{_RANKING}"}}
    return defaults
