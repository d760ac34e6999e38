"""`mode=report`, and the report that ends every run and sweep."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config.output import announce, check_output
from trainer.config.paths import exists, neighbour_hint
from trainer.config.request import Request
from trainer.errors import EXIT_DONE, RunError, refuse
from trainer.export.destination import creating, is_stream, writing
from trainer.report import report_page, write_report
from trainer.rundir.files import finite_or_none
from trainer.rundir.paths import RunDir

_SUFFIXES = (".html", ".htm")


def report(request: Request) -> int:
    spec = request.spec
    assert spec.run_dir is not None  # the schema's cross-check requires it
    run = RunDir(spec.run_dir)
    if not exists(spec.run_dir):
        raise refuse("run_dir", f"It does not exist.{neighbour_hint(spec.run_dir)}")
    if not (any(map(exists, (run.config, run.launch, run.metrics))) or run.holds_sweep()):
        raise refuse("run_dir", "It holds neither a run nor a sweep.")
    if spec.output is None or os.path.realpath(spec.output) == os.path.realpath(run.report):
        output = run.report
        try:
            write_report(run)
        except OSError as error:
            reason = f"{error.strerror}. Name another file with output=."
            raise RunError(f"{output} cannot be written: {reason}") from None
    else:
        output = Path(spec.output)
        with writing(output):
            if output.suffix.lower() not in _SUFFIXES and not is_stream(output):
                raise refuse("output", "The report is a web page. Give a name that ends in .html.")
        check_output(request, output)
        page = report_page(run)
        with creating(output) as file:
            file.write(page.encode())
    announce(output, f"Wrote {output}")
    return EXIT_DONE


def leave_report(
    run: RunDir, say: Callable[[str], None], summary: dict[str, Any] | None = None
) -> None:
    """Write `report.html`. The result is safe by now, so a failure is only reported."""
    try:
        write_report(run, finite_or_none(summary))
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else repr(error)
        say(f"note: {run.report.name} could not be written: {reason}.")
        # An earlier launch's page would pass for this one's.
        with contextlib.suppress(OSError):
            run.report.unlink()
