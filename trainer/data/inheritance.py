"""Carries a run's preprocessing over to the new data of a warm start.

Weights are learnt for particular scales, categories, tokens and classes. So the new run takes the
earlier one's scales, and both runs' inputs and outputs get names by which to match them.
"""

import hashlib
from collections.abc import Hashable, Iterator

from trainer.data.arrays.features import ArraysFeatures
from trainer.data.images.features import WHOLE_RANGES, ImagesFeatures
from trainer.data.labels import ClassLabel, NumberLabel
from trainer.data.preprocessing import Preprocessing
from trainer.data.spelling import name_key, value_key
from trainer.data.table.encoders import MAX_CATEGORIES, CategoryEncoder
from trainer.data.table.features import ColumnEncoder, TableFeatures
from trainer.data.table.vectors import VectorEncoder
from trainer.data.text.features import TextFeatures
from trainer.data.text.label import NextToken
from trainer.data.text.tokenizers import MAX_WORDS, Characters, Tokenizer, Words
from trainer.schema.data import DataSpec, ImagesSpec, TableSpec
from trainer.signature import Names
from trainer.wording import listing

Features = TableFeatures | ImagesFeatures | TextFeatures | ArraysFeatures


def inherited(earlier: Preprocessing, new: Preprocessing, spec: DataSpec) -> Preprocessing:
    """`new`, with all of `earlier` that suits its data and `spec`."""
    features, label = _features(earlier.features, new.features, spec), new.label
    if isinstance(label, NextToken) and isinstance(features, TextFeatures):
        label = NextToken(vocabulary=features.tokenizer.size)
    elif (
        isinstance(label, NumberLabel)
        and isinstance(earlier.label, NumberLabel)
        and name_key(label.column) == name_key(earlier.label.column)
    ):
        label = earlier.label.model_copy(update={"column": label.column})
    return new.model_copy(update={"features": features, "label": label})


def names_of(fitted: Preprocessing) -> Names:
    """A name for each input and output. Equal names in two runs mean the same."""
    features = fitted.features
    return Names(
        columns=list(_input_names(features)) if isinstance(features, TableFeatures) else [],
        tokens=_token_names(features.tokenizer) if isinstance(features, TextFeatures) else [],
        outputs=_output_names(fitted),
    )


def mismatches(earlier: Preprocessing, new: Preprocessing) -> Iterator[str]:
    """Sentences on what the two do not share. New categories, words and classes are no mismatch."""
    old, now = earlier.features, new.features
    if old.type != now.type:
        yield f"It was trained on data={old.type}, and this is data={now.type}."
    elif isinstance(old, TableFeatures) and isinstance(now, TableFeatures):
        then, here = ({_column_identity(e): e.column for e in f.encoders} for f in (old, now))
        if gone := [column for identity, column in then.items() if identity not in here]:
            yield f"It read columns that are absent here, or read otherwise: {listing(gone)}."
        if added := [name for key, name in here.items() if key not in then and name not in gone]:
            yield f"It has no weights for these columns: {listing(added)}."
    elif isinstance(old, TextFeatures) and isinstance(now, TextFeatures):
        if not set(names_of(earlier).tokens) <= set(names_of(new).tokens):
            yield f"It read {old.tokenizer.describe()}, and not {now.tokenizer.describe()}."
    elif _scaling(old) != _scaling(now):
        yield "Its inputs had other channels, or another data.normalize."
    if earlier.task_type != new.task_type or (
        new.vocabulary is None and not set(_output_names(earlier)) & set(_output_names(new))
    ):
        yield f"It predicted {earlier.label.describe()}, and this run {new.label.describe()}."


def _features(old: Features, new: Features, spec: DataSpec) -> Features:
    match old, new:
        case TableFeatures(), TableFeatures():
            assert isinstance(spec, TableSpec)
            return _table(old, new, spec)
        case TextFeatures(), TextFeatures():
            return new.model_copy(update={"tokenizer": _tokenizer(old.tokenizer, new.tokenizer)})
        case ImagesFeatures(), ImagesFeatures():
            assert isinstance(spec, ImagesSpec)
            if spec.channels not in ("auto", len(old.mean)):
                return new
            own = {"crop", "flip", "column", "peaks"}
            own |= set() if spec.size == "auto" else {"height", "width"}
            # Black and white carry over only from one set of dim or shifted pictures to another.
            own |= {"levels"} if {old.levels, new.levels} & {None, WHOLE_RANGES} else set()
            return old.model_copy(update={name: getattr(new, name) for name in own})
        case ArraysFeatures(), ArraysFeatures():
            if len(old.mean) != len(new.mean) or (old.scale is None) != (new.scale is None):
                return new
            own = {"shape", "inputs_name", "label_name"}
            # Otherwise the new arrays are checked against the old ones, whose scale they get.
            if spec.allow_drift or old.shape != new.shape or not (old.peaks or old.columns):
                own |= {"peaks", "columns"}
            return old.model_copy(update={name: getattr(new, name) for name in own})
    return new


def _scaling(features: Features) -> object:
    return features.model_dump(include={"mean", "scale", "deviation"})


def _table(old: TableFeatures, new: TableFeatures, spec: TableSpec) -> TableFeatures:
    earlier = {name_key(encoder.column): encoder for encoder in old.encoders}
    declared = set(map(name_key, spec.columns))
    encoders = []
    for encoder in new.encoders:
        kept = earlier.get(name_key(encoder.column), encoder)
        other_kind = kept.type != encoder.type and name_key(encoder.column) in declared
        if other_kind or (kept.type == encoder.type and _is_raw(kept) != _is_raw(encoder)):
            kept = encoder
        elif isinstance(kept, CategoryEncoder) and isinstance(encoder, CategoryEncoder):
            kept = _with_new_categories(kept, encoder)
        encoders.append(kept.model_copy(update={"column": encoder.column}))
    return new.model_copy(update={"encoders": encoders})


def _is_raw(encoder: ColumnEncoder) -> bool:
    """Whether it was fitted under `data.normalize=false`."""
    number = encoder.elements[0] if isinstance(encoder, VectorEncoder) else encoder
    return getattr(number, "bounds", ()) is None


def _with_new_categories(old: CategoryEncoder, new: CategoryEncoder) -> CategoryEncoder:
    known = set(map(value_key, old.categories))
    added = [text for text in new.categories if value_key(text) not in known]
    room = MAX_CATEGORIES - len(old.categories)
    update = {
        "categories": old.categories + added[:room],
        "flags_other": old.flags_other or new.flags_other or len(added) > room,
        "flags_missing": old.flags_missing or new.flags_missing,
        "complete": old.complete and new.complete and len(added) <= room,
    }
    return old.model_copy(update=update)


def _tokenizer(old: Tokenizer, new: Tokenizer) -> Tokenizer:
    match old, new:
        case Characters(), Characters():
            return Characters(alphabet="".join(dict.fromkeys(old.alphabet + new.alphabet)))
        case Words(), Words():
            return Words(words=list(dict.fromkeys(old.words + new.words))[:MAX_WORDS])
    return new


def _column_identity(encoder: ColumnEncoder) -> Hashable:
    """Equal for encoders that give the same inputs, or differ only by their categories."""
    if isinstance(encoder, CategoryEncoder):
        return name_key(encoder.column), encoder.type
    settings = encoder.model_dump_json(exclude={"column"}).encode()
    return name_key(encoder.column), hashlib.sha256(settings).digest()


def _input_names(features: TableFeatures) -> Iterator[Hashable]:
    for encoder in features.encoders:
        places: list[Hashable] = list(range(encoder.width))
        if isinstance(encoder, CategoryEncoder):
            flags = [("other",)] * encoder.flags_other + [("missing",)] * encoder.flags_missing
            places = [*encoder.categories, *flags]
        identity = _column_identity(encoder)
        yield from ((identity, place) for place in places)


def _token_names(tokenizer: Tokenizer) -> list[Hashable]:
    if isinstance(tokenizer, Characters | Words):
        pieces = tokenizer.alphabet if isinstance(tokenizer, Characters) else tokenizer.words
        reserved = range(tokenizer.size - len(pieces))
        return [(tokenizer.type, piece) for piece in (*reserved, *pieces)]
    definition = hashlib.sha256(tokenizer.definition.encode()).digest()
    return [(definition, token) for token in range(tokenizer.size)]


def _output_names(fitted: Preprocessing) -> list[Hashable]:
    label = fitted.label
    if isinstance(label, NumberLabel):
        return [(name_key(label.column), label.mean, label.scale)]
    if isinstance(label, ClassLabel) and label.values is not None:
        return [(label.type, f"{value:.17g}") for value in label.values]
    classes = fitted.classes or []
    keys = list(map(value_key, classes))
    # Classes that were kept apart by their letter case go by their spelling.
    return [(label.type, name) for name in (keys if len(set(keys)) == len(keys) else classes)]
