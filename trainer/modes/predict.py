"""`mode=predict`: answer the rows of `input`, or a prompt. The run is only read."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from trainer.config.output import announce, check_output, check_output_folder
from trainer.config.request import Request
from trainer.data.formats.pictures.decode import SUFFIXES as PICTURE_SUFFIXES
from trainer.errors import EXIT_DONE, Problems, refuse
from trainer.export.destination import creating, is_stream
from trainer.inference.console import for_terminal, print_notices, showing_progress
from trainer.inference.held_out import HeldOutRows
from trainer.inference.opening import open_run
from trainer.inference.prediction_arrays import write_arrays
from trainer.inference.prediction_lines import write_lines
from trainer.inference.prediction_masks import write_masks
from trainer.inference.prediction_parquet import PARQUET, write_parquet
from trainer.inference.prediction_table import format_predictions, formula_notices
from trainer.inference.prediction_words import CONLL, Carried, by_word, flattened, write_conll
from trainer.inference.prompt_files import PromptRows, lone_text
from trainer.inference.run import OnRows, Run
from trainer.schema.checks import generation_keys
from trainer.schema.run import RunSpec
from trainer.tasks.base import Answers
from trainer.wording import counted, printable

_WRITERS = {
    ".jsonl": write_lines,
    ".ndjson": write_lines,
    ".npz": write_arrays,
    PARQUET: write_parquet,
}
_SEPARATORS = {".tsv": "\t", ".tab": "\t"}
_OTHER_FORMATS = {".gz", ".zip", ".json", ".npy", ".xls", ".xlsx"}

Passes = Callable[[OnRows | None], Iterable[Answers]]


def predict(request: Request) -> int:
    """Write the predictions to `output`, or else to standard output."""
    output, problems = request.spec.output, Problems()
    with open_run(request) as run:
        if output:
            with problems.collect():
                (check_output_folder if _writes_masks(run) else check_output)(request, Path(output))
        written = (_answer_prompts if run.task.generates else _answer_rows)(request, run, problems)
    if output:
        announce(Path(output), f"Wrote {written} to {output}, with {run.description}.")
    return EXIT_DONE


def _answer_prompts(request: Request, run: Run, problems: Problems) -> str:
    spec = request.spec
    if spec.held_out:
        raise refuse("held_out", "A language model answers prompt=TEXT, or those of input=FILE.")
    notices: list[str] = []
    with problems.collect():
        if (text := lone_text(spec, run.preprocessing, notices)) is None:
            _check_ending(spec, problems)
            rows = run.read_prompts(Path(str(spec.input)), notices)
        else:
            prompt = run.read_prompt(text, "input" if spec.input else "prompt", notices)
            rows = PromptRows([prompt], {"prompt": [text]})
    problems.raise_if_any()
    on_text = run.preprocessing.features.type == "text"
    if on_text and spec.generate.template == "auto" and rows.prompts[0].is_chat:
        notices.append("It is a chat model, so it answers. generate.template=false continues.")
    print_notices(notices)
    if text is None or _ending(spec) in _WRITERS:
        return _write_rows(run, partial(run.written_answers, rows), len(rows), rows.carried)
    with _opened(spec.output) as file:
        show = for_terminal if file.isatty() else str
        pieces = (piece.text for piece in run.writer.stream(prompt, spec.generate))
        for piece in chain([] if prompt.is_chat else [text], pieces, "\n"):
            file.write(show(piece).encode())
            if file.isatty():
                file.flush()
    return "the answer" if prompt.is_chat else "the text"


def _answer_rows(request: Request, run: Run, problems: Problems) -> str:
    spec = request.spec
    for key in ["prompt"] * bool(spec.prompt) + generation_keys(request.composition.stack.origins):
        problems.add(
            key, "It is for a language model, and this one answers the rows of input=FILE."
        )
    _check_ending(spec, problems)
    notices: list[str] = []
    files: Iterable[str] | None
    with problems.collect():
        own = spec.data.path if spec.data.type == "series" and not spec.held_out else None
        if (given := spec.input or own) is not None:
            source = run.read_inputs(Path(given), notices)
            answer: Passes = partial(run.answers, source)
            count, carried = len(source) * source.rows_per_answer, source.carried
            files, repeated = source.files, source.spread_texts
        elif spec.prompt is None:  # under `held_out`, or for a `data._target_`
            rows = HeldOutRows(run, notices)
            answer, count, carried = rows.answers, len(rows), rows.carried
            files, repeated = carried.get("file"), rows.spread_texts
    problems.raise_if_any()
    if repeated and _ending(spec) not in _WRITERS:
        notices += formula_notices(repeated, run.preprocessing)
    print_notices(notices)
    if _writes_masks(run) and files is not None:
        with showing_progress(spec, count) as progress:
            write_masks(Path(str(spec.output)), answer(progress), list(files))
        return counted(count, "mask")
    if run.preprocessing.features.type == "tagged" and _WRITERS.get(_ending(spec)) != write_lines:
        return _write_words(run, answer, count, carried)
    return _write_rows(run, answer, count, carried)


def _write_words(run: Run, answer: Passes, count: int, carried: Carried) -> str:
    """Write a row or a line for each word of `count` sentences."""
    if (ending := _ending(run.spec)) == CONLL:
        with _opened(run.spec.output) as file, showing_progress(run.spec, count) as progress:
            write_conll(file, answer(progress), carried["tokens"])
    else:
        if ending not in _WRITERS:
            print_notices(formula_notices(flattened(carried), run.preprocessing))
        _write_rows(run, lambda progress: by_word(answer(progress), carried), count, {})
    return f"the tags of {counted(count, 'sentence')}"


def _writes_masks(run: Run) -> bool:
    """Whether the answers are masks, and `output` is a folder for them and no table."""
    target, output = run.task.data.target, run.spec.output
    if not (target and target.masks and output) or is_stream(Path(output)):
        return False
    return Path(output).is_dir() or not _ending(run.spec)


def _ending(spec: RunSpec) -> str:
    return Path(spec.output or "").suffix.lower()


def _check_ending(spec: RunSpec, problems: Problems) -> None:
    if (ending := _ending(spec)) in _OTHER_FORMATS:
        reason = (
            f"Predictions are written as .csv, .tsv, .jsonl, .parquet or .npz, not as {ending}."
        )
        problems.add("output", reason)
    elif ending in PICTURE_SUFFIXES:
        problems.add("output", "It names a picture. Name a table or, for masks, a folder.")


def _write_rows(run: Run, answer: Passes, count: int, carried: dict[str, list[str]]) -> str:
    spec, ending = run.spec, _ending(run.spec)
    if ending not in _WRITERS:
        print_notices(formula_notices(carried, run.preprocessing))
    with _opened(spec.output) as file, showing_progress(spec, count) as progress:
        # On a terminal the rows themselves show the progress.
        passes = answer(None if file.isatty() else progress)
        if ending in _WRITERS:
            _WRITERS[ending](file, passes, carried)
        else:
            show = printable if file.isatty() else str
            file.writelines(_table(passes, carried, _SEPARATORS.get(ending, ","), show))
    return counted(count, "prediction")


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
