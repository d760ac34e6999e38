"""The data of a run, with what its model makes of it."""

from dataclasses import replace

from trainer import hub
from trainer.builder.warm_start import source_preprocessing
from trainer.data import Dataset, Preprocessing, prepare, prepare_like
from trainer.data.cache import confidential
from trainer.errors import InputError
from trainer.models import design_model
from trainer.schema.data import ImagesSpec, TextSpec
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.run import RunSpec


def dataset_for(spec: RunSpec, fitted: Preprocessing | None) -> Dataset:
    with confidential(spec.checkpoint.key_file is not None):
        if fitted:
            return prepare(spec.data, spec.task.label_request.kind, fitted)
        dataset, earlier = _fit(spec), source_preprocessing(spec)
        if earlier:
            dataset = prepare_like(earlier, spec.data, dataset)
    fitted = dataset.preprocessing
    blueprint = design_model(spec.model, fitted.signature)
    if earlier and earlier.blueprint.keys() == blueprint.keys():
        # Sizes that follow from the data would not fit the source's weights.
        autos = (name for name in blueprint if getattr(spec.model, name, None) == "auto")
        blueprint |= {name: earlier.blueprint[name] for name in autos}
    return replace(dataset, preprocessing=fitted.model_copy(update={"blueprint": blueprint}))


def _fit(spec: RunSpec) -> Dataset:
    data, model = spec.data, spec.model
    if isinstance(data, ImagesSpec) and data.size == "auto" and isinstance(model, HuggingFaceSpec):
        data = data.model_copy(update={"size": _image_size(model) or "auto"})
    takes_models_tokenizer = isinstance(data, TextSpec) and data.tokenizer == "auto"
    if not (takes_models_tokenizer and isinstance(model, HuggingFaceSpec)):
        return prepare(data, spec.task.label_request.kind)
    try:
        return prepare(
            data.model_copy(update={"tokenizer": model.name}), spec.task.label_request.kind
        )
    except InputError as error:
        problems = (
            replace(problem, subject="model.name")
            if problem.subject == "data.tokenizer"
            else problem
            for problem in error.problems
        )
        raise InputError(*problems) from None


def _image_size(model: HuggingFaceSpec) -> int | list[int] | None:
    """Pictures are decoded at the size that the model takes, and so are not resized twice."""
    size = getattr(hub.model_config("model.name", str(model.name)), "image_size", None)
    return list(size) if isinstance(size, tuple) else size
