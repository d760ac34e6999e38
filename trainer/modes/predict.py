"""`mode=predict`: answer the rows of `input`, or continue a prompt. The run is only read."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO

from trainer.config.output import announce, check_output
from trainer.config.request import Request
from trainer.errors import EXIT_DONE, Problems
from trainer.export.destination import creating
from trainer.inference.console import print_notices, showing_progress
from trainer.inference.generate import for_terminal, read_prompt
from trainer.inference.opening import open_run
from trainer.inference.prediction_arrays import write_arrays
from trainer.inference.prediction_table import format_predictions, formula_notices
from trainer.inference.run import Run
from trainer.schema.checks import generation_keys
from trainer.tasks.base import Answers
from trainer.wording import counted, printable

_ARRAYS = ".npz"
_SEPARATORS = {".tsv": "\t", ".tab": "\t"}
_OTHER_FORMATS = {".gz", ".zip", ".json", ".jsonl", ".npy", ".parquet", ".xls", ".xlsx"}


def predict(request: Request) -> int:
    """Write the predictions to `output`, or else to standard output."""
    output, problems = request.spec.output, Problems()
    with open_run(request) as run:
        if output:
            with problems.collect():
                check_output(request, Path(output))
        written = (_continue_prompt if run.task.generates else _answer_rows)(request, run, problems)
    if output:
        announce(Path(output), f"Wrote {written} to {output}, with {run.description}.")
    return EXIT_DONE


def _continue_prompt(request: Request, run: Run, problems: Problems) -> str:
    spec = request.spec
    notices: list[str] = []
    with problems.collect():
        key, prompt = read_prompt(spec, notices)
    problems.raise_if_any()
    text = run.generate(prompt, key, notices)
    print_notices(notices)
    with _opened(spec.output) as file:
        file.write(f"{for_terminal(text) if file.isatty() else text}\n".encode())
    return "the text"


def _answer_rows(request: Request, run: Run, problems: Problems) -> str:
    spec = request.spec
    for key in ["prompt"] * bool(spec.prompt) + generation_keys(request.composition.stack.origins):
        problems.add(
            key, "It is for a language model, and this one answers the rows of input=FILE."
        )
    if (suffix := Path(spec.output or "").suffix.lower()) in _OTHER_FORMATS:
        problems.add("output", f"Predictions are written as .csv, .tsv or .npz, not as {suffix}.")
    notices: list[str] = []
    with problems.collect():
        if spec.input is not None:
            source = run.read_inputs(Path(spec.input), notices)
        elif spec.prompt is None:  # which the schema allows only for a `data._target_`
            source = run.held_out_inputs()
    problems.raise_if_any()
    carried = source.carried
    print_notices(notices)
    if suffix != _ARRAYS:
        print_notices(formula_notices(carried, run.preprocessing))

    with _opened(spec.output) as file, showing_progress(spec, len(source)) as progress:
        # On a terminal the rows themselves show the progress.
        passes = run.answers(source, None if file.isatty() else progress)
        if suffix == _ARRAYS:
            write_arrays(file, passes, carried)
        else:
            show = printable if file.isatty() else str
            file.writelines(_table(passes, carried, _SEPARATORS.get(suffix, ","), show))
    return counted(len(source), "prediction")


def _table(
    passes: Iterable[Answers],
    carried: dict[str, list[str]],
    separator: str,
    show: Callable[[str], str],
) -> Iterator[bytes]:
    done = 0
    for answers in passes:
        rows = slice(done, done := done + len(next(iter(answers.values()))))
        beside = {name: texts[rows] for name, texts in carried.items()}
        yield from format_predictions(answers, beside, separator, show, header=not rows.start)


def _opened(output: str | None) -> AbstractContextManager[BinaryIO]:
    return creating(Path(output)) if output else nullcontext(sys.stdout.buffer)
