"""The examples that a model has not trained on: for a bag, each by the member of its fold."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from trainer.data import InputRows
from trainer.data.folds import OutOfFold
from trainer.data.sources import Source
from trainer.engine.folds import chunks_of
from trainer.engine.order import Integers
from trainer.errors import refuse
from trainer.export.onnx_runtime import OnnxModel
from trainer.inference.prediction_table import Column, apart_from
from trainer.inference.run import OnRows, Run, joined
from trainer.tasks.base import Answers

_BLOCK_ROWS = 2**14


def splits_to_score(run: Run, notices: list[str]) -> dict[str, Source]:
    """Read the labelled examples of `input`, or else the run's `valid` and `test`."""
    if run.spec.input:
        return {"input": run.read_examples(Path(run.spec.input), notices)}
    splits = run.held_out()
    if run.preprocessing.folds and isinstance(run.forward, OnnxModel):
        splits.pop("valid", None)
        reason = "The graph is the mean over the folds, so it has trained on every row outside the"
        if not splits:
            raise refuse("input", f"{reason} test set, and there is none. Give input=FILE.")
        notices.append(f"{reason} test set. Only that is used.")
    if not splits:
        raise refuse("input", "There are no held-out rows. Give others: input=FILE.")
    return splits


class HeldOutRows:
    """A run's held-out examples to predict, with the columns that say which each is."""

    def __init__(self, run: Run, notices: list[str]) -> None:
        self._run, self._splits = run, splits_to_score(run, notices)
        sources = self._splits.values()
        places = [source.locate(slice(None)) for source in sources]
        counts = {name: len(s) * s.rows_per_answer for name, s in self._splits.items()}
        self.carried = {"split": [name for name, count in counts.items() for _ in range(count)]}
        self.spread_texts = {
            name: [text for each in sources for text in each.spread_texts[name]]
            for name in next(iter(sources)).spread_texts
        }
        if any(files for _, files in places):
            self.carried["file"] = [
                f for lines, files in places for f in files or [""] * len(lines)
            ]
        if words := [each for source in sources for each in source.words]:
            self.carried["tokens"] = cast(list[Any], words)

    def __len__(self) -> int:
        return len(self.carried["split"])

    def answers(self, progress: OnRows | None) -> Iterator[Answers]:
        """Yield the task's answers in the files' order, after each row's line and fold."""
        run = self._run
        unit = (
            "line" if run.spec.data.type in ("table", "text", "tagged", "text_pairs") else "index"
        )
        for source in self._splits.values():
            if source.spread:  # its rows say by themselves which they are
                yield from run.answers(source, progress)
                continue
            for start in range(0, len(source), _BLOCK_ROWS):
                rows = np.arange(start, min(start + _BLOCK_ROWS, len(source)))
                places = {unit: source.locate(rows).lines}
                if isinstance(source, OutOfFold):
                    places["fold"] = source.folds[rows]
                    passes = iter([self._out_of_fold(source, rows, progress)])
                else:
                    places |= {"fold": np.full(len(rows), -1)} if run.preprocessing.folds else {}
                    passes = run.answers(self._inputs(source, rows), progress)
                yield from _beside(places, passes)

    def _out_of_fold(self, source: Source, rows: Integers, progress: OnRows | None) -> Answers:
        run, passes, places = self._run, list[Answers](), []
        for chunk in chunks_of(source, len(rows), rows):
            member = replace(run, forward=chunk.through(run.forward))
            passes += member.answers(self._inputs(source, rows[chunk.places]), progress)
            places.append(np.asarray(chunk.places))
        order = np.argsort(np.concatenate(places))
        return {name: _in_order(column, order) for name, column in joined(passes).items()}

    def _inputs(self, source: Source, rows: Integers) -> InputRows:
        lengths = None if source.lengths is None else source.lengths[rows]
        fields = self._run.task.data.fields_to_answer(source.fields)
        chosen = InputRows(fields, lambda own: source.take(rows[own]), rows, {}, lengths)
        chosen.streamed = source.streamed
        return chosen


def _in_order(column: Column, order: Integers) -> Any:
    return [column[at] for at in order.tolist()] if isinstance(column, list) else column[order]


def _beside(places: dict[str, Any], passes: Iterator[Answers]) -> Iterator[Answers]:
    done = 0
    for answers in passes:
        rows = slice(done, done := done + len(next(iter(answers.values()))))
        names = zip(apart_from([*answers], [*places]), places.values(), strict=True)
        yield {**{name: column[rows] for name, column in names}, **answers}
