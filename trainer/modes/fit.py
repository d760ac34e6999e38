"""`mode=fit`: start or resume a run, and see it to its end."""

import contextlib
import itertools
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from trainer.builder.contexts import SupervisorContext
from trainer.builder.observers import build_observers
from trainer.builder.plan import Plan
from trainer.builder.preprocessing_file import save_preprocessing
from trainer.checkpoint import checks, mirror
from trainer.checkpoint.store import CheckpointStore
from trainer.config.paths import exists
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.engine import recompute
from trainer.errors import EXIT_DONE, InputError, RunError, refuse
from trainer.launch import joining
from trainer.launch.describe import opening_lines
from trainer.launch.ending import closing_lines, summarize
from trainer.launch.finished import is_complete, refuse_unused_changes
from trainer.launch.foreign_files import refuse_foreign_files
from trainer.launch.job import JOB_MARKER, claim_directory, settings_digest
from trainer.launch.preparation import Preparation, prepare_run
from trainer.modes import exit_export
from trainer.modes.report import leave_report
from trainer.process.channel import LOOPBACK
from trainer.process.signals import Signals
from trainer.rundir.files import read_json, write_json
from trainer.rundir.lock import check_in_place, held, holding, locked
from trainer.rundir.paths import RunDir
from trainer.schema.run import RunSpec
from trainer.supervisor import cluster
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.rendezvous import Rendezvous
from trainer.supervisor.stop_files import StopFiles
from trainer.supervisor.supervisor import Outcome, Supervisor


def fit(request: Request) -> int:
    if cluster.is_surplus_task():
        return EXIT_DONE
    placed = request.settle(cluster.placement(request.spec.parallel)).spec
    token, listener = cluster.read_token(placed.parallel), None
    if placed.parallel.nodes > 1 and not (listener := cluster.listen_if_first(placed.parallel)):
        return joining.join(request, token)
    return _Launch(token, listener).lead(request)


class _Launch:
    def __init__(self, token: bytes, listener: socket.socket | None) -> None:
        self._token = token
        self._listener = listener
        self._screen = Screen()
        self._began_at = time.time()

    def lead(self, request: Request) -> int:
        # A new run gets no directory until it has passed every check.
        existing = request.spec.run_dir and (request.saved or request.spec.checkpoint.mirror)
        preparation = None if existing else prepare_run(request)
        is_ours = not (request.spec.run_dir and exists(request.spec.run_dir))
        if preparation and request.spec.run_dir is None and (job := cluster.job_name()):
            request = request.at(_job_directory(preparation, job)).reload()
            if request.saved or request.spec.checkpoint.mirror:
                preparation = None
        if request.spec.run_dir is None:
            mirror.check_free(Path("runs", request.name), request.spec.checkpoint, self._tell)
        run = RunDir(request.spec.run_dir or new_directory(request.name))
        with locked(run), holding(run), _removed_if_unused(run, is_ours):
            if preparation is None or run.holds_run():
                request = self._reopen(request, run)
                preparation = prepare_run(request)
                refuse_unused_changes(preparation)
                # Further hosts are on their way, and need to be told.
                if not self._listener and is_complete(preparation.request, run):
                    return self._repeat_ending(preparation.plan.spec, run)
            refuse_foreign_files(run, preparation.plan.spec, preparation.request.changes)
            return self._train(preparation, run)

    def _reopen(self, request: Request, run: RunDir) -> Request:
        if not run.holds_run() and request.spec.checkpoint.mirror:
            checks.check(request.spec.checkpoint)
            mirror.recover(run, request.spec.checkpoint, self._tell)
        return request.reload()

    def _tell(self, event: str, /, **fields: Any) -> None:
        if "message" in fields:
            self._screen.say(fields["message"])

    def _repeat_ending(self, spec: RunSpec, run: RunDir) -> int:
        if not run.report.exists():
            leave_report(run, self._screen.say)
        mirror.update(run, spec.checkpoint, self._tell)
        lines = closing_lines(read_json(run.summary), spec, run)
        self._screen.say("\n".join(["There is nothing left to train.", *lines]))
        return EXIT_DONE

    def _train(self, preparation: Preparation, run: RunDir) -> int:
        request = preparation.request.at(run.path)
        plan = preparation.plan.under(request.spec_for_workers())
        store = CheckpointStore(run, plan.spec.checkpoint, self._tell)
        store.check()
        if preparation.request.spec.run_dir:
            mirror.check_owner(run, plan.spec.checkpoint, self._tell)
        quiet, on_exit = plan.spec.logging.level == "warning", plan.spec.callbacks.on_request_exit
        if not quiet:
            self._screen.say("\n".join(opening_lines(preparation)))
        check_in_place(run)  # preparing the data may have taken long
        own = held(run)
        try:
            own.summary.unlink(missing_ok=True)
            save_preprocessing(own, plan.dataset.preprocessing, plan.spec.checkpoint.key_file)
            request.save(own)
            recorder = Recorder(own, self._screen, quiet)
        except OSError as error:
            raise RunError(f"{run.path} cannot be written to: {error.strerror}.") from None

        with contextlib.closing(recorder), Signals(on_exit) as signals:
            _record_start(recorder, preparation)
            recorder.observers = build_observers(
                SupervisorContext(plan, own, self._screen, recorder.event)
            )
            stop_files = StopFiles(own, on_exit, self._began_at, recorder.event)
            outcome = self._supervise(plan, recorder, signals, stop_files)
            recorder.check_directory()
            summary = summarize(plan, outcome, recorder, store.newest_progress())
            recorder.close_observers(summary)
            recorder.time_log.write()
            if outcome.status == "stopped":
                exit_export.export(request, summary["saved_step"], recorder.event)
            recorder.event(outcome.status, step=summary["steps"], reason=outcome.reason)
            # The summary comes last: once it is there, no kill can lose a file of the run.
            leave_report(run, self._screen.say, summary)
            try:
                write_json(own.summary, summary)
            except OSError as error:
                failure = f"{run.summary} cannot be written: {error.strerror}."
                raise RunError("\n".join(filter(None, [outcome.reason, failure]))) from None
            if outcome.report:
                mirror.update(run, plan.spec.checkpoint, self._tell)
        if outcome.problems:
            raise InputError(*outcome.problems)
        self._screen.say("\n".join(closing_lines(summary, plan.spec, run)))
        if outcome.status == "failed":
            raise RunError(outcome.reason)
        return outcome.exit_status

    def _supervise(
        self, plan: Plan, recorder: Recorder, signals: Signals, stop_files: StopFiles
    ) -> Outcome:
        if plan.spec.recompute:
            recompute.preload()
        listener, outcome, rendezvous = self._listener, None, None
        address = listener.getsockname()[0] if listener else LOOPBACK
        launched_at = time.monotonic() - (time.time() - psutil.Process().create_time())
        supervisor = Supervisor(plan, recorder, signals, address, launched_at, stop_files)
        if listener:
            silence = plan.spec.fault_tolerance.hang_timeout.amount
            rendezvous = Rendezvous(
                listener, self._token, supervisor, joining.briefing(plan), silence, recorder.event
            )
        try:
            supervisor.start()
            while (outcome := supervisor.turn()) is None:
                if rendezvous:
                    rendezvous.tick()
            return outcome
        finally:
            supervisor.close()
            if rendezvous:
                rendezvous.close(outcome.exit_status if outcome else None)


def _job_directory(preparation: Preparation, job: str) -> Path:
    # Without what each `auto` came to, as a requeued job may get another machine.
    request = preparation.request.reload()
    digest = settings_digest(request.spec, preparation.plan.dataset.preprocessing.fingerprint)
    return claim_directory(Path("runs", request.name, job), digest)


@contextlib.contextmanager
def _removed_if_unused(run: RunDir, is_ours: bool) -> Iterator[None]:
    """A launch that fails before it has made a run takes away the directory that it made."""
    try:
        yield
    except (InputError, RunError):
        with contextlib.suppress(OSError):
            own = {run.lock, run.path / JOB_MARKER}
            if is_ours and set(run.path.iterdir()) <= own:
                for file in own:
                    file.unlink(missing_ok=True)
                run.path.rmdir()
        raise


def new_directory(name: str) -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path.cwd() / "runs" / name / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        except OSError as error:
            raise refuse("run_dir", f"{path} cannot be created: {error.strerror}.") from None
    return path


def _record_start(recorder: Recorder, preparation: Preparation) -> None:
    for change in preparation.request.changes:
        text = f"Changed {change.key} from {change.old} to {change.new}."
        if {type(change.old), type(change.new)} == {dict, type(None)}:
            text = f"Turned {change.key} {'off' if change.new is None else 'on'}."
        recorder.event(
            "config_changed", key=change.key, old=change.old, new=change.new, message=text
        )
    if preparation.warm_start:
        recorder.event("warm_started", **preparation.warm_start.fields())
