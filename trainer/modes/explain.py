"""`mode=explain`: how much a trained model relies on each column. The run is only read."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.config.output import announce, check_output
from trainer.config.request import Request
from trainer.data.sources import Source
from trainer.engine.evaluate import chunk_size, score_examples
from trainer.engine.importance import InputColumn, columns_of, sample_of, shuffled_scores
from trainer.errors import EXIT_DONE, InputError, Problems, did_you_mean, refuse
from trainer.export.destination import creating, is_stream
from trainer.inference.console import print_notices, showing_progress
from trainer.inference.held_out import splits_to_score
from trainer.inference.opening import open_run
from trainer.inference.prediction_parquet import PARQUET, write_parquet
from trainer.inference.prediction_table import format_predictions
from trainer.inference.run import Run
from trainer.schema.task.base import SupervisedSpec
from trainer.tasks import build_task
from trainer.tasks.losses import LOSS
from trainer.tasks.scoring import Scores, summarize
from trainer.wording import counted, excerpt, format_score, printable

_KEY = "explain.metric"
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MOST_SHOWN = 30


def explain(request: Request) -> int:
    """Print each column's importance, the most important first. `output` gets them as a table."""
    spec, problems = request.spec, Problems()
    metric = (spec.explain.metric or spec.objective.metric).removeprefix("valid/")
    with open_run(request) as run:
        if spec.output:
            with problems.collect():
                _check_output(request, Path(spec.output))
        with problems.collect():
            columns = _columns(run)
            split, source = next(iter(splits_to_score(run, notices := list[str]()).items()))
            print_notices(notices)
            run, sign = _measuring(run, metric, source)
        problems.raise_if_any()
        count = min(len(source), spec.explain.rows)
        plain, shuffled = _shuffle(run, source, columns, metric, count)
    worsening = sign * (plain - shuffled)
    ranked = np.argsort(-worsening.mean(axis=1), kind="stable")
    names, worsening = [columns[at].name for at in ranked], worsening[ranked]
    kind = "out-of-fold" if split == "valid" and run.preprocessing.folds else split
    lines = [
        f"From {counted(spec.explain.repeats, 'shuffle')} of each column among "
        f"{counted(count, f'{kind} row')}, with {run.description}.",
        f"The {metric} of {format_score(plain)} {'falls' if sign > 0 else 'rises'} by:",
        *_lines(names, worsening, _MOST_SHOWN if spec.output else len(names)),
    ]
    if spec.output:
        _write(Path(spec.output), names, worsening.mean(axis=1) + 0.0)
        announce(Path(spec.output), *lines, f"Wrote {spec.output}")
    else:
        print(*map(printable, lines), sep="\n")
    return EXIT_DONE


def _check_output(request: Request, output: Path) -> None:
    check_output(request, output)
    if output.suffix.lower() not in (*_SEPARATORS, PARQUET) and not is_stream(output):
        raise refuse("output", "Importances are written as .csv, .tsv or .parquet.")


def _columns(run: Run) -> list[InputColumn]:
    if run.task.generates or not (columns := columns_of(run.preprocessing)):
        raise refuse(
            "mode",
            "explain shuffles the columns of a table, the places of a vector, or a dataset's "
            "fields. This run's examples are each one picture, text or array, or the history of "
            "one series.",
        )
    return columns


def _measuring(run: Run, metric: str, source: Source) -> tuple[Run, int]:
    """Return the run with a task that gives `metric`, and 1 if higher is better or else -1."""
    spec, task = run.spec, run.task
    if metric not in (LOSS, *task.metric_names) and isinstance(spec.task, SupervisedSpec):
        asked = spec.task.model_copy(update={"metrics": [metric.rpartition("/")[2]]})
        try:
            task = build_task(asked, task.data)
        except InputError as error:
            raise InputError(*(replace(p, subject=_KEY) for p in error.problems)) from None
        task.wiring = run.task.wiring
    first = np.arange(min(len(source), chunk_size(task.data)))
    given = summarize(task, score_examples(run.forward, task, source, run.device, rows=first))
    if isinstance(given.get(metric), list):
        raise refuse(_KEY, "It is a list. Choose a metric that is one number.")
    if metric not in (known := [name for name in given if not isinstance(given[name], list)]):
        reason = f"The task gives no such number.{did_you_mean(metric, known)}"
        raise refuse(_KEY, f"{reason}\nIt has: {', '.join(known)}")
    higher = task.higher_is_better(metric)
    if f"valid/{metric}" == spec.objective.metric and spec.objective.direction != "auto":
        higher = spec.objective.direction == "maximize"
    if higher is None:
        raise refuse(_KEY, f"Nothing says which way {metric} is better. Choose another.")
    return replace(run, task=task), 1 if higher else -1


def _shuffle(
    run: Run, source: Source, columns: list[InputColumn], metric: str, count: int
) -> tuple[float, NDArray[np.float64]]:
    repeats, seed = run.spec.explain.repeats, run.spec.explain.seed
    if count < 2:
        raise refuse("input", "One row cannot be shuffled. Give labelled data: input=FILE.")
    with showing_progress(run.spec, count * (1 + len(columns) * repeats)) as progress:

        def score(shuffled: Source) -> Scores:
            scores = score_examples(run.forward, run.task, shuffled, run.device)
            if progress:
                progress(len(shuffled))
            return scores

        examples = sample_of(source, count, seed)
        plain, shuffled = shuffled_scores(
            score, run.task, examples, columns, metric=metric, repeats=repeats, seed=seed
        )
    if math.isnan(plain) or np.isnan(shuffled).any():
        raise refuse(_KEY, f"{metric} is undefined on these rows. Choose another, or other rows.")
    return plain, shuffled


def _lines(names: list[str], worsening: NDArray[np.float64], most: int) -> list[str]:
    shown = [excerpt(name, 60) for name in names[:most]]
    width = max(map(len, shown))
    lines = [
        f"  {name:<{width}}  {own.mean() + 0.0:>11.5g}" + f" ± {own.std():.2g}" * (len(own) > 1)
        for name, own in zip(shown, worsening, strict=False)
    ]
    return lines + [f"  ... and {len(names) - most:,} more"] * (len(names) > most)


def _write(output: Path, names: list[str], importances: NDArray[np.float64]) -> None:
    table, suffix = {"column": names, "importance": importances.tolist()}, output.suffix.lower()
    with creating(output) as file:
        if suffix == PARQUET:
            write_parquet(file, [table], {})
        else:
            file.writelines(format_predictions(table, {}, _SEPARATORS.get(suffix, ",")))
