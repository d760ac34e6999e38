"""Prepares prompts and answers for a pretrained encoder-decoder."""

from typing import Any

from trainer import hub
from trainer.data import ChatModel, Dataset, Preprocessing, prepare
from trainer.data.formats.chat_table import template_columns
from trainer.data.readers.seq2seq import NoTextLabelError
from trainer.errors import refuse
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec
from trainer.schema.task.seq2seq import SEQ2SEQ
from trainer.wording import quoted


def prepare_seq2seq(spec: RunSpec, earlier: Preprocessing | None) -> Dataset | None:
    """Prepare a new run's data, if its task is `seq2seq` or turns out to be."""
    model, data, request = spec.model, spec.data, spec.task.label_request
    is_set = request.kind == SEQ2SEQ
    labelled = data.type in ("table", "text") and isinstance(getattr(data, "label", None), str)
    if not (is_set or (spec.task.type == "auto" and (labelled or data.type == "chat"))):
        return None
    config = None
    if isinstance(model, HuggingFaceSpec):
        config = hub.model_config("model.name", str(model.name))
    if not (isinstance(model, HuggingFaceSpec) and getattr(config, "is_encoder_decoder", False)):
        if not is_set:
            return None
        raise refuse(
            "model.name" if config else "model.type",
            "seq2seq needs a pretrained encoder-decoder, as in model=huggingface "
            "model.name=google-t5/t5-small. Any other language model learns the same from "
            "data=chat, with data.prompt and data.response, under task=auto.",
        )
    longest = getattr(config, "max_position_embeddings", None)
    features = earlier.features if earlier else None
    chat_model = ChatModel(model.name, features, longest, encoder_decoder=True)
    try:
        dataset = prepare(data, request, chat_model=chat_model)
    except NoTextLabelError:
        if data.type == "text":
            return None
        raise refuse(
            "data.label",
            "Its cells are not sentences that mostly differ. To write them, set task=seq2seq. To "
            "predict a class or a number, set data=text.",
        ) from None
    prompt = getattr(dataset.preprocessing.features, "prompt", None)
    if prompt and not template_columns(prompt) and (prefixes := _prefixes(config)):
        dataset.notices.append(
            f"The model was taught its tasks by prefixes: {', '.join(map(quoted, prefixes))}. "
            f"To use one, set data.prompt={quoted(f'PREFIX{{{prompt}}}')}."
        )
    return dataset


def _prefixes(config: Any) -> list[str]:
    """What T5's config says that its prompts began with."""
    tasks = getattr(config, "task_specific_params", None) or {}
    return [task["prefix"] for task in tasks.values() if task.get("prefix")]
