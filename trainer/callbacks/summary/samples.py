"""Preprocessed examples, turned back into what a person can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import Summary

from trainer.callbacks.summary import values
from trainer.data import Dataset, Preprocessing
from trainer.data.images.features import ImagesFeatures
from trainer.data.table.encoders import CategoryEncoder, NumberEncoder
from trainer.data.table.features import ColumnEncoder, TableFeatures
from trainer.data.table.truth import BooleanEncoder
from trainer.data.table.vectors import VectorEncoder
from trainer.data.table.words import WordsEncoder
from trainer.data.text.features import TextFeatures
from trainer.data.text.tokenizers import Words

_MOST_COLUMNS = 64
_MOST_TERMS = 8
_MOST_TOKENS = 512
_MINUTES_A_DAY = 1440

Array = NDArray[Any]


def show(dataset: Dataset, rows: Sequence[int]) -> list[Summary.Value]:
    """A table with a row for each training example, and their pictures if they are pictures."""
    split, fitted = dataset.train.select(np.array(rows)), dataset.preprocessing
    columns = {"origin": list(map(str, split.origins))}
    if fitted.vocabulary is None:
        columns["label"] = [_label(fitted, target) for target in split.targets]
    shown, pictures = list(columns.items()), []
    match fitted.features:
        case ImagesFeatures():
            pictures = [values.picture(f"inputs/{n}", row) for n, row in enumerate(split.inputs)]
        case TextFeatures() as text:
            shown.append(("text", [_text(text, row) for row in split.inputs]))
        case TableFeatures() as features:
            for encoder, span in list(features.spans())[:_MOST_COLUMNS]:
                shown.append((encoder.column, [_cell(encoder, row[span]) for row in split.inputs]))
        case _:
            numbers = split.inputs.reshape(len(split), -1)[:, :_MOST_COLUMNS]
            shown += [(f"input {n}", [f"{x:.4g}" for x in xs]) for n, xs in enumerate(numbers.T)]
    lines = list(zip(*([name, *cells] for name, cells in shown), strict=True))
    return [values.table("inputs/examples", lines), *pictures]


def _label(fitted: Preprocessing, target: Array) -> str:
    if classes := fitted.classes:
        return ", ".join(classes[n] for n in (np.flatnonzero(target) if target.ndim else [target]))
    return ", ".join(f"{x * fitted.target_scale + fitted.target_mean:.6g}" for x in target.flat)


def _text(features: TextFeatures, row: Array) -> str:
    tokens = [token for token in row.tolist() if token != features.inputs.padding][:_MOST_TOKENS]
    if isinstance(tokenizer := features.tokenizer, Words):
        reserved = tokenizer.size - len(tokenizer.words)
        return " ".join(tokenizer.words[t - reserved] if t >= reserved else "?" for t in tokens)
    return features.decode(tokens)


def _cell(encoder: ColumnEncoder, inputs: Array) -> str:
    match encoder:
        case CategoryEncoder():
            names = [*encoder.categories, *["(other)"] * encoder.flags_other, ""]
            return names[inputs.argmax()] if inputs.any() else ""
        case WordsEncoder():
            heaviest = np.argsort(-inputs, kind="stable")[:_MOST_TERMS]
            return ", ".join(encoder.terms[n] for n in heaviest if inputs[n])
        case NumberEncoder():
            number = _number(encoder, inputs)
            return "" if number is None else f"{number:.6g}"
        case BooleanEncoder():
            number = _number(encoder.number, inputs)
            return "" if number is None else str(number > 0.5).lower()
        case VectorEncoder():
            pairs = zip(encoder.elements[:_MOST_TERMS], inputs.tolist(), strict=False)
            return " ".join(f"{element.restored(value):.3g}" for element, value in pairs)
        case _ if not encoder.trend:
            places = zip(encoder.cycles, inputs[-len(encoder.cycles) :].tolist(), strict=True)
            return ", ".join(
                f"{each.restored(at):.3g} of the {name}" for (name, each), at in places
            )
        case _:
            days = _number(encoder.moment, inputs)
            # To the nearest minute: float32 holds no more.
            return "" if days is None else str(np.datetime64(round(days * _MINUTES_A_DAY), "m"))


def _number(encoder: NumberEncoder, inputs: Array) -> float | None:
    if encoder.flags_missing and inputs[1]:
        return None
    return encoder.restored(float(inputs[0]))
