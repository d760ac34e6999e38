"""A trained model, opened for use: it turns examples into scores and answers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from trainer.data import InputRows, Preprocessing, open_rows, prepare, read_examples
from trainer.data.memory import available_memory
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.batch import to_device
from trainer.engine.evaluate import chunk_size, evaluate, seeded
from trainer.errors import RunError, refuse
from trainer.export.onnx_runtime import OnnxModel
from trainer.generation import scoring
from trainer.generation.prompts import Prompt
from trainer.generation.seq2seq import prompter_for
from trainer.generation.writer import Writer
from trainer.inference.prediction_table import Column, as_column
from trainer.inference.prompt_files import PromptRows, prompt_notices, read_prompts, text_as_prompt
from trainer.runtime.calling import Forward
from trainer.schema.data.mix import training_paths
from trainer.schema.run import RunSpec
from trainer.tasks.base import Answers, Batch, Task, batch_size
from trainer.tasks.wiring import without_label
from trainer.wording import listing, quoted

OnRows = Callable[[int], None]
"""Is told how many more examples are done."""

_BLOCK_ROWS = 2048
_BATCHES_IN_A_BLOCK = 16
"""Within a block, prompts of like lengths are answered together."""


@dataclass(frozen=True)
class Run:
    """A model with its task and preprocessing, whatever computes it. It only reads the run.

    A method that takes `notices` adds to them what was skipped or assumed in reading.
    """

    spec: RunSpec
    forward: Forward
    device: torch.device
    task: Task
    preprocessing: Preprocessing
    description: str
    """Which weights these are, in words."""

    def held_out(self) -> dict[str, Source]:
        """Read the run's data again, and return those of `valid` and `test` that it has."""
        data, fitted = self.spec.data, self.preprocessing
        if data.type != "custom" and not training_paths(data):
            return {}
        dataset = prepare(data, fitted=fitted)
        dataset.train.start_readers()
        splits = {"valid": dataset.valid, "test": dataset.test}
        return {name: split for name, split in splits.items() if split is not None}

    def read_examples(self, path: Path, notices: list[str]) -> Source:
        """Read examples to score, with their labels if the run has any."""
        return read_examples(self.spec.data, path, "input", self.preprocessing, notices)

    def read_inputs(
        self, given: Path | pa.Table | Mapping[str, Any], notices: list[str]
    ) -> InputRows:
        """Read examples to answer, with the columns of text that their predictions repeat."""
        source = open_rows(self.spec.data, given, "input", self.preprocessing, notices)
        taken = self.task.wiring.fields.values() if self.task.wiring else ()
        if absent := [n for n in self.task.data.inputs if n in taken and n not in source.fields]:
            raise refuse("input", f"It lacks {listing(absent)}, which the model takes.")
        return source

    def score(self, source: Source, progress: OnRows | None = None) -> dict[str, Any]:
        """Compute the task's metrics, as an evaluation in training does."""
        scoring.check(self.spec.task, self.task, self.preprocessing)
        metrics = evaluate(self.forward, self.task, source, self.device, progress=progress)
        if scoring.wanted(self.task):
            greedy = partial(self.writer.greedy, progress=progress)
            metrics |= scoring.score(
                self.spec.task, self.task, source, self.writer.prompter, greedy, Group()
            )
        return metrics

    def work_to_score(self, source: Source) -> int:
        """What `score` counts up to: the examples, and the prompts that it answers."""
        answers = scoring.questions(source)[0] if scoring.wanted(self.task) else []
        return len(source) + len(answers)

    def answers(self, source: Source, progress: OnRows | None = None) -> Iterator[Answers]:
        """Yield the task's answers in order, a forward pass at a time, all with the same columns.

        For no examples there is one pass, which names the columns.
        """
        shapes: dict[str, tuple[int, ...]] = {}
        for start, batch in self._batches(source):
            with torch.no_grad(), seeded(self.device, start), without_label(self.task, "predict"):
                answers = self._answer(batch)
            shapes = shapes or self._shapes_of(answers)
            self._check(answers, shapes, start, batch_size(batch))
            answers = {name: answers[name] for name in shapes}
            if source.spread:
                arrays = {name: np.asarray(as_column(each)) for name, each in answers.items()}
                answers = source.spread(start + np.arange(batch_size(batch)), arrays)
            yield answers
            if progress:
                progress(batch_size(batch) * source.rows_per_answer)

    @cached_property
    def writer(self) -> Writer:
        """What answers or streams prompts, under any `GenerateSpec`, if the task `generates`."""
        fitted = self.preprocessing
        # A graph takes no more tokens than it was traced with.
        window = fitted.signature.inputs.shape[0] if isinstance(self.forward, OnnxModel) else None
        kind = self.spec.model.type
        if kind == "huggingface" and isinstance(self.forward, nn.Module):
            _widen_if_it_fits(self.forward, self.device)
        return Writer(prompter_for(fitted), kind, self.forward, self.task, self.device, window)

    def read_prompts(self, given: Path | pa.Table, notices: list[str]) -> PromptRows:
        """Read prompts to answer, if the task `generates`."""
        rows = read_prompts(given, self.spec, self.preprocessing, self.writer.prompter, notices)
        notices += prompt_notices(rows.prompts, self.writer, self.spec.generate.tokens)
        return rows

    def read_prompt(self, text: str, key: str, notices: list[str]) -> Prompt:
        """Encode one text, if the task `generates`. `key` is where it is from."""
        prompt = text_as_prompt(text, key, self.spec, self.writer.prompter)
        notices += prompt_notices([prompt], self.writer, self.spec.generate.tokens)
        return prompt

    def written_answers(
        self, rows: PromptRows, progress: OnRows | None = None
    ) -> Iterator[Answers]:
        """Yield the answers to prompts in order, a block at a time, as `answers` does for rows."""
        spec = self.spec.generate
        size = _BATCHES_IN_A_BLOCK * spec.batch_size
        for first in range(0, max(len(rows), 1), size):
            written = self.writer.answers(rows.prompts[first : first + size], spec, progress)
            yield {
                "prediction": [answer.text for answer in written],
                "finish_reason": [answer.finish for answer in written],
            }

    def _answer(self, batch: Batch) -> Answers:
        try:
            return self.task.answer(self.forward, batch)
        except KeyError as error:
            for name in self.task.data.inputs.keys() - batch.keys():
                if error.args == (name,):
                    reason = f"It lacks {quoted(name)}, which the task reads."
                    raise refuse("input", reason) from None
            raise

    def _batches(self, source: Source) -> Iterator[tuple[int, Batch]]:
        """Each batch with its first row. Rows are encoded in blocks, as that is faster."""
        fields = self.task.data.fields_to_answer(source.fields)
        size = chunk_size(self.task.data, self.device)
        in_blocks = source.lengths is None and not source.streamed
        block = size * math.ceil(_BLOCK_ROWS / size) if in_blocks else size
        for first in range(0, max(len(source), 1), block):
            rows = slice(first, first + block)
            arrays = source.take(rows)
            cut = self.task.answers_ignore_padding and len(source)
            length = source.bucket_of(rows) if cut else None
            for start in range(first, max(min(first + block, len(source)), 1), size):
                chunk = {name: arrays[name][start - first :][:size] for name in fields}
                yield start, to_device(chunk, fields, length, self.device)

    def _shapes_of(self, answers: Answers) -> dict[str, tuple[int, ...]]:
        if not isinstance(answers, Mapping):
            reason = f"Its answer must be a mapping of columns, not a {type(answers).__name__}."
            raise refuse("task", reason)
        if not answers:
            reason = "It returns nothing with an item for each example, so it predicts nothing."
            raise refuse("model", f"{reason} Return a mapping that has the prediction too.")
        return {name: _item_shape(column) for name, column in answers.items()}

    def _check(
        self, answers: Answers, shapes: Mapping[str, tuple[int, ...]], start: int, size: int
    ) -> None:
        for name, shape in shapes.items():
            column = answers.get(name)
            if column is None or _length(column) != size or _item_shape(column) != shape:
                reason = f"Its answer {name} must have an item of one shape for each example."
                raise refuse(
                    "task", f"{reason} For {size:,} rows from row {start + 1:,} it has not."
                )
        if broken := [row for name in shapes for row in _first_not_finite(answers[name])]:
            raise RunError(
                f"The model's output is not finite for data row {start + min(broken) + 1:,}, so "
                f"the predictions were abandoned. It used {self.description}."
            )


def _widen_if_it_fits(model: nn.Module, device: torch.device) -> None:
    """Convert frozen 16-bit weights once, which their layers would do for every token."""
    narrow = [p for p in model.parameters() if p.is_floating_point() and p.itemsize == 2]
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()[0]
    if 4 * sum(parameter.nbytes for parameter in narrow) < room:
        for parameter in narrow:
            parameter.data = parameter.data.float()


def joined(passes: Sequence[Answers]) -> dict[str, Column]:
    """Join the answers of several passes. Each column is an array of numbers, or else a list."""
    return {name: _joined([as_column(each[name]) for each in passes]) for name in passes[0]}


def _joined(parts: list[Column]) -> Column:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return np.concatenate(parts)


def _length(column: Any) -> int | None:
    is_single = getattr(column, "ndim", 1) == 0 or not hasattr(column, "__len__")
    return None if is_single or isinstance(column, str) else len(column)


def _item_shape(column: Any) -> tuple[int, ...]:
    return tuple(getattr(column, "shape", ())[1:])


def _first_not_finite(column: Any) -> list[int]:
    """The first example whose answer holds a NaN or an infinity, if there is one."""
    if isinstance(column, Tensor):
        return (~column.isfinite()).nonzero()[:1, 0].tolist()
    return [at for at, value in enumerate(column) if not _is_finite(value)][:1]


def _is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)
