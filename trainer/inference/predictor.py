"""Answers rows that are in memory, quickly and from any thread: for Python and for the server."""

import math
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.data import InputRows
from trainer.data.columns.table import TableFeatures
from trainer.data.formats.tables.records import Columns, Records, as_table, columns_of
from trainer.data.readers.few_rows import FewRows
from trainer.engine.evaluate import chunk_size
from trainer.inference.prediction_table import Column, apart_from, as_column, flat_columns
from trainer.inference.run import Run, joined
from trainer.schema.custom import CUSTOM
from trainer.schema.data import TableSpec
from trainer.signature import INPUTS

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_GENERATOR = threading.Lock()
"""Held for a pass that seeds torch's generator, which all of a process's threads share."""


class Predictor:
    """Gives the answers of `mode=predict`. Reading and answering are apart, to allow batching."""

    def __init__(self, run: Run) -> None:
        self.run = run
        spec, fitted = run.spec, run.preprocessing
        self.writing = threading.Lock()
        """Held while a language model writes, as its cache serves one call at a time."""
        self.takes_arrays = fitted.features.type in ("arrays", "fields")
        self.takes_histories = fitted.features.type == "series"
        """Whether the given rows belong together, and are answered by other rows."""
        self._few = None
        is_table = isinstance(fitted.features, TableFeatures)
        if is_table and isinstance(spec.data, TableSpec):
            self._few = FewRows(spec.data, fitted)
        # These draw no random number, keep no state, and answer every row in one shape.
        is_builtin = CUSTOM not in (spec.model.type, spec.task.type)
        is_plain = is_table and is_builtin and isinstance(run.forward, torch.nn.Module)
        self._lean_rows = chunk_size(run.task.data) if is_plain else 0
        self._classes = _class_values(run)

    def read(self, given: Path | Records | Columns, notices: list[str]) -> InputRows:
        """Check and encode examples, for a task that does not generate."""
        if isinstance(given, Path):
            return self.run.read_inputs(given, notices)
        columns = given if isinstance(given, Mapping) else columns_of(given)
        if self.takes_arrays:
            return self.run.read_inputs(columns, notices)
        few = self._few.open_rows(columns, notices) if self._few else None
        return self.run.read_inputs(as_table(columns), notices) if few is None else few

    def answer(self, source: InputRows) -> dict[str, Column]:
        """Compute the task's columns. Classes that are all integers, or truths, come as such."""
        answers = self._lean(source) if 0 < len(source) <= self._lean_rows else None
        if answers is None:
            passes, pending = [], self.run.answers(source)
            while True:
                with _GENERATOR:
                    if (found := next(pending, None)) is None:
                        break
                passes.append(found)
            answers = joined(passes)
        for name, values in self._classes.items():
            if isinstance(classes := answers.get(name), list):
                answers[name] = [values.get(each, each) for each in classes]
        return answers

    def carried(self, source: InputRows) -> Mapping[str, list[Any]]:
        """Return the columns that say which row an answer is for. Arrays have only an index."""
        return {"index": list(range(len(source)))} if self.takes_arrays else source.carried

    def predict(
        self, given: Path | Columns, notices: list[str]
    ) -> tuple[Mapping[str, list[Any]], dict[str, Column]]:
        """Return the given columns that predictions repeat, as text, and the answers."""
        if not self.run.task.generates:
            source = self.read(given, notices)
            return self.carried(source), self.answer(source)
        rows = given if isinstance(given, Path) else as_table(given)
        with self.writing:
            prompts = self.run.read_prompts(rows, notices)
            return prompts.carried, joined(list(self.run.written_answers(prompts)))

    def records(self, given: Records, notices: list[str]) -> list[dict[str, Any]]:
        """Answer each record with one that has the columns of `mode=predict`."""
        columns = columns_of(given)
        return as_records(beside(*self.predict(columns, notices), columns))

    def _lean(self, source: InputRows) -> dict[str, Column] | None:
        """One bare pass. None if an answer is not finite, for `Run.answers` to say where."""
        run = self.run
        with torch.inference_mode():
            inputs = torch.from_numpy(source.take(slice(None))[INPUTS]).to(run.device)
            found = run.task.answer(run.forward, {INPUTS: inputs})
        answers = {name: as_column(values) for name, values in found.items()}
        numbers = [each.ravel() for each in answers.values() if isinstance(each, np.ndarray)]
        return answers if not numbers or math.isfinite(np.concatenate(numbers).sum()) else None


def beside(
    carried: Mapping[str, list[str]], answers: Mapping[str, Column], given: Columns
) -> dict[str, Any]:
    """The columns of `mode=predict`. A carried one has the `given` values, in place of text."""
    own = flat_columns(answers)
    if not carried:
        return own
    originals = {name.strip(): values for name, values in given.items()}
    values = (originals.get(name, texts) for name, texts in carried.items())
    return dict(zip(apart_from([*own], [*carried]), values, strict=True)) | own


def as_records(columns: Columns) -> list[dict[str, Any]]:
    lists = [each.tolist() if hasattr(each, "tolist") else each for each in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _class_values(run: Run) -> dict[str, dict[str, Any]]:
    """For each column of classes that are no text, the value that each spelling stands for."""
    if (target := run.task.data.target) is None:
        return {}
    heads = {f"{name}/prediction": head for name, head in target.heads.items()}
    found = {}
    for name, head in (heads or {"prediction": target}).items():
        read: Callable[[str], Any] | None = None
        if sorted(map(str.lower, head.classes)) == ["false", "true"]:
            read = _is_true
        elif all(map(_INTEGER.fullmatch, head.classes)):
            read = int
        if read and head.kind == "classification":
            found[name] = {text: read(text) for text in head.classes}
    return found


def _is_true(text: str) -> bool:
    return text.lower() == "true"
