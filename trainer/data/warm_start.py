"""Carries a run's preprocessing over to the new data of a warm start.

Weights are learnt for particular scales, categories, tokens and classes. So the new run takes the
earlier one's scales, and both runs' inputs and outputs get names by which to match them.
"""

from collections.abc import Iterator

from trainer.data.columns.base import Features, LabelEncoder
from trainer.data.preprocessing import Preprocessing
from trainer.schema.data import DataSpec
from trainer.signature import Names


def inherited(earlier: Preprocessing, new: Preprocessing, spec: DataSpec) -> Preprocessing:
    """Return the preprocessing `new`, with all of `earlier` that suits its data and `spec`."""
    features: Features = new.features
    label: LabelEncoder | None = new.label
    if earlier.features.type == new.features.type:
        features = features.inherit(earlier.features, spec)
    if label and earlier.label and label.type == earlier.label.type:
        label = label.inherit(earlier.label)
    label = label and label.for_inputs(features.inputs)
    return new.model_copy(update={"features": features, "label": label})


def names_of(fitted: Preprocessing) -> Names:
    """A name for each input and output. Equal names in two runs mean the same."""
    features, label = fitted.features, fitted.label
    return Names(
        features.column_names(), features.token_names(), label.output_names() if label else []
    )


def mismatches(earlier: Preprocessing, new: Preprocessing) -> Iterator[str]:
    """Sentences on what the two do not share. New categories, words and classes are no mismatch."""
    features: Features = new.features
    # One language model learns from running text, conversations and pairs.
    writes = earlier.signature.task == new.signature.task == "language_model"
    if earlier.features.type == new.features.type:
        yield from features.differences(earlier.features)
    elif writes:
        if not set(earlier.features.token_names()) <= set(features.token_names()):
            yield "It read other tokens."
    else:
        old, own = earlier.features.type, new.features.type
        yield f"It was trained on data={old}, and this is data={own}."
    then, now = (each.label.output_names() if each.label else [] for each in (earlier, new))
    if (earlier.label_kind != new.label_kind and not writes) or (now and set(then).isdisjoint(now)):
        was, wanted = (
            each.label.describe() if each.label else "no label" for each in (earlier, new)
        )
        yield f"It predicted {was}, and this run {wanted}."
