"""`mode=report`, and the report that ends every run and sweep."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from trainer.errors import EXIT_DONE, RunError, refuse
from trainer.launch.config.paths import exists, neighbour_hint
from trainer.launch.request import Request
from trainer.report import write_report
from trainer.rundir.paths import RunDir
from trainer.wording import printable

_SUFFIXES = (".html", ".htm")


def report(request: Request) -> int:
    spec = request.spec
    assert spec.run_dir is not None  # the schema's cross-check requires it
    run = RunDir(spec.run_dir)
    if not exists(spec.run_dir):
        raise refuse("run_dir", f"It does not exist.{neighbour_hint(spec.run_dir)}")
    if not (any(map(exists, (run.config, run.launch, run.metrics))) or run.holds_sweep()):
        raise refuse("run_dir", "It holds neither a run nor a sweep.")
    output = Path(spec.output) if spec.output else run.report
    # This also keeps the page from taking the place of the data, or of any other file of a run.
    if output.suffix.lower() not in _SUFFIXES:
        raise refuse("output", "The report is a web page. Give a name that ends in .html.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_report(run, output)
    except OSError as error:
        way_out = "" if spec.output else " Name another file with output=."
        raise RunError(f"{output} cannot be written: {error.strerror}.{way_out}") from None
    print(printable(f"Wrote {output}"))
    return EXIT_DONE


def leave_report(run: RunDir, say: Callable[[str], None]) -> None:
    """The result is safe by now, so nothing that goes wrong here may fail the run."""
    try:
        write_report(run)
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else repr(error)
        say(f"note: {run.report.name} could not be written: {reason}.")
        # An earlier launch's page would pass for this one's.
        with contextlib.suppress(OSError):
            run.report.unlink()
