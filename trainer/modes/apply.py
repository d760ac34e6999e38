"""`mode=eval` and `mode=predict`: a trained model applied to data. Both only read the run."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from trainer.builder.comparison import comparison
from trainer.builder.trained import Opened
from trainer.config.output import announce, check_output
from trainer.config.request import Request
from trainer.console.progress_bar import RowProgress
from trainer.console.screen import Screen
from trainer.data import Preprocessing, Split, prepare, read_examples
from trainer.data.cache import confidential
from trainer.data.input_rows import InputRows, open_rows
from trainer.data.text.features import TextFeatures
from trainer.engine import evaluate as engine
from trainer.errors import EXIT_DONE, Problems, RunError, refuse
from trainer.export.destination import creating
from trainer.inference.generate import continue_prompt, for_terminal, read_prompt
from trainer.inference.opening import open_model
from trainer.inference.prediction_table import first_not_finite, format_predictions, formula_notices
from trainer.report.baseline import baseline_scores, legend, verdict
from trainer.rundir.files import strict_json
from trainer.runtime.calling import Forward, Outputs, tensors_in
from trainer.schema.checks import generation_keys
from trainer.schema.run import RunSpec
from trainer.signature import INPUTS
from trainer.wording import counted, printable

_BLOCK_ROWS = 2048
_SEPARATORS = {".tsv": "\t", ".tab": "\t"}
_NOT_TEXT_TABLES = {".gz", ".zip", ".json", ".jsonl", ".npy", ".parquet", ".xls", ".xlsx"}


def evaluate(request: Request) -> int:
    """Score `input`, or the run's held-out splits. `output` gets the metrics as JSON."""
    with open_model(request) as model, confidential(bool(request.spec.checkpoint.key_file)):
        return _evaluate(request, model)


def _evaluate(request: Request, model: Opened) -> int:
    spec = request.spec
    problems = Problems()
    with problems.collect():
        _check_output(request)
    with problems.collect():
        splits = _splits_to_score(spec, model.preprocessing)
    problems.raise_if_any()

    with _showing_progress(spec, model.forward, sum(map(len, splits.values()))) as forward:
        metrics = {
            f"{split_name}/{name}": value
            for split_name, split in splits.items()
            for name, value in engine.evaluate(forward, model.task, split, model.device).items()
        }
    sizes = " and ".join(counted(len(split), f"{name} row") for name, split in splits.items())
    classes = model.preprocessing.classes or []
    context = comparison(model.task, classes, splits, metrics)
    lines = [printable(f"Scored {sizes} with {model.description}."), *legend(context)]
    lines += _metric_lines(metrics, baseline_scores(context), classes)
    lines = list(filter(None, [*lines, verdict(context)]))
    if spec.output:
        with creating(Path(spec.output)) as file:
            file.write(f"{strict_json(metrics, indent=2)}\n".encode())
        announce(Path(spec.output), *lines)
    else:
        print(*lines, sep="\n")
    return EXIT_DONE


def predict(request: Request) -> int:
    """Write the predictions to `output`, or else to standard output."""
    with open_model(request) as model, confidential(bool(request.spec.checkpoint.key_file)):
        return _predict(request, model)


def _predict(request: Request, model: Opened) -> int:
    spec = request.spec
    task = model.preprocessing.task_type
    if task == "language_model":
        return _predict_text(request, model)
    problems = Problems()
    for key in ["prompt"] * bool(spec.prompt) + generation_keys(request.composition.stack.origins):
        problems.add(key, f"It is for a language model, and this one does {task} of input=FILE.")
    problems.raise_if_any()
    return _predict_rows(request, model)


def _predict_text(request: Request, model: Opened) -> int:
    spec = request.spec
    features = cast(TextFeatures, model.preprocessing.features)
    problems = Problems()
    notices: list[str] = []
    with problems.collect():
        _check_output(request)
    with problems.collect():
        prompt = read_prompt(spec, features, notices)
    problems.raise_if_any()
    _tell(notices)

    text = continue_prompt(prompt, model.forward, features, spec.generate, model.device)
    if spec.output is None:
        shown = for_terminal(text) if sys.stdout.isatty() else text
        sys.stdout.buffer.write(f"{shown}\n".encode())
    else:
        with creating(Path(spec.output)) as file:
            file.write(f"{text}\n".encode())
        announce(Path(spec.output), f"Wrote the text to {spec.output}, with {model.description}.")
    return EXIT_DONE


def _predict_rows(request: Request, model: Opened) -> int:
    spec = request.spec
    assert spec.input is not None  # the schema's cross-check requires it, or a prompt
    suffix = Path(spec.output or "").suffix.lower()
    problems = Problems()
    notices: list[str] = []
    if suffix in _NOT_TEXT_TABLES:
        problems.add("output", f"Predictions are written as .csv or .tsv, not as {suffix}.")
    with problems.collect():
        _check_output(request)
    with problems.collect():
        source = open_rows(spec.data, Path(spec.input), "input", model.preprocessing, notices)
    problems.raise_if_any()
    _tell(notices + formula_notices(source.carried, model.preprocessing))

    separator = _SEPARATORS.get(suffix, ",")
    with creating(Path(spec.output)) if spec.output else nullcontext(sys.stdout.buffer) as file:
        if file.isatty():  # the rows themselves show the progress
            file.writelines(_prediction_table(model, source, separator, printable))
        else:
            with _showing_progress(spec, model.forward, source.count) as forward:
                file.writelines(
                    _prediction_table(replace(model, forward=forward), source, separator)
                )
    if spec.output:
        count = counted(source.count, "prediction")
        announce(Path(spec.output), f"Wrote {count} to {spec.output}, with {model.description}.")
    return EXIT_DONE


def _prediction_table(
    model: Opened, source: InputRows, separator: str, show: Callable[[str], str] = str
) -> Iterator[bytes]:
    """Encodes, predicts and formats a block of rows at a time."""
    features, chunk = model.preprocessing.features, engine.chunk_size(model.task.data)
    step, done = chunk * math.ceil(_BLOCK_ROWS / chunk), 0
    for start in range(0, max(source.count, 1), step):
        inputs = source.take(slice(start, start + step))
        lengths = features.buckets_of(inputs) if isinstance(features, TextFeatures) else None
        arrays = {INPUTS: inputs}
        for answers in engine.predict(model.forward, model.task, arrays, model.device, lengths):
            if (broken := first_not_finite(answers)) is not None:
                raise RunError(
                    f"The model's output is not finite for data row {done + broken + 1:,}, so the "
                    f"predictions were abandoned. It used {model.description}."
                )
            carried = {name: texts[done : done + chunk] for name, texts in source.carried.items()}
            yield from format_predictions(answers, carried, separator, show, header=done == 0)
            done += chunk


@contextmanager
def _showing_progress(spec: RunSpec, forward: Forward, total: int) -> Iterator[Forward]:
    """`forward`, counting its rows on standard error."""
    screen = Screen(sys.stderr)
    progress = RowProgress(screen, total)

    def counting(*args: Tensor, **kwargs: Tensor) -> Outputs:
        outputs = forward(*args, **kwargs)
        progress.advance(len(tensors_in((args, kwargs))[0]))
        return outputs

    try:
        yield forward if spec.logging.level == "warning" else counting
    finally:
        screen.clear()


def _splits_to_score(spec: RunSpec, fitted: Preprocessing) -> dict[str, Split]:
    if spec.input:
        notices: list[str] = []
        split = read_examples(spec.data, Path(spec.input), "input", fitted, notices)
        _tell(notices)
        return {"input": split}
    if spec.data.type == "custom" or spec.data.path is not None:
        dataset = prepare(spec.data, fitted.task_type, fitted)
        held_out = {"valid": dataset.valid, "test": dataset.test}
        if splits := {name: split for name, split in held_out.items() if split is not None}:
            return splits
    raise refuse("input", "There are no held-out rows to score. Give labelled data: input=FILE.")


def _check_output(request: Request) -> None:
    if request.spec.output:
        check_output(request, Path(request.spec.output))


def _tell(notices: Iterable[str]) -> None:
    for notice in notices:
        print(printable(f"note: {notice}"), file=sys.stderr)


def _metric_lines(
    metrics: dict[str, Any], trivial: dict[str, float], classes: list[str]
) -> Iterator[str]:
    """A line for each number, and a line for each class of a per-class metric."""
    names = [printable(name) for name in classes]
    metric_width, class_width = max(map(len, metrics)), max(map(len, names), default=0)
    for metric, value in metrics.items():
        if not isinstance(value, list):
            beside = f"  baseline {_shown(trivial[metric])}" if metric in trivial else ""
            yield f"{metric:<{metric_width}}  {_shown(value):<11}{beside}".rstrip()
            continue
        yield metric
        rows = [list(map(_shown, row if isinstance(row, list) else [row])) for row in value]
        width = max(len(cell) for row in rows for cell in row)
        for name, row in zip(names, rows, strict=True):
            yield f"  {name:<{class_width}}  {' '.join(cell.rjust(width) for cell in row)}"


def _shown(value: float | None) -> str:
    if value is None:
        return "undefined"
    return str(value) if isinstance(value, int) else f"{value:.6g}"
