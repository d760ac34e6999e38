"""`callbacks.on_request_exit.export`: `mode=export` of a run that has just stopped."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer.config.request import Request
from trainer.errors import InputError, RunError
from trainer.schema.run import RunSpec

_KEY = "callbacks.on_request_exit.export"


def _target(spec: RunSpec) -> Path | None:
    on_exit = spec.callbacks.on_request_exit
    return Path(on_exit.export) if on_exit and on_exit.export else None


def check(request: Request) -> None:
    if output := _target(request.spec):
        from trainer.modes.export import check_export

        try:
            check_export(request, output)
        except InputError as error:
            raise InputError(*(replace(p, subject=_KEY) for p in error.problems)) from None


def export(request: Request, step: int | None, emit: Callable[..., None]) -> None:
    """The run is saved and can be resumed, so a failure here is told of, and no more."""
    if (output := _target(request.spec)) and step:
        from trainer.modes.export import export as export_mode

        try:
            export_mode(request.settle({"mode": "export", "output": str(output), "weights": step}))
        except (InputError, RunError) as error:
            emit("export_failed", message=f"{output} could not be exported. {error}")
        else:
            emit("exported", step=step, path=str(output))
