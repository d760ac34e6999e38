"""`report.html`: one page that shows what happened in a run or a sweep.

It is made from the directory's files alone, takes no lock, and imports neither torch nor NumPy.
"""

from pathlib import Path
from typing import Any

from trainer.rundir.files import write_text
from trainer.rundir.paths import SWEEP_RESULTS, RunDir


def report_page(run: RunDir, summary: dict[str, Any] | None = None) -> str:
    """Render the page of this run or sweep. `summary` is one that is yet to be stored."""
    if run.holds_sweep():
        from trainer.report.sweep import sweep_page

        return sweep_page(run.path / SWEEP_RESULTS)
    from trainer.report.run import run_page

    return run_page(run, summary)


def write_report(run: RunDir, summary: dict[str, Any] | None = None) -> Path:
    write_text(run.report, report_page(run, summary))
    return run.report
