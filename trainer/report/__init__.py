"""`report.html`: one page that shows what happened in a run or a sweep.

It is made from the directory's files alone, takes no lock, and imports neither torch nor NumPy.
"""

from pathlib import Path

from trainer.rundir.files import write_text
from trainer.rundir.paths import SWEEP_RESULTS, RunDir


def write_report(run: RunDir, output: Path | None = None) -> Path:
    """Write the page of the run or sweep in this directory, and return its path."""
    if run.holds_sweep():
        from trainer.report.sweep import sweep_page

        page = sweep_page(run.path / SWEEP_RESULTS)
    else:
        from trainer.report.run import run_page

        page = run_page(run)
    write_text(output or run.report, page)
    return output or run.report
