"""Running an operation on the mirror with retries, and for a URL, in a process of its own.

fsspec's drivers start an event-loop thread and keep connections, and neither survives a fork.
"""

import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from trainer.checkpoint.format.manifest import StoredFile
from trainer.checkpoint.mirror import download, ownership
from trainer.checkpoint.mirror.remote import is_url, open_remote, shown
from trainer.checkpoint.mirror.upload import Uploader
from trainer.checkpoint.writer import Emit
from trainer.errors import RunError
from trainer.process.children import HelperProcess
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec

Operation = Literal["check", "claim_for_sweep", "upload", "recover", "fetch_newest", "fetch_frozen"]
T = TypeVar("T")

RETRY_SECONDS = (0.2, 1.0, 3.0)


def with_retries(attempt: Callable[[], T], location: str) -> T:
    """Call `attempt`, and again after a pause for each of its first few `OSError`s."""
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                reason = shown(str(error)).rstrip(".")
                raise RunError(f"The mirror {shown(location)} failed: {reason}.") from None
            time.sleep(pause)


def perform(
    operation: Operation, run: RunDir, spec: CheckpointSpec, emit: Emit, **arguments: Any
) -> bool:
    """Run an operation and return its answer. False if the run has no mirror."""
    if spec.mirror is None:
        return False
    request = {"operation": operation, "run": str(run.path), "spec": spec.model_dump(mode="json")}
    request |= arguments
    if not is_url(spec.mirror):
        return answer(request, emit)
    child = HelperProcess(__package__)
    try:
        return bool(child.ask(request, emit))
    finally:
        child.close()


def answer(request: dict[str, Any], emit: Emit) -> bool:
    """Carry out the request of `perform`, in this process."""
    run, spec = RunDir(request["run"]), CheckpointSpec.model_validate(request["spec"])

    operation: Operation = request["operation"]
    location: str = request["spec"]["mirror"]

    def attempt() -> bool:
        remote = open_remote(location)
        match operation:
            case "check":
                ownership.check(remote, run)
                return True
            case "claim_for_sweep":
                ownership.claim_for_sweep(remote)
                return True
            case "upload":
                Uploader(run, remote, spec, emit).update()
                return True
            case "recover":
                return download.recover(run, remote, emit)
            case "fetch_newest":
                return download.fetch_newest(run, remote, emit)
            case "fetch_frozen":
                download.fetch_frozen(run, remote, request["name"], StoredFile(**request["stored"]))
                return True

    return with_retries(attempt, location)
