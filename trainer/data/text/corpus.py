"""Running text, cut into windows for a language model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainer.data.dataset import Dataset, Split
from trainer.data.parts import TEST, TRAIN, VALID
from trainer.data.preprocessing import Preprocessing
from trainer.data.table.decode import read_utf8
from trainer.data.text.choice import make_tokenizer
from trainer.data.text.features import TextFeatures
from trainer.data.text.label import NextToken
from trainer.data.text.tokenizers import Tokens
from trainer.data.unchanged import check_unchanged, other_text
from trainer.errors import Problems, refuse
from trainer.spec.data import DataSpec, TextSpec
from trainer.wording import counted

MAX_BYTES = 2**28
_NO_TARGET = -1
_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl"}


@dataclass(frozen=True)
class _Passage:
    text: str
    path: Path
    first_line: int = 1


def read_text(path: Path, key: str, notices: list[str]) -> str:
    """In any encoding and with any line ends. It always ends in a line feed."""
    too_large = refuse(key, f"{path} holds more than {MAX_BYTES:,} bytes, the limit for a text.")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise too_large
    content = read_utf8(path, key, notices)
    if len(content) > MAX_BYTES:
        raise too_large
    if content.isspace():
        raise refuse(key, f"{path} holds no text.")
    return content.decode()


def prepare(spec: TextSpec, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    passages = _passages(spec, notices)
    if fitted:
        features = cast(TextFeatures, fitted.features)
    else:
        tokenizer = make_tokenizer(spec, [passages[TRAIN].text])
        features = TextFeatures(tokenizer=tokenizer, lengths=[spec.context])
        if _TABLE_SUFFIXES & set(passages[TRAIN].path.suffixes):
            notices.append("The table is read as running text. To classify rows, set data.label.")

    problems, splits, digests = Problems(), {}, {}
    for key, passage in passages.items():
        with problems.collect():
            tokens = _encode(passage, key, features, notices)
            # Held-out windows never overlap, so that each token is scored once.
            stride = spec.context if key != TRAIN or spec.stride == "auto" else spec.stride
            splits[key] = _windows(tokens, spec.context, stride, passage)
            digests[key] = hashlib.sha256(tokens.data).hexdigest()
    problems.raise_if_any()
    if fitted:
        fitted = check_unchanged(fitted, digests, other_text)
    preprocessing = fitted or Preprocessing(
        features=features,
        label=NextToken(vocabulary=features.tokenizer.size),
        task_reason="the data is text, with no data.label",
        digests=digests,
        examples=len(splits[TRAIN]),
    )
    return Dataset(splits[TRAIN], splits.get(VALID), splits.get(TEST), preprocessing, notices)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    features = cast(TextFeatures, fitted.features)
    passage, context = _Passage(read_text(path, key, notices), path), features.inputs.length
    return _windows(_encode(passage, key, features, notices), context, context, passage)


def _passages(spec: TextSpec, notices: list[str]) -> dict[str, _Passage]:
    """A fraction is held out from the end: first comes training, then validation, then test."""
    sources = {TRAIN: spec.path, VALID: spec.valid, TEST: spec.test}
    problems, passages = Problems(), {}
    for key, source in sources.items():
        if isinstance(source, str):
            with problems.collect():
                passages[key] = _Passage(read_text(Path(source), key, notices), Path(source))
    problems.raise_if_any()
    text, path = passages[TRAIN].text, passages[TRAIN].path
    end = len(text)
    for key in (TEST, VALID):
        if (share := sources[key]) and not isinstance(share, str):
            start = end - round(share * len(text))
            if start < 2:
                raise refuse(key, "That leaves no text to train on. Lower data.valid or data.test.")
            passages[key] = _Passage(text[start:end], path, text.count("\n", 0, start) + 1)
            end = start
    return passages | {TRAIN: _Passage(text[:end], path)}


def _encode(passage: _Passage, key: str, features: TextFeatures, notices: list[str]) -> Tokens:
    tokens = features.encode_running(passage.text)
    if len(tokens) < 2:
        found = counted(len(tokens), "token")
        raise refuse(key, f"It gives {found} of {passage.path.name}; a language model needs 2.")
    if unknown := int(np.count_nonzero(tokens == features.tokenizer.unknown)):
        notices.append(f"{key} has {counted(unknown, 'token')} that the tokenizer does not know.")
    return tokens


def _windows(tokens: Tokens, context: int, stride: int, passage: _Passage) -> Split:
    """Views, so windows that overlap take no more memory. The last is filled up with no target."""
    places = len(tokens) - 1
    count = 1 + max(0, -(-(places - context) // stride))
    filling = (0, (count - 1) * stride + context - places)
    inputs = np.pad(tokens[:-1], filling)
    targets = np.pad(tokens[1:], filling, constant_values=_NO_TARGET)
    # Exact for characters, and near enough for a message with other tokens.
    starts = np.arange(count) * stride * len(passage.text) // len(tokens)
    breaks = np.flatnonzero(np.frombuffer(passage.text.encode("ascii", "replace"), np.uint8) == 10)
    return Split(
        sliding_window_view(inputs, context)[::stride],
        sliding_window_view(targets, context)[::stride],
        passage.first_line + np.searchsorted(breaks, starts),
    )
