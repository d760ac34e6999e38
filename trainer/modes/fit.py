"""`mode=fit`: start or resume a run, supervise it to its end, and write its summary."""

import contextlib
import shlex
import socket
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from trainer.builder.callbacks import build_observers
from trainer.builder.comparison import comparison
from trainer.builder.contexts import SupervisorContext
from trainer.builder.plan import Plan
from trainer.builder.preprocessing_file import save_preprocessing
from trainer.checkpoint import checks, mirror
from trainer.checkpoint.store import CheckpointStore
from trainer.config.paths import as_typed, exists
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.errors import EXIT_DONE, InputError, RunError
from trainer.launch import joining
from trainer.launch.describe import opening_lines
from trainer.launch.directory import (
    claim_directory,
    new_directory,
    refuse_foreign_files,
    removed_if_unused,
    settings_digest,
)
from trainer.launch.finished import is_complete, refuse_unused_changes
from trainer.launch.preparation import Preparation, prepare_run
from trainer.modes.report import leave_report
from trainer.process.channel import LOOPBACK
from trainer.process.signals import Signals
from trainer.report.baseline import baseline_scores, legend, verdict
from trainer.report.before_after import BEFORE, first_scores, setback
from trainer.rundir.files import read_json, write_json
from trainer.rundir.lock import check_in_place, held, holding, locked
from trainer.rundir.paths import RunDir
from trainer.schema.custom import code_targets
from trainer.schema.redaction import redacted
from trainer.schema.run import RunSpec
from trainer.supervisor import cluster
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.rendezvous import Rendezvous
from trainer.supervisor.stop_files import StopFiles
from trainer.supervisor.supervisor import Outcome, Supervisor
from trainer.torch_internals import import_dynamo
from trainer.wording import counted, format_metrics, format_score

Summary = dict[str, Any]


def fit(request: Request, announce: Callable[[Path], None] = lambda path: None) -> int:
    """Train as the first host or as a further one, and return the exit status.

    The first host tells `announce` the run's directory, once it is chosen.
    """
    if cluster.is_surplus_task():
        return EXIT_DONE
    placed = request.settle(cluster.placement(request.spec.parallel)).spec
    token, listener = cluster.read_token(placed.parallel), None
    if placed.parallel.nodes > 1 and not (listener := cluster.listen_if_first(placed.parallel)):
        return joining.join(request, token)
    return _FirstHost(token, listener).lead(request, announce)


class _FirstHost:
    """The launch on the host that owns the run directory and supervises the run."""

    def __init__(self, token: bytes, listener: socket.socket | None) -> None:
        self._token = token
        self._listener = listener
        self._screen = Screen()
        self._began_at = time.time()

    def lead(self, request: Request, announce: Callable[[Path], None]) -> int:
        """Choose and lock the directory, prepare the run, and train it if steps are left."""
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
        announce(run.path)
        with locked(run), holding(run), removed_if_unused(run, is_ours):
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
        """Compose again under the lock, after restoring a lost directory from its mirror."""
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
            if plan.spec.checkpoint.key_file or not plan.spec.callbacks.sample_answers:
                own.sample_answers.unlink(missing_ok=True)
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
                _export_on_exit(request, summary["saved_step"], recorder.event)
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
            import_dynamo()
        listener, outcome, rendezvous = self._listener, None, None
        address = listener.getsockname()[0] if listener else LOOPBACK
        launched_at = time.monotonic() - _process_age()
        supervisor = Supervisor(plan, recorder, signals, address, launched_at, stop_files)
        if listener:
            silence = plan.spec.fault_tolerance.hang_timeout.amount
            rendezvous = Rendezvous(
                listener,
                self._token,
                supervisor,
                joining.briefing(plan),
                silence,
                recorder.event,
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


def _process_age() -> float:
    """The seconds since this process began. Its Unix time is up to a second too early."""
    began = psutil.Process().create_time() - psutil.boot_time()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - began


def _job_directory(preparation: Preparation, job: str) -> Path:
    """Claim the directory that this command has within a scheduler's job."""
    # Without what each `auto` came to, as a requeued job may get another machine.
    request = preparation.request
    digest = settings_digest(
        request.composition.spec, preparation.plan.dataset.preprocessing.fingerprint
    )
    return claim_directory(Path("runs", request.name, job), digest)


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


def _export_on_exit(request: Request, step: int | None, emit: Callable[..., None]) -> None:
    """Export a stopped run if it asks for that. It is saved, so a failure is only reported."""
    on_exit = request.spec.callbacks.on_request_exit
    if on_exit and (output := on_exit.export) and step:
        from trainer.modes.export import export

        try:
            export(request.settle({"mode": "export", "output": output, "weights": step}))
        except (InputError, RunError) as error:
            emit("export_failed", message=f"{output} could not be exported. {error}")
        else:
            emit("exported", step=step, path=output)


def summarize(
    plan: Plan, outcome: Outcome, recorder: Recorder, stored: dict[str, Any] | None
) -> Summary:
    """Build `summary.json`. `stored`, the newest checkpoint's progress, stands in for a report."""
    report = outcome.report or {}
    progress = report.get("progress") or stored or {}
    metrics, dataset = report.get("metrics", progress.get("metrics", {})), plan.dataset
    # A run with a key keeps the text of its data out of its plain files.
    classes = None if plan.spec.checkpoint.key_file else dataset.preprocessing.classes
    return {
        "status": outcome.status,
        "reason": redacted(outcome.reason),
        "steps": max(progress.get("step", 0), 0 if report else recorder.step),
        "saved_step": stored and stored["step"],
        "result_step": report.get("result_step"),
        "metrics": metrics,
        **({BEFORE: first} if (first := progress.get("first_metrics")) else {}),
        "objective": {
            "metric": plan.objective.metric,
            "direction": "maximize" if plan.objective.higher_is_better else "minimize",
        },
        **comparison(plan.task, classes, {"valid": dataset.valid, "test": dataset.test}, metrics),
        "also_in_training": {key.removeprefix("data."): n for key, n in dataset.seen.items()},
        **recorder.speed(),
        "faults": recorder.faults,
        "skipped_steps": progress.get("skipped", []),
        "exact": not progress.get("inexact"),
        "inexact_reasons": progress.get("inexact", []),
        "version": version("train"),
        **{k: v for observer in recorder.observers for k, v in observer.additions().items()},
    }


def closing_lines(summary: Summary, spec: RunSpec, run: RunDir) -> list[str]:
    """The lines that end a run: its outcome, its scores, and the commands to type next."""
    steps, reason, saved = summary["steps"], summary["reason"], summary["saved_step"]
    where = shlex.quote(f"run_dir={as_typed(run.path)}")
    if code_targets(spec):
        where += " trust_code=true"
    speaks = spec.task.type in ("language_model", "preference", "seq2seq")
    source = "prompt=TEXT" if speaks else "input=FILE output=predictions.csv"
    source = "output=forecasts.csv" if spec.data.type == "series" else source
    source = "input=FOLDER output=predicted" if spec.task.type == "segmentation" else source
    commands = {"predict": f"train mode=predict {where} {source}"}
    if summary["status"] == "finished":
        headline = f"Finished after {counted(steps, 'step')}" + (f": {reason}." if reason else ".")
        if summary["result_step"] != steps:
            headline += f" The result is the best weights, of step {summary['result_step']:,}."
        longer = (
            f"epochs={2 * spec.epochs}" if spec.epochs else f"steps={2 * (spec.steps or steps)}"
        )
        commands["resume"] = f"train {where} {longer}"
    else:
        headline = f"Stopped by {reason}" if summary["status"] == "stopped" else "Failed"
        kept = f"The newest checkpoint is of step {saved:,}" if saved else "Nothing is saved yet"
        headline += f" after {counted(steps, 'step')}. {kept}."
        commands = (commands if saved else {}) | {"resume": f"train {where}"}
    if run.report.is_file():
        commands = {"report": as_typed(run.report)} | commands
    return [
        headline,
        *_score_lines(summary),
        *filter(None, [*legend(summary), verdict(summary), setback(summary)]),
        *(f"Not exact: {reason}." for reason in summary["inexact_reasons"]),
        *(f"{name:<10} {command}" for name, command in commands.items()),
    ]


def _score_lines(summary: Summary) -> list[str]:
    shown = {name: format_metrics({name: value}) for name, value in summary["metrics"].items()}
    lines = {name: text for name, text in shown.items() if text}
    beside = {"before training": first_scores(summary), "baseline": baseline_scores(summary)}
    for title, scores in beside.items():
        width = max(map(len, lines.values()), default=0)
        for name in lines.keys() & scores.keys():
            lines[name] = f"{lines[name]:<{width}}   {title} {format_score(scores[name])}"
    return list(lines.values())
