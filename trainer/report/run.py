"""The page of one run."""

from collections.abc import Callable
from typing import Any

from trainer.report.before_after import before_and_after
from trainer.report.config import config_section, differences
from trainer.report.curves import curves
from trainer.report.diagnostics import diagnostics
from trainer.report.events import events
from trainer.report.landscape import landscape
from trainer.report.markup import Html, tag
from trainer.report.overview import overview
from trainer.report.page import banner, document
from trainer.report.run_files import RunFiles
from trainer.report.timing import timing
from trainer.rundir.paths import RunDir

_MISSHAPEN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def run_page(run: RunDir, summary: dict[str, Any] | None = None) -> str:
    files = RunFiles(run)
    if summary is not None:
        files.summary = summary

    def drawn(part: Callable[[RunFiles], Html], file: str) -> Html:
        """Draw one part. A file that is JSON of the wrong shape costs only its own part."""
        try:
            return part(files)
        except _MISSHAPEN:
            files.damaged.add(file)
            return Html()

    top = drawn(overview, run.summary.name)
    parts = [
        drawn(curves, run.metrics.name),
        drawn(before_and_after, run.sample_answers.name),
        tag("div.beside", drawn(events, run.events.name), drawn(timing, run.timing.name)),
        drawn(diagnostics, run.diagnostics.name),
        drawn(landscape, run.landscape.name),
        drawn(_config, run.config.name),
    ]
    damage = f"Damaged, and so left out: {', '.join(sorted(files.damaged))}."
    warning = banner("warn", damage) if files.damaged else ""
    return document(f"{files.name}: {files.status}", run.path.resolve().name, top, warning, *parts)


def _config(files: RunFiles) -> Html:
    remark = "Only what differs from the defaults. The run's config.yaml has every key."
    return config_section(list(differences(files.config)), remark)
