"""The pipeline of every kind of data: read, hold out, fit columns, encode, hash, compare on resume.

Splits go by the config key that could name them: `TRAIN`, `VALID` and `TEST`.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa

from trainer.data.cache import confidential
from trainer.data.columns.base import Features, LabelEncoder
from trainer.data.columns.chat import ChatModel
from trainer.data.columns.text_pairs import TextEncoder
from trainer.data.copies import count_seen, count_seen_across, describe_copies
from trainer.data.dataset import Dataset
from trainer.data.examples import E, Examples, Selection
from trainer.data.folds import FoldedSource, OutOfFold
from trainer.data.formats.pictures.framing import Framing
from trainer.data.formats.tables.records import RECORDS
from trainer.data.holdout import AllFolds, Folds, Shares
from trainer.data.memory import within_memory
from trainer.data.preprocessing import AnyLabel, Preprocessing
from trainer.data.readers.base import AnyReader, ReadContext
from trainer.data.sources import Source
from trainer.data.sources.arrays import InputRows
from trainer.data.splits import SPLIT_NAMES, TEST, TRAIN, VALID, held_out_split
from trainer.data.statistics.drift import refuse_drift
from trainer.data.warm_start import inherited
from trainer.errors import InputError, Problems, refuse
from trainer.schema.data import DataSpec, as_type
from trainer.schema.data.base import ALL_FOLDS, USUAL_VALID, BaseDataSpec
from trainer.schema.data.mix import training_paths
from trainer.schema.task.base import LabelRequest
from trainer.signature import FOLD
from trainer.wording import listing, quoted

_ANY_LABEL = LabelRequest()
_LABELS_OF_TOKENS = ("language_model", "preference", "seq2seq")

Splits = dict[str, Selection[Any]]
Item = TypeVar("Item")
Result = TypeVar("Result")


def prepare(
    spec: DataSpec,
    request: LabelRequest = _ANY_LABEL,
    fitted: Preprocessing | None = None,
    *,
    keep_integers: bool = False,
    embeds: bool = False,
    earlier: Preprocessing | None = None,
    chat_model: ChatModel | None = None,
    text_encoder: TextEncoder | None = None,
    framing: Framing | None = None,
) -> Dataset:
    """Read, split and encode a run's data.

    With `fitted`, as on resume, nothing is fitted again, and data that differs is refused.
    `keep_integers` is for a model that can take arrays of ids, and `embeds` for one that learns a
    vector for each id in a table. Ids of a warm start's `earlier` run stay ids.
    """
    if fitted and request.kind not in ("auto", fitted.label_kind):
        raise refuse("task.type", f"The run's task is {fitted.label_kind}, and cannot change.")
    context = ReadContext(
        request,
        fitted,
        keep_integers=keep_integers,
        embeds=embeds,
        chat_model=chat_model or ChatModel(),
        earlier=earlier,
        text_encoder=text_encoder or TextEncoder(),
        framing=framing,
    )
    # An encoder-decoder reads a table in its own way, under any `data.type`.
    is_seq2seq = fitted.label_kind == "seq2seq" if fitted else context.chat_model.encoder_decoder
    with _open_reader("seq2seq" if is_seq2seq else spec.type, spec, context, TRAIN) as reader:
        dataset = _prepare(reader, request, fitted)
    # Arrow would keep the memory of the parsed text for as long as the run lasts.
    pa.default_memory_pool().release_unused()
    return dataset


def prepare_like(earlier: Preprocessing, spec: DataSpec, dataset: Dataset) -> Dataset:
    """Encode `dataset` again, with what it can take over from the preprocessing of another run."""
    fitted = inherited(earlier, dataset.preprocessing, spec)
    if fitted == dataset.preprocessing:
        return dataset
    again = prepare(spec, fitted=fitted.model_copy(update={"digests": {}}))
    return replace(again, notices=list(dict.fromkeys(dataset.notices + again.notices)))


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Source:
    """Encode the examples to score at `path`, which config `key` names.

    For a model with no run, such as an ONNX file, `spec` may be of another type than `fitted`.
    """
    context = ReadContext(_ANY_LABEL, fitted, scored=path, notices=notices)
    with _open_later_reader(spec, fitted, context, key) as reader:
        examples = held_out_split(reader.read(path, key), key, notices)
        chosen = _weighted(reader.select(examples, fitted.label), fitted.weight, key, notices)
        _check_weights(chosen, str(examples.path))
        source, _ = reader.encode(chosen, key, fitted.features, fitted.label)
        _check_drift(
            reader, {key: chosen}, {key: chosen}, {key: source}, fitted.features, fitted.label
        )
        return source


def open_rows(
    spec: DataSpec,
    rows: Path | pa.Table | Mapping[str, Any],
    key: str,
    fitted: Preprocessing,
    notices: list[str],
) -> InputRows:
    """Check the examples to predict: a file, a table, or arrays by name. They need no label."""
    path = rows if isinstance(rows, Path) else Path(RECORDS)
    records = rows if isinstance(rows, pa.Table) else None
    arrays = rows if isinstance(rows, Mapping) else None
    context = ReadContext(_ANY_LABEL, fitted, records=records, arrays=arrays, notices=notices)
    # What has no file has no name in the cache either.
    with confidential(path is not rows), _open_later_reader(spec, fitted, context, key) as reader:
        return reader.open_rows(path, key, fitted.features)


def _open_later_reader(
    spec: DataSpec, fitted: Preprocessing, context: ReadContext, key: str
) -> AbstractContextManager[AnyReader]:
    """Open the reader of files for a trained model, which its features name."""
    features = fitted.features
    spec = as_type(spec, features.file_type or features.type)
    return _open_reader(features.type, spec, context, key)


@contextmanager
def _open_reader(name: str, spec: DataSpec, context: ReadContext, key: str) -> Iterator[AnyReader]:
    module = import_module(f"trainer.data.readers.{name}")
    with within_memory(key), closing(module.open_reader(spec, context)) as reader:
        yield reader


def _prepare(reader: AnyReader, request: LabelRequest, fitted: Preprocessing | None) -> Dataset:
    notices, problems = reader.notices, Problems()
    resumed = bool(fitted and fitted.digests)  # a warm start's preprocessing has none yet

    # 1. Read the files, and their labels and weights.
    found = _read(reader, problems)
    with problems.collect():
        label, reason = (
            (fitted.label, fitted.task_reason) if fitted else reader.fit_label(found[TRAIN])
        )
        given = _each(found, partial(_select, reader, label), found if resumed else {})
        # 2. Hold out.
        shares = _shares(reader.spec, given, label)
        splits = given | reader.hold_out(given[TRAIN], label, shares)
    if problems.found and not resumed:
        reader.find_more_problems(found, problems)
    problems.raise_if_any()
    reader.preview(splits)
    at_random = any(shares) and not (reader.spec.group or reader.spec.time)
    copies = None
    if at_random and (fitted is None or fitted.copies_together):
        copies = reader.find_copies(given[TRAIN], splits[TRAIN])
    if copies is not None:
        splits = given | reader.hold_out(replace(given[TRAIN], copies=copies), label, shares)
        notices.append(describe_copies(copies))
    _check_splits(splits, label, notices)

    # 3. Fit the columns to the training split.
    features = fitted.features if fitted else reader.fit(splits[TRAIN])
    if label and not fitted:
        labels = splits[TRAIN].labels
        label = label if labels is None else label.fit(labels, request)
        label = label.for_inputs(features.inputs)

    # 4. Encode and hash.
    encode = partial(reader.encode, features=features, label=label)
    encoded = _each(splits, encode, found if resumed else {})
    sources = {key: source for key, (source, _) in encoded.items()}
    digests = {key: _with_weights(digest, splits[key]) for key, (_, digest) in encoded.items()}
    if (folds := splits[TRAIN].folds) is not None:
        if FOLD in (source := sources[TRAIN]).fields:
            raise refuse("data.fold", f"It adds the field {FOLD} to each example. Rename yours.")
        sources |= {TRAIN: FoldedSource(source, folds), VALID: OutOfFold(source, folds)}
        digests[VALID] = hashlib.sha256(digests[TRAIN].encode() + folds.tobytes()).hexdigest()

    # 5. Compare: with the run's own data on a resume, and otherwise with what was fitted.
    if fitted and resumed:
        if changed := [key for key in SPLIT_NAMES if fitted.digests.get(key) != digests.get(key)]:
            raise InputError(*reader.explain_change(changed, found))
    else:
        later = {key: each for key, each in given.items() if fitted or key != TRAIN}
        _check_drift(reader, later, splits if fitted else later, sources, features, label)
        fitted = Preprocessing(
            features=features,
            label=cast(AnyLabel | None, label),
            task_reason=reason,
            weight=reader.spec.weight,
            digests=digests,
            copies_together=copies is not None,
            folds=0 if folds is None else int(folds.max()) + 1,
            examples=len(sources[TRAIN]),
            class_counts=reader.count_classes(splits[TRAIN], sources[TRAIN], label)
            if label
            else [],
        )
    # A random split has kept copies apart already, unless they are there by chance.
    chosen = {key: each for key, each in splits.items() if key in given or not at_random}
    seen = count_seen(
        {key: reader.compared(each, features) for key, each in chosen.items()}, notices
    )
    if folds is not None and not at_random:
        seen[VALID] = count_seen_across(folds, reader.compared(splits[TRAIN], features), notices)
    train, valid, test = sources[TRAIN], sources.get(VALID), sources.get(TEST)
    return Dataset(train, valid, test, fitted, notices, seen, has_own_valid=VALID in given)


def _read(reader: AnyReader, problems: Problems) -> dict[str, Examples]:
    """Read the splits that are given as files. Faults of held-out files are left in `problems`."""
    spec = reader.spec
    if not training_paths(spec):
        raise refuse(TRAIN, "No data is given. Set data.path to a file or a folder.")
    found: dict[str, Examples] = {}
    with problems.collect():
        found |= reader.read_training()
        if TRAIN not in found:
            raise refuse(TRAIN, f"{spec.path} holds held-out examples only, and no training part.")
    for key, setting in {VALID: spec.has_folds or spec.valid, TEST: spec.test}.items():
        if setting is not None and found.pop(key, None) is not None:
            by_folds = "data.folds" if spec.folds else "data.fold"
            setter = by_folds if key == VALID and spec.has_folds else key
            reader.notices.append(
                f"{setter} is set, so the {SPLIT_NAMES[key]} part of data.path is left out."
            )
        if isinstance(setting, str):
            with problems.collect():
                found[key] = held_out_split(reader.read(Path(setting), key), key, reader.notices)
    if TRAIN not in found:
        problems.raise_if_any()
    return found


def _select(
    reader: AnyReader, label: LabelEncoder | None, examples: Examples, key: str
) -> Selection[Any]:
    chosen = reader.select(examples, label)
    labels = chosen.labels
    if key != TRAIN and label and labels is not None and (absent := label.absent_classes(labels)):
        reader.notices.append(f"The {SPLIT_NAMES[key]} set has no example of: {listing(absent)}.")
    return _weighted(chosen, reader.spec.weight, key, reader.notices)


def _weighted(chosen: Selection[E], name: str | None, key: str, notices: list[str]) -> Selection[E]:
    """Read the weights in column `name`. Only the training data must have that column."""
    if name is None:
        return chosen
    examples, rows = chosen.examples, chosen.rows
    if key != TRAIN and not examples.has_column(name):
        notices.append(f"{examples.path} has no {quoted(name)}, so each of its examples weighs 1.")
        return replace(chosen, weights=np.ones(len(rows), np.float32))
    column, numbers = examples.column(name, "data.weight")
    weights = numbers.read(column)
    column.require(np.isnan(weights), rows, "data.weight")
    if (weights[rows] < 0).any():
        raise column.refuse(weights < 0, "is negative, and data.weight needs 0 or more.")
    return replace(chosen, weights=weights[rows].astype(np.float32))


def _shares(spec: BaseDataSpec, given: Splits, label: LabelEncoder | None) -> Shares:
    usual = 0.0 if VALID in given else USUAL_VALID
    settings = usual if spec.valid is None else spec.valid, spec.test
    valid, test = (share if isinstance(share, float) else 0.0 for share in settings)
    if spec.fold == ALL_FOLDS:
        if label and label.type in _LABELS_OF_TOKENS:
            raise refuse(
                "data.fold",
                "A language model cannot be a mean over folds. To cross-validate one, sweep over "
                "them: -m data.folds=5 data.fold=0,1,2,3,4.",
            )
        return Shares(AllFolds(spec.folds), test)
    shares = Shares(Folds(spec.folds, spec.fold) if spec.folds else valid, test)
    if (spec.group or spec.time) and VALID in given and not any(shares):
        reason = "The data comes with its splits, so none is left to draw. Set data.valid=0.2."
        raise refuse("data.group" if spec.group else "data.time", reason)
    return shares


def _check_splits(splits: Splits, label: LabelEncoder | None, notices: list[str]) -> None:
    for key, each in splits.items():
        _check_weights(each, f"the {SPLIT_NAMES[key]} set")
    labels, weights, folds = splits[TRAIN].labels, splits[TRAIN].weights, splits[TRAIN].folds
    if folds is not None and weights is not None and np.ptp(folds[weights > 0]) == 0:
        raise refuse("data.weight", "Only one fold has any weight, so its model has no example.")
    if label and labels is not None and (absent := label.absent_classes(labels)):
        notices.append(f"The split leaves no training row of: {listing(absent)}.")


def _check_weights(chosen: Selection[Any], name: str) -> None:
    if chosen.weights is not None and not chosen.weights.any():
        raise refuse("data.weight", f"Every example of {name} weighs 0.")


def _check_drift(
    reader: AnyReader,
    files: Splits,
    splits: Splits,
    sources: Mapping[str, Source],
    features: Features,
    label: LabelEncoder | None,
) -> None:
    """Refuse inputs of `splits`, and labels of whole `files`, unlike those that were fitted to."""
    problems = Problems()
    for key, each in splits.items():
        with problems.collect():
            reader.check_drift(each, sources[key], features)
    for each in files.values():
        if label and each.labels is not None:
            with problems.collect():
                mismatch = label.mismatch(each.labels, series=reader.spec.time is not None)
                subject = reader.label_place(each.examples)
                refuse_drift(subject, mismatch, reader.spec.allow_drift, reader.notices)
    problems.raise_if_any()


def _with_weights(digest: str, chosen: Selection[Any]) -> str:
    if chosen.weights is None:
        return digest
    return hashlib.sha256(digest.encode() + chosen.weights.tobytes()).hexdigest()


def _each(
    splits: Mapping[str, Item],
    work: Callable[[Item, str], Result],
    unchanged: Mapping[str, Examples],
) -> dict[str, Result]:
    """Do `work` on every split, and refuse all faults at once.

    `unchanged` are the files of a resumed run. They had no fault when it began.
    """
    results, problems = {}, Problems()
    for key, item in splits.items():
        with problems.collect():
            results[key] = work(item, key)
        if key not in results and key in unchanged:
            problems.add(key, f"{unchanged[key].path} is not the data that the run began with.")
    problems.raise_if_any()
    return results
