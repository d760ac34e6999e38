"""The fresh interpreter of `process.run_job`: it keeps the data, and runs the command's mode."""

import json
import os
import pickle
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.console import streams
from trainer.errors import EXIT_SIGNAL_BASE, InputError, RunError, refuse
from trainer.modes.dispatch import MODES, gc_frozen
from trainer.plugins import describe, providing
from trainer.process.children import stop_with
from trainer.rundir.paths import RunDir
from trainer.schema.redaction import redacted
from trainer.wording import without_controls

if TYPE_CHECKING:
    from trainer.api.process import Job
    from trainer.config.request import Request

Reply = Callable[..., None]


def main() -> None:
    parent, descriptor = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    streams.install()

    def reply(**message: Any) -> None:
        os.write(descriptor, f"{json.dumps(message)}\n".encode())

    try:
        if stop_with(parent):
            _work(pickle.load(sys.stdin.buffer), reply)
            reply(ended=True)
    except InputError as error:
        reply(problems=[(_shown(p.subject), _shown(p.reason)) for p in error.problems])
    except RunError as error:
        reply(error=_shown(str(error)))
    except KeyboardInterrupt:
        sys.exit(EXIT_SIGNAL_BASE + signal.SIGINT)
    finally:
        with suppress(OSError, KeyboardInterrupt):
            sys.stdout.flush()
            streams.catch_up(None)


def _shown(text: str) -> str:
    return without_controls(redacted(text))


def _work(job: "Job", reply: Reply) -> None:
    with providing(_unpacked(job.code)), ExitStack() as stack:
        request = stack.enter_context(_with_data(job)) if job.data else _compose(job, {})
        for notice in request.notices:
            print(without_controls(f"note: {notice}"), file=sys.stderr)
        try:
            if job.mode != "fit":
                MODES[job.mode].load()(request)
                return
            with gc_frozen():
                from trainer.modes.fit import fit
            streams.stop_waiting()
            fit(request, lambda path: reply(run_dir=str(path)))
        except InputError as error:
            raise InputError(*request.located(error.problems)) from None


def _unpacked(code: Mapping[str, bytes]) -> dict[str, Any]:
    if not code:
        return {}
    with gc_frozen():
        from trainer.runtime.gpus import stay_forkable

    stay_forkable()
    found = {}
    for path, packed in code.items():
        try:
            found[path] = pickle.loads(packed)
        except Exception as error:
            reason = f"The process that trains cannot load it. {describe(error)}"
            raise refuse(path, reason) from None
    return found


def _compose(job: "Job", paths: Mapping[str, Path]) -> "Request":
    with gc_frozen():
        from trainer.api.words import quoted_path
        from trainer.config.flags import split_flags
        from trainer.config.request import load_request

    words = [*job.words, *(f"{key}={quoted_path(path)}" for key, path in paths.items())]
    flags, _ = split_flags(words)
    if flags.multirun or flags.cfg:
        raise refuse("--cfg" if flags.cfg else "-m", "It is for the command. fit trains one run.")
    request = load_request(words)
    if request.spec.hydra.mode == "MULTIRUN":
        raise refuse("hydra.mode", "A sweep is for the command. For one run, give hydra.mode=RUN.")
    if request.spec.mode != job.mode:
        raise refuse("mode", f"This call is mode={job.mode}. Leave it out.")
    return request


@contextmanager
def _with_data(job: "Job") -> Iterator["Request"]:
    """Write the data where the mode is to read it: a run keeps its own, and other data goes."""
    with gc_frozen():
        from trainer.api.stored import outline, write_data
        from trainer.builder.keyed_data import under_key
        from trainer.launch.directory import new_directory

    with tempfile.TemporaryDirectory(prefix="train-") as name, ExitStack() as stack:
        # The config tells the key and the directory, and depends on the data's columns.
        folder = Path(name)
        paths = {key: write_data(outline(data), key, folder) for key, data in job.data.items()}
        draft, placed = _compose(job, paths), {}
        spec = draft.spec
        if job.mode == "fit":
            is_new = not (spec.run_dir and Path(spec.run_dir).exists())
            run = RunDir(spec.run_dir or new_directory(draft.name))
            stack.enter_context(_without_leftovers(run, is_new))
            folder, placed = run.frames, {"run_dir": run.path}
        paths = {key: write_data(data, key, folder, spec) for key, data in job.data.items()}
        with under_key(spec.checkpoint.key_file):
            yield _compose(job, paths | placed)


@contextmanager
def _without_leftovers(run: RunDir, is_new: bool) -> Iterator[None]:
    """Afterwards, remove the frames that this call wrote and the run's config does not name."""
    before = set(run.frames.glob("*"))
    try:
        yield
    finally:
        with suppress(OSError):
            config = run.config.read_text() if run.holds_run() else ""
            for folder in set(run.frames.glob("*")) - before:
                if folder.name not in config:
                    shutil.rmtree(folder)
            run.frames.rmdir()
        with suppress(OSError):
            if is_new and set(run.path.iterdir()) <= {run.lock}:
                shutil.rmtree(run.path)


if __name__ == "__main__":
    main()
