"""Running text, cut into windows for a language model."""

from pathlib import Path
from typing import cast

from trainer.data.dataset import Dataset, Split
from trainer.data.parts import TEST, TRAIN, VALID
from trainer.data.preprocessing import Preprocessing
from trainer.data.table.decode import check_bytes, read_bytes, to_text
from trainer.data.text.choice import make_tokenizer
from trainer.data.text.features import TextFeatures
from trainer.data.text.label import NextToken
from trainer.data.text.passage import Passage
from trainer.data.text.windows import cut_windows
from trainer.data.unchanged import check_unchanged, other_text
from trainer.data.unsupported import refuse_structured
from trainer.errors import Problems, refuse
from trainer.schema.data import DataSpec, TextSpec

MAX_BYTES = 2**28


def read_passage(spec: DataSpec, path: Path, key: str, notices: list[str]) -> Passage:
    """In any encoding and with any line ends. It always ends in a line feed."""
    data = read_bytes(path, key, MAX_BYTES, "a text")
    if data.startswith((b"PAR1", b"PK\x03\x04")) and b"\0" in data:
        raise refuse(key, f"{path} is a table, and no running text. Name its label: data.label.")
    data = to_text(data, path, key, spec.encoding if isinstance(spec, TextSpec) else None, notices)
    check_bytes(len(data), MAX_BYTES, "a text", path, key)
    if data.isspace():
        raise refuse(key, f"{path} holds no text.")
    return Passage(memoryview(data), path)


def prepare(spec: TextSpec, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    passages = _passages(spec, notices, new_run=fitted is None)
    if fitted:
        features = cast(TextFeatures, fitted.features)
    else:
        tokenizer = make_tokenizer(spec, passages[TRAIN].blocks())
        features = TextFeatures(tokenizer=tokenizer, lengths=[spec.context])

    problems, splits, digests = Problems(), {}, {}
    for key, passage in passages.items():
        with problems.collect():
            # Held-out windows never overlap, so that each token is scored once.
            stride = spec.context if key != TRAIN or spec.stride == "auto" else spec.stride
            splits[key], digests[key] = cut_windows(
                passage, features, spec.context, stride, key, notices
            )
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
    passage, context = read_passage(spec, path, key, notices), features.inputs.length
    refuse_structured(passage.utf8, path, key)
    return cut_windows(passage, features, context, context, key, notices)[0]


def _passages(spec: TextSpec, notices: list[str], new_run: bool) -> dict[str, Passage]:
    """A fraction is held out from the end: first comes training, then validation, then test."""
    sources = {TRAIN: spec.path, VALID: spec.valid, TEST: spec.test}
    problems, passages = Problems(), {}
    for key, source in sources.items():
        if isinstance(source, str):
            with problems.collect():
                passages[key] = read_passage(spec, Path(source), key, notices)
                if new_run:
                    refuse_structured(passages[key].utf8, Path(source), key)
    problems.raise_if_any()
    end = length = passages[TRAIN].characters
    for key in (TEST, VALID):
        if (share := sources[key]) and not isinstance(share, str):
            end -= round(share * length)
            if end < 2:
                raise refuse(key, "That leaves no text to train on. Lower data.valid or data.test.")
            passages[TRAIN], passages[key] = passages[TRAIN].cut(end)
    return passages
