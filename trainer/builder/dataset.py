"""Prepares the data of a run, and designs its model for that data."""

from dataclasses import replace
from typing import Any

from trainer.builder.chat import prepare_chats
from trainer.builder.embedded_ids import embedding_layer
from trainer.builder.fitted import has_usual_loss
from trainer.builder.keyed_data import under_key
from trainer.builder.pictures import prepare_pictures
from trainer.builder.seq2seq import prepare_seq2seq
from trainer.builder.source_adapters import kept_frozen_type
from trainer.builder.tagging import within_model
from trainer.builder.text_pairs import prepare_text_pairs
from trainer.builder.warm_start import source_preprocessing
from trainer.data import Dataset, Preprocessing, prepare, prepare_like, quiet
from trainer.errors import InputError
from trainer.models import design_model, embeds_ids
from trainer.models.huggingface.writing import writing_facts
from trainer.schema.custom import CUSTOM
from trainer.schema.data import ImagesSpec, TextSpec
from trainer.schema.data.tagged import TaggedSpec
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec
from trainer.signature import Signature

_FITTED_ANEW = ("trees",)


def dataset_for(spec: RunSpec, fitted: Preprocessing | None) -> Dataset:
    """Prepare a run's data. For a new run, `fitted` is None and the model is designed too."""
    with under_key(spec.checkpoint.key_file), quiet(spec.logging.level == "warning"):
        if fitted:
            return prepare(spec.data, spec.task.label_request, fitted)
        earlier = source_preprocessing(spec)
        if pairs := prepare_seq2seq(spec, earlier):
            dataset = pairs
        elif spec.data.type == "chat":
            dataset = prepare_chats(spec, earlier)
        else:
            dataset = _fit(spec, earlier)
            dataset = prepare_like(earlier, spec.data, dataset) if earlier else dataset
    if dataset.train.streamed and spec.sink.resident is True:
        dataset.notices.append("sink.resident cannot apply: the dataset is read as training goes.")
    fitted = dataset.preprocessing
    blueprint = _design(spec, fitted.signature, earlier.blueprint if earlier else {})
    # The blueprint is saved and exported in the same file as the preprocessing.
    return replace(dataset, preprocessing=fitted.model_copy(update={"blueprint": blueprint}))


def _design(spec: RunSpec, signature: Signature, earlier: dict[str, Any]) -> dict[str, Any]:
    """The model's blueprint. `earlier` is that of a warm start's source."""
    signature = replace(signature, usual_loss=has_usual_loss(spec.task, signature.task))
    blueprint = design_model(spec.model, signature, earlier)
    if earlier.keys() == blueprint.keys():
        # Sizes that follow from the data would not fit the source's weights.
        autos = (name for name in blueprint if getattr(spec.model, name, None) == "auto")
        blueprint |= {name: earlier[name] for name in autos if name not in _FITTED_ANEW}
    if isinstance(spec.model, HuggingFaceSpec) and signature.task == "language_model":
        blueprint |= writing_facts(str(spec.model.name))
    return blueprint | kept_frozen_type(spec, earlier)


def _fit(spec: RunSpec, earlier: Preprocessing | None) -> Dataset:
    """Fit the data, with the picture size and the tokenizer of a pretrained model."""
    data, model, request = spec.data, spec.model, spec.task.label_request
    if data.type == "text_pairs":
        return prepare_text_pairs(spec)
    if isinstance(data, ImagesSpec) and isinstance(model, HuggingFaceSpec):
        return prepare_pictures(data, str(model.name), request, earlier)
    if isinstance(data, TaggedSpec) and isinstance(model, HuggingFaceSpec):
        data = within_model(data, model)
    takes_models_tokenizer = isinstance(data, TextSpec | TaggedSpec) and data.tokenizer == "auto"
    if not (takes_models_tokenizer and isinstance(model, HuggingFaceSpec)):
        own, embeds = model.type == CUSTOM, embeds_ids(model, earlier.blueprint if earlier else {})
        integers = own or embedding_layer(spec) is not None
        return prepare(data, request, keep_integers=integers, embeds=embeds, earlier=earlier)
    try:
        return prepare(data.model_copy(update={"tokenizer": model.name}), request)
    except InputError as error:
        problems = (
            replace(problem, subject="model.name")
            if problem.subject == "data.tokenizer"
            else problem
            for problem in error.problems
        )
        raise InputError(*problems) from None
