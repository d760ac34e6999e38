"""One rank's entry point."""

import contextlib
import os
import signal
import traceback
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, NoReturn

from trainer.build.assembly import Assembly
from trainer.build.plan import Plan
from trainer.checkpoint.result import write_result
from trainer.checkpoint.store import CheckpointStore
from trainer.engine.callback import Callback
from trainer.engine.compile import CompileError
from trainer.engine.logbook import Row
from trainer.engine.order import batch_of
from trainer.engine.sink import BadStepError, ReplicasDifferError, TornStateError
from trainer.errors import InputError, RunError
from trainer.resilience import exactness
from trainer.resilience.diagnosis import describe_batch, is_memory_error, middle_loss
from trainer.resilience.inject import Injector
from trainer.resilience.keeper import Keeper
from trainer.resilience.replica import CorruptionError, Replica, Trust
from trainer.resilience.vault import Vault
from trainer.rundir.paths import RunDir
from trainer.runtime.channel import Channel
from trainer.runtime.device import occupy
from trainer.runtime.group import Group, GroupBrokenError
from trainer.runtime.peers import Peers
from trainer.runtime.pulse import Pulse
from trainer.state import Lap
from trainer.worker.link import Link, LinkStore, Order


def run_worker(plan: Plan, channel: Channel, slot: int, address: str) -> NoReturn:
    """Serve until the supervisor ends this process. `address` is where peers can reach it."""
    if plan.ranks > 1 and hasattr(os, "SCHED_BATCH"):
        # On shared cores, waking peers would preempt each other in the middle of a collective.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    pulse = Pulse()
    link = Link(channel, pulse)
    signal.signal(signal.SIGTERM, lambda number, _: setattr(link, "signal_received", number))
    try:
        with pulse.slowly("starting"):
            worker = Worker(plan, link, pulse, slot, address)
    except Exception as error:
        link.send("raised", kind="exception", **_account_of(error))
        with pulse:
            while True:
                signal.pause()
    worker.serve()


class Worker:
    def __init__(self, plan: Plan, link: Link, pulse: Pulse, slot: int, address: str) -> None:
        spec = plan.spec
        assert isinstance(spec.threads, int)
        self._plan = plan
        self._link = link
        self._pulse = pulse
        self._address = address
        self._assembly = Assembly(plan, occupy(spec.device, slot, spec.threads), pulse)
        self._state = self._assembly.learner.state
        self._replica = Replica(self._state, verifies=spec.fault_tolerance.repair)
        self._injector = Injector(
            spec.fault_tolerance.inject, lambda index: link.ask("claim", index=index)
        )
        self._shaping_keys = exactness.shaping_keys(spec)
        self._group = Group()
        self._store: LinkStore | None = None
        try:
            self._prepare_sink(plan.ranks, compiled=spec.sink.compile is True)
        except CompileError as error:
            link.send("uncompiled", generation=None, reason=str(error))
        link.send("ready")

    def serve(self) -> NoReturn:
        while True:
            order = self._link.next_order()
            try:
                self._follow(order)
            except GroupBrokenError as error:
                self._link.send("broken", generation=order.generation, reason=str(error))
            except CompileError as error:
                self._link.send("uncompiled", generation=order.generation, reason=str(error))
            except (InputError, RunError) as error:
                problems = [asdict(problem) for problem in getattr(error, "problems", ())]
                self._link.send("fatal", reason=str(error), problems=problems)
            except Exception as error:
                self._report(order, error)

    @cached_property
    def _run(self) -> RunDir:
        assert self._plan.spec.run_dir is not None
        return RunDir(self._plan.spec.run_dir)

    @cached_property
    def _vault(self) -> Vault:
        store = CheckpointStore(self._run, self._plan.spec.checkpoint, self._emit)
        learner, plan = self._assembly.learner, self._plan
        gauge = partial(middle_loss, learner, plan.task, plan.dataset.train)
        return Vault(store, plan.objective, gauge, self._pulse, lambda: self._link.ask("flush"))

    def _emit(self, event: str, /, **fields: Any) -> None:
        self._injector.on_event(event)
        self._link.send("event", event=event, fields=fields)

    def _prepare_sink(self, ranks: int, compiled: bool) -> None:
        with self._pulse.slowly("loading"):
            sink = self._assembly.sink(ranks)
        if not compiled:
            sink.run_eagerly()
        elif not sink.compiled:
            with self._pulse.slowly("compiling"):
                sink.compile()

    def _follow(self, order: Order) -> None:
        if order.tainted:
            self._replica.taint()
        if order.goal == "train":
            self._prepare_sink(order.size, order.compiled)
        group = self._join(order)
        with self._pulse.slowly("loading"):
            origin = self._replica.converge(group, lambda: self._vault.load())
        progress = self._state.progress
        self._link.send(
            "joined",
            generation=order.generation,
            step=progress.step,
            settled=progress.settled,
            origin=origin.value,
            last_step=self._assembly.timeline.last_step,
        )
        if order.goal == "train":
            finished = self._train(order, group)
        else:
            finished = False
            self._replica.verify(group)
            if group.leads:
                self._vault.save(self._state, required=True)
        self._conclude(order, group, finished)

    def _join(self, order: Order) -> Group:
        self._group.close()
        self._group = Peers(order.rank, order.size, self._pulse) if order.size > 1 else Group()
        self._link.attach(self._group, order)
        if isinstance(self._group, Peers):
            self._store = LinkStore(self._link, order)  # torch holds no reference of its own
            self._group.connect(self._store, self._address, self._assembly.learner.device)
        return self._group

    def _train(self, order: Order, group: Group) -> bool:
        spec, link, timeline = self._plan.spec, self._link, self._assembly.timeline
        progress, last_step = self._state.progress, timeline.last_step
        now = exactness.conditions(spec, self._shaping_keys, order.size, order.compiled, last_step)
        reasons = exactness.adopt(progress, now, last_step)
        if group.leads:
            for reason in reasons:
                self._emit("inexact", reason=reason, message=f"The run is not exact: {reason}.")
            self._vault.reserve(self._state)

        def report(rows: list[Row], lap: Lap | None) -> None:
            link.send("steps", generation=order.generation, rows=rows, lap=lap and vars(lap))

        self._injector.aim(group, self._assembly.sink(order.size).operands)
        keeper = Keeper(spec, timeline, self._replica, group, self._vault if group.leads else None)
        loop = self._assembly.loop(
            group,
            callbacks=[self._injector, _FirstStep(progress.step), keeper],
            skip=order.skip,
            # A worker on its own has no collective at which a new order would reach it.
            stop_requested=lambda: link.stop_requested or group.interrupted,
            report=report,
            post=lambda topic, /, **fields: link.send("note", topic=topic, fields=fields),
            emit=lambda event, /, **fields: self._emit(event, **fields) if group.leads else None,
        )
        try:
            return loop.run()
        except ReplicasDifferError as error:
            self._replica.vote(dict(enumerate(error.fingerprints)), self._state.progress.step + 1)
            raise

    def _conclude(self, order: Order, group: Group, finished: bool) -> None:
        progress = self._state.progress
        weights, result_step = self._assembly.result()
        metrics = self._assembly.score(weights, group) if finished else progress.metrics
        on_exit = self._plan.spec.callbacks.on_request_exit
        if on_exit and on_exit.evaluate and not finished and order.goal == "train":
            metrics = self._assembly.validate(group)
        if not group.leads:
            return
        self._close_vault()
        if finished:
            with self._pulse.slowly("saving"):
                write_result(
                    self._run, self._plan.spec.checkpoint, weights, result_step, self._emit
                )
        self._link.send(
            "done",
            generation=order.generation,
            finished=finished,
            metrics=metrics,
            result_step=result_step if finished else None,
            progress=asdict(progress),
        )

    def _close_vault(self) -> None:
        self._vault.close()
        del self._vault

    def _report(self, order: Order, error: Exception) -> None:
        """Tell the supervisor of a fault. It decides what happens next."""
        if isinstance(error, BadStepError | CorruptionError):
            fault: dict[str, Any] = {"kind": "corrupt", "step": error.step, "rank": error.rank}
            if isinstance(error, BadStepError):
                fault |= {"kind": error.verdict.name.lower(), **self._blame(error.step)}
                if self._group.leads:
                    self._vault.wait()  # the run may end here
            self._link.send("verdict", generation=order.generation, fault=fault)
            return
        # A memory error that strikes again before the repair is done needs a new process.
        memory = is_memory_error(error) and self._replica.trust is Trust.GOOD
        if memory or isinstance(error, TornStateError):
            self._replica.trust = Trust.LOST
        self._save_if_last_holder()
        self._link.send("raised", kind="memory" if memory else "exception", **_account_of(error))

    def _blame(self, step: int) -> dict[str, Any]:
        plan, learner = self._plan, self._assembly.learner
        batch = batch_of(plan.spec.seed, self._assembly.timeline, step)
        with self._pulse.slowly("evaluating"):
            lines, text = describe_batch(
                learner.forward_with(learner.current),
                plan.task,
                plan.dataset.train,
                batch,
                learner.device,
            )
        return {"lines": lines, "reason": text}

    def _save_if_last_holder(self) -> None:
        if self._replica.trust is Trust.GOOD and self._link.ask("last_holder"):
            # The exception that brought us here is the one to report.
            with contextlib.suppress(Exception):
                self._vault.save(self._state, required=True)
                self._close_vault()


class _FirstStep(Callback):
    """Ends a group's first sink after one step, so that the supervisor sees it at work."""

    name = "first_step"

    def __init__(self, step: int) -> None:
        self._step = step

    def next_due(self, step: int) -> int | None:
        return step + 1 if step == self._step else None


def _account_of(error: Exception) -> dict[str, str]:
    cause = error.__cause__ if isinstance(error, TornStateError) and error.__cause__ else error
    return {
        "reason": f"{type(cause).__name__}: {cause}",
        "stack": "".join(traceback.format_exception(cause)),
    }
