"""`mode=eval`: score a trained model on held-out data, or on `input`. The run is only read."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.builder.comparison import comparison
from trainer.builder.objectives import validating
from trainer.config.output import announce, check_output
from trainer.config.request import Request
from trainer.data.sources import Source
from trainer.errors import EXIT_DONE, Problems
from trainer.export.destination import creating
from trainer.generation import scoring
from trainer.inference.console import print_notices, showing_progress
from trainer.inference.eval_callbacks import EvalCallbacks
from trainer.inference.held_out import splits_to_score
from trainer.inference.opening import open_run
from trainer.inference.run import Run
from trainer.report.baseline import baseline_scores, legend, verdict
from trainer.rundir.files import strict_json
from trainer.wording import counted, printable


def evaluate(request: Request) -> int:
    """Print the metrics. `output` gets them as JSON."""
    spec, problems = request.spec, Problems()
    with open_run(request) as run:
        if spec.output:
            with problems.collect():
                check_output(request, Path(spec.output))
        with problems.collect():
            splits = splits_to_score(run, notices := list[str]())
            print_notices(notices)
        with problems.collect():
            callbacks = EvalCallbacks(request, run)
        problems.raise_if_any()
        callbacks.begin()
        metrics: dict[str, Any] = {}
        with showing_progress(spec, sum(map(run.work_to_score, splits.values()))) as progress:
            for split, source in splits.items():
                began = time.perf_counter()
                found = _scoring(run, split).score(source, progress)
                metrics |= {f"{split}/{name}": value for name, value in found.items()}
                callbacks.add_split(split, len(source), time.perf_counter() - began)
        callbacks.end(metrics)
        lines = _report(run, splits, metrics)
    if spec.output:
        with creating(Path(spec.output)) as file:
            file.write(f"{strict_json(metrics, indent=2)}\n".encode())
        announce(Path(spec.output), *lines)
    else:
        print(*lines, sep="\n")
    return EXIT_DONE


def _scoring(run: Run, split: str) -> Run:
    """The run as it scores a split: validation rows never get a threshold that they chose."""
    return replace(run, task=validating(run.spec, run.task)) if split == "valid" else run


def _report(run: Run, splits: dict[str, Source], metrics: dict[str, Any]) -> list[str]:
    sizes = " and ".join(counted(len(split), f"{name} row") for name, split in splits.items())
    classes = run.preprocessing.classes or []
    context = comparison(run.task, classes, splits, metrics)
    lines = [printable(f"Scored {sizes} with {run.description}.")]
    lines += legend(context | {"metrics": metrics})
    for name, split in splits.items():
        lines += [f"{name}/{line}" for line in scoring.describe(run.spec.task, run.task, split)]
    lines += _metric_lines(metrics, baseline_scores(context), classes)
    return list(filter(None, [*lines, verdict(context)]))


def _metric_lines(
    metrics: dict[str, Any], trivial: dict[str, float], classes: list[str]
) -> Iterator[str]:
    """A line for each number, and for each item of a list: by class, if it has one for each."""
    metric_width = max(map(len, metrics))
    for metric, value in metrics.items():
        if not isinstance(value, list):
            beside = f"  baseline {_shown(trivial[metric])}" if metric in trivial else ""
            yield f"{metric:<{metric_width}}  {_shown(value):<11}{beside}".rstrip()
            continue
        yield metric
        by_class = len(classes) == len(value)
        names = [printable(classes[at]) if by_class else str(at) for at in range(len(value))]
        rows = [list(map(_shown, row if isinstance(row, list) else [row])) for row in value]
        name_width = max(map(len, names), default=0)
        width = max((len(cell) for row in rows for cell in row), default=0)
        for name, row in zip(names, rows, strict=True):
            yield f"  {name:<{name_width}}  {' '.join(cell.rjust(width) for cell in row)}"


def _shown(value: object) -> str:
    if value is None:
        return "undefined"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
