"""Running a plan to its end, whatever happens to the workers."""

import signal
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.builder.plan import Plan
from trainer.errors import (
    EXIT_BAD_INPUT,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_SIGNAL_BASE,
    EXIT_STOPPED,
    Problem,
)
from trainer.process.channel import Message
from trainer.process.signals import Signals
from trainer.rundir.lock import with_known_paths
from trainer.schema.run import PAUSED_BY
from trainer.state import Lap
from trainer.supervisor.debug_log import DebugLog
from trainer.supervisor.event_loop import EventLoop
from trainer.supervisor.group_manager import GroupManager, NotEnoughWorkersError
from trainer.supervisor.host import Host, LocalHost
from trainer.supervisor.message_router import MessageRouter
from trainer.supervisor.policy import Action, Fault, FaultPolicy
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.stop_files import StopFiles
from trainer.supervisor.watchdog import Watchdog
from trainer.supervisor.worker_pool import WorkerHandle, WorkerPool

_DUMP_MARK = "(most recent call first)"
_FRAMES_SHOWN = 5


@dataclass
class Outcome:
    """How a run ended."""

    status: Literal["finished", "stopped", "failed"]
    exit_status: int
    reason: str | None = None
    problems: list[Problem] = field(default_factory=list)
    report: Message | None = None
    """Rank 0's final message, if it sent one: the metrics and the progress."""

    def __post_init__(self) -> None:
        self.reason = self.reason and with_known_paths(self.reason)
        self.problems = [Problem(p.subject, with_known_paths(p.reason)) for p in self.problems]


class Supervisor:
    """Receives the workers' messages, and recovers from their faults."""

    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        signals: Signals,
        address: str,
        launched_at: float,
        stop_files: StopFiles | None = None,
    ) -> None:
        self.event_loop = EventLoop()
        self._plan = plan
        self._spec = plan.spec.fault_tolerance
        self._recorder = recorder
        self._signals = signals
        self._stop_files = stop_files
        self._launched_at = launched_at
        self._debug_log = DebugLog(plan.spec.logging, recorder.screen)
        self._local = LocalHost(plan, self.event_loop, self.receive, address)
        self._pool = WorkerPool(self._local, plan.spec.parallel.workers)
        self._policy = FaultPolicy(self._spec)
        self._groups = GroupManager(plan, self._pool, self._policy, recorder)
        self._router = MessageRouter(self._spec, self._pool, self._groups, recorder)
        self._watchdog = Watchdog(self._spec, self._pool, time.monotonic())
        limit = plan.spec.time_limit
        self._deadline = launched_at + limit.amount if limit else None

        self._joined = 0
        """The latest group that has agreed on its state."""
        self._faulted = 0
        """The latest group that has found a bad step or a corruption."""
        self._ending: Outcome | None = None
        """How the run will end, once its state is saved."""
        self._outcome: Outcome | None = None

    def start(self) -> None:
        self._groups.start_workers(self._local, with_spares=True)

    def turn(self) -> Outcome | None:
        """Handle what has happened. Returns the outcome once there is one."""
        self.event_loop.turn()
        self._local.tick()
        self._recorder.tick()
        for check in (self._check_stop_requests, self._find_hangs, self._manage_workers):
            if self._outcome is None:
                check(time.monotonic())
        return self._outcome

    def close(self) -> None:
        self._local.close()

    # Hosts

    def add_host(self, host: Host) -> bool:
        """Start workers on a host that has joined. False if the run has no place for it."""
        if len(self._pool.hosts) >= self._plan.spec.parallel.nodes:
            return False
        self._pool.hosts.append(host)
        self._recorder.event("host_joined", host=host.name, message=f"Host {host.name} joined.")
        self._groups.start_workers(host, with_spares=True)
        return True

    def lose_host(self, host: Host, reason: str) -> None:
        self._pool.hosts.remove(host)
        gone = [worker for worker in self._pool.workers.values() if worker.host is host]
        for worker in gone:
            del self._pool.workers[worker.id]
        if any(worker.rank is not None for worker in gone):
            self._handle_fault(self._fault("host", reason=f"Host {host.name} {reason}"))

    def request_stop(self, number: int) -> None:
        self._stop(EXIT_SIGNAL_BASE + number, signal.Signals(number).name)

    # Messages from workers, and from their hosts about them

    def receive(self, worker_id: int, message: Message) -> None:
        """Pass a message from or about a worker to its handler: `_on_TYPE`, or the router's."""
        worker = self._pool.workers.get(worker_id)
        if worker is None or self._outcome:
            return
        self._debug_log.log(worker, message)
        kind = message["type"]
        if kind != "running" or worker.activity:
            worker.heard_at = time.monotonic()
        if kind in ("exited", "event") or (kind != "running" and not worker.dying):
            handle = self._router.handlers.get(kind) or getattr(self, f"_on_{kind}")
            handle(worker, message)

    def _on_started(self, worker: WorkerHandle, message: Message) -> None:
        worker.pid = message["pid"]

    def _on_beat(self, worker: WorkerHandle, message: Message) -> None:
        worker.note_heartbeat(message, time.monotonic())
        if message["signal"]:
            self.request_stop(message["signal"])

    def _on_ready(self, worker: WorkerHandle, message: Message) -> None:
        worker.ready = True
        self._groups.note_start(succeeded=True)
        self._recorder.event("worker_ready", pid=worker.pid, host=worker.host.name)

    def _on_uncompiled(self, worker: WorkerHandle, message: Message) -> None:
        if self._groups.compiled:
            self._groups.compiled = False
            self._groups.compile_mishap = not message["inherent"]
            text = f"The step cannot be compiled, so it runs eagerly ({message['reason']})."
            self._recorder.event("compile_failed", reason=message["reason"], message=text)
        if self._groups.is_current(message):
            self._groups.disband()

    def _on_nondeterministic(self, worker: WorkerHandle, message: Message) -> None:
        self._groups.nondeterministic = self._groups.nondeterministic or message["operator"]
        if self._groups.is_current(message):
            self._groups.disband()

    def _on_joined(self, worker: WorkerHandle, message: Message) -> None:
        worker.holds_state = True
        # Each rank published its address after its old rows, so all of those have arrived.
        if message["generation"] > self._joined:
            if not self._joined:
                self._recorder.time_log.add_start(time.monotonic() - self._launched_at)
            self._joined = message["generation"]
            self._groups.tainted &= self._joined <= self._faulted
            last_step = None if self._plan.spec.open_ended else message["last_step"]
            self._recorder.joined(message["step"], message["settled"], message["origin"], last_step)

    def _on_steps(self, worker: WorkerHandle, message: Message) -> None:
        if message["generation"] == self._joined:
            lap = Lap(**message["lap"]) if message["lap"] else None
            at_work = self._groups.is_current(message) and not self._groups.needs_group
            self._recorder.steps(message["rows"], lap, regrouped=at_work)
            if lap and worker.rank is not None:
                self._recorder.rank_lap(worker.rank, lap)
            self._policy.note_progress("step", self._recorder.step)

    def _on_spent(self, worker: WorkerHandle, message: Message) -> None:
        leads = worker.rank == 0 if self._joined else worker.id == 0
        if leads and not self._recorder.recovering:
            self._recorder.time_log.add(message["activity"], message["seconds"])

    def _on_event(self, worker: WorkerHandle, message: Message) -> None:
        self._recorder.event(message["event"], **message["fields"])
        if message["event"] == "checkpoint_saved":
            self._policy.note_progress("checkpoint", message["fields"]["step"])

    def _on_broken(self, worker: WorkerHandle, message: Message) -> None:
        self._watchdog.note_break(message["generation"], message["reason"], time.monotonic())

    def _on_verdict(self, worker: WorkerHandle, message: Message) -> None:
        """Handle a bad step or a corruption once, though every rank reports it."""
        if self._groups.is_current(message) and message["generation"] > self._faulted:
            self._faulted = message["generation"]
            self._groups.tainted |= message["fault"]["kind"] == "corrupt"
            self._handle_fault(Fault(**message["fault"]))

    def _on_raised(self, worker: WorkerHandle, message: Message) -> None:
        worker.holds_state = False
        repairable = self._spec.repair and any(other.holds_state for other in self._pool)
        if message["kind"] != "memory" or not repairable:
            self._pool.kill(worker)
        reason = f"raised {message['reason']}"
        self._lose_worker(worker, message["kind"], reason, message["stack"], message.get("step"))

    def _on_exited(self, worker: WorkerHandle, message: Message) -> None:
        del self._pool.workers[worker.id]
        status, stack = message["status"], message["stack"]
        if not worker.dying:
            self._lose_worker(
                worker, "kill", message.get("reason") or _describe_exit(status), stack
            )
        elif _DUMP_MARK in stack:
            text = f"It was at:\n{_main_frames(stack)}"
            self._recorder.event("stack", rank=worker.rank, stack=stack, message=text)

    def _on_fatal(self, worker: WorkerHandle, message: Message) -> None:
        problems = [Problem(**problem) for problem in message["problems"]]
        earlier = self._ending.reason if self._ending and self._ending.status == "failed" else None
        reason = "\n".join(filter(None, [earlier, message["reason"]]))
        self._outcome = Outcome(
            "failed", EXIT_BAD_INPUT if problems else EXIT_FAILED, reason, problems
        )

    def _on_done(self, worker: WorkerHandle, message: Message) -> None:
        if message["finished"]:
            self._ending = Outcome("finished", EXIT_DONE, message["progress"]["stop_reason"])
        elif self._ending is None:  # no one asked it to stop
            self._ending = Outcome("stopped", EXIT_STOPPED, PAUSED_BY)
        if not self._groups.save_attempts:
            self._recorder.end_outage()
        self._ending.report = message
        self._outcome = self._ending

    # Faults

    def _fault(
        self, kind: str, rank: int | None = None, step: int | None = None, **details: Any
    ) -> Fault:
        """Make a fault of the step under way, unless the worker names another."""
        return Fault(kind, step or self._recorder.step + 1, rank, **details)

    def _lose_worker(
        self, worker: WorkerHandle, kind: str, reason: str, stack: str = "", step: int | None = None
    ) -> None:
        if not worker.ready:
            self._groups.note_start(succeeded=False)
        if worker.rank is not None:
            self._handle_fault(self._fault(kind, worker.rank, step, reason=reason, stack=stack))
        elif self._groups.needs_group and not worker.ready:
            fault = self._fault(kind, reason=f"A starting worker {reason}", stack=stack)
            self._handle_fault(fault, alone=True)
        else:
            self._recorder.event("spare_lost", pid=worker.pid, reason=reason)

    def _handle_fault(self, fault: Fault, alone: bool = False) -> None:
        self._recorder.fault(fault)
        self._groups.disband()
        if self._ending and self._ending.status == "failed":
            return  # the run still fails, and whoever is left still saves
        decision = self._policy.decide(fault, None if alone else self._groups.generation)
        if decision.action is Action.SKIP:
            self._recorder.event(
                "batch_skipped", step=fault.step, lines=fault.lines, message=decision.explanation
            )
        elif decision.action is not Action.REGROUP:
            self._give_up(decision.explanation, save=decision.action is Action.SAVE_AND_FAIL)

    def _give_up(self, reason: str, save: bool = True) -> None:
        self._ending = Outcome("failed", EXIT_FAILED, reason)
        if not (save and self._spec.save_on_failure):
            self._outcome = self._ending

    def _find_hangs(self, now: float) -> None:
        for worker, reason in self._watchdog.stuck_workers(now):
            self._pool.kill(worker, with_stack=True)
            self._lose_worker(worker, "hang", reason)
        if self._groups.needs_group:
            return
        if failure := self._watchdog.link_failure(self._groups.generation):
            self._handle_fault(self._fault("link", reason=failure))

    def _manage_workers(self, now: float) -> None:
        if self._ending is None:
            try:
                self._groups.keep_training(now)
            except NotEnoughWorkersError as error:
                self._give_up(str(error))
        elif self._groups.needs_group and not self._groups.form_group_to_save():
            self._outcome = self._ending

    # Stopping

    def _check_stop_requests(self, now: float) -> None:
        if self._signals.received:
            self.request_stop(self._signals.received)
        # Not before the first step, or a short limit would have a run requeued for ever.
        if self._deadline is not None and now > self._deadline and self._joined:
            self._stop(EXIT_STOPPED, f"time_limit={self._plan.spec.time_limit}")
        if self._stop_files and (file := self._stop_files.request(now)):
            self._stop(EXIT_STOPPED, file)
        if self._signals.forced:
            self._outcome = self._ending

    def _stop(self, exit_status: int, reason: str) -> None:
        if self._ending is None:
            self._ending = Outcome("stopped", exit_status, reason)
            for worker in self._pool.ranked:
                worker.send("stop")


def _main_frames(dump: str) -> str:
    """Extract the innermost frames of the main thread, which a stack dump lists last."""
    return "\n".join(dump.strip().rpartition("\n\n")[2].splitlines()[1 : 1 + _FRAMES_SHOWN])


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with {status}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
