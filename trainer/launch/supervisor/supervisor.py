"""Running a plan to its end, whatever happens to the workers.

Every recovery is the same act: order a new group. Its ranks then agree among themselves on the
newest state that can be trusted (`resilience.replica`).
"""

import signal
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.build.autos import spares
from trainer.build.plan import Plan
from trainer.errors import (
    EXIT_BAD_INPUT,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_SIGNAL_BASE,
    EXIT_STOPPED,
    Problem,
)
from trainer.launch.supervisor.crew import Crew, Member
from trainer.launch.supervisor.host import Host, LocalHost
from trainer.launch.supervisor.policy import Action, Fault, Policy
from trainer.launch.supervisor.reactor import Reactor
from trainer.launch.supervisor.recorder import Recorder
from trainer.launch.supervisor.signals import Signals
from trainer.runtime.channel import Message
from trainer.state import Lap

_UNEXPLAINED_BREAK_SECONDS = 1.0
_OWN_STALL_SECONDS = 0.5
_FAILED_SPARES = 3
_FRAMES_SHOWN = 5


@dataclass
class Outcome:
    status: Literal["finished", "stopped", "failed"]
    exit_status: int
    reason: str | None = None
    problems: list[Problem] = field(default_factory=list)
    report: Message | None = None
    """The leader's last word, if it had one: the metrics and the progress."""


class Supervisor:
    def __init__(
        self, plan: Plan, recorder: Recorder, signals: Signals, address: str, launched_at: float
    ) -> None:
        self.reactor = Reactor()
        self.eager_because: str | None = None
        self._plan = plan
        self._spec = plan.spec.fault_tolerance
        self._recorder = recorder
        self._signals = signals
        self._local = LocalHost(plan, self.reactor, self.receive, address)
        self._crew = Crew(self._local, plan.spec.parallel.workers)
        self._policy = Policy(self._spec)
        limit = plan.spec.time_limit
        self._deadline = launched_at + limit.amount if limit else None

        self._generation = 0
        self._size = 0
        self._joined = False
        """Whether the present group has agreed on its state."""
        self._vacant_since: float | None = time.monotonic()
        """Since when a new group is needed."""
        self._broken: tuple[float, str] | None = None
        self._failed_spares = 0
        self._ending: Outcome | None = None
        """How the run will end, once its state is saved."""
        self._saving_only = False
        self._outcome: Outcome | None = None
        self._ticked_at = time.monotonic()

    def start(self) -> None:
        self._hire(self._local, spares(self._plan))

    def turn(self) -> Outcome | None:
        """Handle what has happened. Returns the outcome once there is one."""
        self.reactor.turn()
        now = time.monotonic()
        if now - self._ticked_at > _OWN_STALL_SECONDS:
            self._crew.postpone(now - self._ticked_at)
        self._ticked_at = now
        self._local.tick()
        for duty in (self._heed_requests, self._find_hangs, self._staff):
            if self._outcome is None:
                duty(now)
        return self._outcome

    def close(self) -> None:
        self._local.close()

    # Hosts

    def add_host(self, host: Host) -> bool:
        """False if the run has no place for it."""
        if len(self._crew.hosts) >= self._plan.spec.parallel.nodes:
            return False
        self._crew.hosts.append(host)
        self._recorder.event("host_joined", host=host.name, message=f"Host {host.name} joined.")
        self._hire(host, spares(self._plan))
        return True

    def lose_host(self, host: Host, reason: str) -> None:
        self._crew.hosts.remove(host)
        gone = [member for member in self._crew.members.values() if member.host is host]
        for member in gone:
            del self._crew.members[member.id]
        if any(member.rank is not None for member in gone):
            self._suffer(self._fault("host", reason=f"Host {host.name} {reason}"))

    def request_stop(self, number: int) -> None:
        self._stop(EXIT_SIGNAL_BASE + number, signal.Signals(number).name)

    # Messages from workers, and from their hosts about them

    def receive(self, worker: int, message: Message) -> None:
        member = self._crew.members.get(worker)
        if member is None or self._outcome:
            return
        kind = message["type"]
        if kind != "running" or member.activity:
            member.heard_at = time.monotonic()
        if kind in ("exited", "event") or (kind != "running" and not member.dismissed):
            getattr(self, f"_on_{kind}")(member, message)

    def _on_started(self, member: Member, message: Message) -> None:
        member.pid = message["pid"]

    def _on_beat(self, member: Member, message: Message) -> None:
        member.note_beat(message, time.monotonic())
        if message["signal"]:
            self.request_stop(message["signal"])

    def _on_ready(self, member: Member, message: Message) -> None:
        member.ready, self._failed_spares = True, 0
        self._recorder.event("worker_ready", pid=member.pid, host=member.host.name)
        if (error := message["compile_error"]) and self.eager_because is None:
            self.eager_because = error
            text = f"The step cannot be compiled, so it runs eagerly ({error})."
            self._recorder.event("compile_failed", reason=error, message=text)

    def _on_publish(self, member: Member, message: Message) -> None:
        if self._is_current(message):
            for peer in self._crew.ranked:
                peer.send("published", key=message["key"], value=message["value"])

    def _on_joined(self, member: Member, message: Message) -> None:
        member.holds_state = True
        # Each rank published its address after its old rows, so all of those have arrived.
        if self._is_current(message) and not self._joined:
            self._joined = True
            last_step = None if self._plan.spec.open_ended else message["last_step"]
            self._recorder.joined(message["step"], message["settled"], message["origin"], last_step)

    def _on_steps(self, member: Member, message: Message) -> None:
        if self._is_current(message) or not self._joined:
            lap = Lap(**message["lap"]) if message["lap"] else None
            at_work = self._is_current(message) and self._vacant_since is None
            self._recorder.steps(message["rows"], lap, regrouped=at_work)
            self._policy.note_progress("step", self._recorder.step)

    def _on_event(self, member: Member, message: Message) -> None:
        self._recorder.event(message["event"], **message["fields"])
        if message["event"] == "checkpoint_saved":
            self._policy.note_progress("checkpoint", message["fields"]["step"])

    def _on_flush(self, member: Member, message: Message) -> None:
        member.send("reply", number=message["number"], answer=None)
        self._recorder.sync()

    def _on_claim(self, member: Member, message: Message) -> None:
        entries = self._spec.inject
        entry = entries[message["index"]]
        repeat = entries[: message["index"]].count(entry)
        answer = self._recorder.claim(entry.model_dump() | {"repeat": repeat})
        member.send("reply", number=message["number"], answer=answer)

    def _on_last_holder(self, member: Member, message: Message) -> None:
        """A worker that raised asks whether it should save before it is replaced."""
        member.holds_state = False
        alone = not any(other.holds_state for other in self._crew)
        answer = alone and self._spec.save_on_failure and self._crew.is_local(member)
        member.send("reply", number=message["number"], answer=answer)

    def _on_broken(self, member: Member, message: Message) -> None:
        # Usually the cause shows a moment later, as a peer's exit.
        if self._is_current(message) and self._broken is None:
            self._broken = time.monotonic(), message["reason"]

    def _on_fault(self, member: Member, message: Message) -> None:
        kind = message["kind"]
        if kind not in ("exception", "memory"):
            # Every rank sees a bad step or a corruption, and says so.
            if self._is_current(message) and self._vacant_since is None:
                reason, lines = message.get("reason", ""), message.get("lines")
                self._suffer(Fault(kind, message["step"], message["rank"], reason, lines=lines))
            return
        member.holds_state = False
        repairable = self._spec.repair and any(other.holds_state for other in self._crew)
        if kind == "exception" or not repairable:
            self._crew.dismiss(member)
        self._lose(member, kind, f"raised {message['reason']}", message["stack"])

    def _on_exited(self, member: Member, message: Message) -> None:
        del self._crew.members[member.id]
        status, stack = message["status"], message["stack"]
        if not member.dismissed:
            how = (
                f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with {status}"
            )
            self._lose(member, "kill", how, stack)
        elif stack:
            text = f"It was at:\n{_main_frames(stack)}"
            self._recorder.event("stack", rank=member.rank, stack=stack, message=text)

    def _on_fatal(self, member: Member, message: Message) -> None:
        problems = [Problem(**problem) for problem in message["problems"]]
        earlier = self._ending.reason if self._ending and self._ending.status == "failed" else None
        reason = "\n".join(filter(None, [earlier, message["reason"]]))
        self._outcome = Outcome(
            "failed", EXIT_BAD_INPUT if problems else EXIT_FAILED, reason, problems
        )

    def _on_done(self, member: Member, message: Message) -> None:
        if self._ending is None or message["finished"]:
            self._ending = Outcome("finished", EXIT_DONE, message["progress"]["stop_reason"])
        if not self._saving_only:
            self._recorder.end_outage()
        self._ending.report = message
        self._outcome = self._ending

    def _is_current(self, message: Message) -> bool:
        return bool(message["generation"] == self._generation)

    # Faults

    def _fault(self, kind: str, rank: int | None = None, **details: Any) -> Fault:
        return Fault(kind, self._recorder.step + 1, rank, **details)

    def _lose(self, member: Member, kind: str, reason: str, stack: str = "") -> None:
        if member.rank is not None:
            self._suffer(self._fault(kind, member.rank, reason=reason, stack=stack))
        elif self._vacant_since is not None:
            fault = self._fault(kind, reason=f"A starting worker {reason}", stack=stack)
            self._suffer(fault, alone=True)
        else:
            self._failed_spares += not member.ready
            self._recorder.event("spare_lost", pid=member.pid, reason=reason)

    def _suffer(self, fault: Fault, alone: bool = False) -> None:
        self._recorder.fault(fault)
        self._vacant_since = self._vacant_since or time.monotonic()
        ruling = self._policy.rule(fault, None if alone else self._generation)
        if ruling.action is Action.SKIP:
            self._recorder.event(
                "batch_skipped", step=fault.step, lines=fault.lines, message=ruling.explanation
            )
        elif ruling.action is not Action.REGROUP:
            self._give_up(ruling.explanation, save=ruling.action is Action.SAVE_AND_FAIL)

    def _give_up(self, reason: str, save: bool = True) -> None:
        if self._saving_only and self._ending:
            self._outcome = self._ending
            return
        self._ending = Outcome("failed", EXIT_FAILED, reason)
        self._saving_only = True
        if not (save and self._spec.save_on_failure):
            self._outcome = self._ending

    def _find_hangs(self, now: float) -> None:
        for member in self._crew:
            if reason := member.stuck_because(self._spec, now):
                self._crew.dismiss(member, with_stack=True)
                self._lose(member, "hang", reason)
        if self._vacant_since is not None:
            return
        # A silent worker's last word may have been that it waits; its own timeout comes first.
        timeout = self._spec.hang_timeout
        if all(m.waiting and m.heard_at - m.moved_at > timeout.amount for m in self._crew.ranked):
            reason = f"All ranks have waited for each other for {timeout}"
            self._suffer(self._fault("link", reason=reason))
        elif self._broken and all(
            m.heard_at - self._broken[0] > _UNEXPLAINED_BREAK_SECONDS for m in self._crew.ranked
        ):
            reason = f"A connection between ranks broke: {self._broken[1]}"
            self._suffer(self._fault("link", reason=reason))

    # Stopping

    def _heed_requests(self, now: float) -> None:
        if self._signals.received:
            self.request_stop(self._signals.received)
        if self._deadline is not None and now > self._deadline:
            self._stop(EXIT_STOPPED, f"time_limit={self._plan.spec.time_limit}")
        if self._signals.insisted:
            self._outcome = self._ending

    def _stop(self, exit_status: int, reason: str) -> None:
        if self._ending is None:
            self._ending = Outcome("stopped", exit_status, reason)
            for member in self._crew.ranked:
                member.send("stop")

    # Groups

    def _hire(self, host: Host, spares: int) -> None:
        self._crew.hire(host, self._plan.spec.parallel.workers + spares, time.monotonic())

    def _staff(self, now: float) -> None:
        crew, vacant = self._crew, self._vacant_since is not None
        if any(member.dismissed and member.rank is not None for member in crew.members.values()):
            return  # until it is dead, it may still write a checkpoint or hold a GPU
        if self._ending and vacant:
            self._gather_to_save(now)
            return
        if (vacant or self._size < self._plan.ranks) and self._regroup(now):
            return
        if self._spec.replace_workers and not self._ending:
            # A new spare can wait: starting it would slow the recovery down.
            busy = vacant or self._recorder.recovering or self._failed_spares >= _FAILED_SPARES
            for host in crew.hosts:
                self._hire(host, 0 if busy else spares(self._plan))

    def _regroup(self, now: float) -> bool:
        """Order the best group that can be had, unless a better one is worth waiting for."""
        crew, team = self._crew, self._crew.available()
        if len(team) < self._plan.ranks:
            replacing = self._spec.replace_workers
            complete = len(team) == len(crew.hosts) * self._plan.spec.parallel.workers
            if crew.expects_more() or (replacing and not complete):
                return False
            may_shrink = self._spec.shrink or self._plan.spec.parallel.reproducible
            if not (may_shrink and self._generation and any(map(crew.is_local, team))):
                self._wait_for_hosts(now)
                return False
        if self._vacant_since is None and len(team) <= self._size:
            return False
        self._order(team, "train")
        return True

    def _wait_for_hosts(self, now: float) -> None:
        nodes, timeout = self._plan.spec.parallel.nodes, self._spec.join_timeout
        first = self._policy.first_fault
        if first and not self._spec.replace_workers:
            stack = f"\n{first.stack.rstrip()}" if first.stack else ""
            self._give_up(f"{first}{stack}\nfault_tolerance.replace_workers is off.")
        elif self._vacant_since is not None and now - self._vacant_since > timeout.amount:
            self._give_up(
                f"Only {len(self._crew.hosts)} of {nodes} hosts are here after {timeout} "
                "(fault_tolerance.join_timeout)."
            )

    def _gather_to_save(self, now: float) -> None:
        """Order those who still hold the state to save it, and to do nothing else."""
        crew = self._crew
        team = [member for member in crew if member.holds_state]
        if not team:
            self._outcome = self._ending
            return
        if not any(map(crew.is_local, team)):
            self._hire(self._local, 0)
            scribe = next((m for m in crew if crew.is_local(m) and m.ready), None)
            if scribe is None:
                return
            team.append(scribe)
        self._saving_only = True
        self._order(team, "save")

    def _order(self, team: list[Member], goal: str) -> None:
        if goal == "train" and self._size and len(team) != self._size:
            text = f"Going on with {len(team)} of {self._plan.ranks} workers."
            self._recorder.event("resized", workers=len(team), message=text)
        self._generation += 1
        self._size, self._joined = len(team), False
        self._vacant_since = self._broken = None
        compiled = self._plan.spec.sink.compile is True and self.eager_because is None
        for member in self._crew:
            if member not in team:
                member.rank = None
        for rank, member in enumerate(self._crew.line_up(team)):
            if rank != member.rank and goal == "train":
                self._recorder.event(
                    "worker_started", rank=rank, pid=member.pid, host=member.host.name
                )
            member.rank, member.moved_at = rank, time.monotonic()
            member.send(
                "order",
                generation=self._generation,
                rank=rank,
                size=len(team),
                goal=goal,
                compiled=compiled,
                skip=self._policy.skip,
            )


def _main_frames(dump: str) -> str:
    """The innermost frames of the main thread, which a stack dump lists last."""
    return "\n".join(dump.strip().rpartition("\n\n")[2].splitlines()[1 : 1 + _FRAMES_SHOWN])


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
