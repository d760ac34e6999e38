"""A worker, which follows one order after another."""

import contextlib
from dataclasses import asdict
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from trainer.builder.assembly import Assembly, ReplicatedAssembly
from trainer.builder.plan import Plan
from trainer.checkpoint.sharded import ShardGroup
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import broadcast_json, gather_json
from trainer.distributed.group import Group, GroupBrokenError
from trainer.distributed.torch_group import TorchGroup
from trainer.engine.callback import Callback
from trainer.engine.compile import CompileError
from trainer.engine.replicated_sink import ReplicatedSink
from trainer.engine.shard_checksum import ShardCorruptedError
from trainer.engine.sink import BadStepError, ReplicasDifferError, TornStateError
from trainer.errors import InputError, RunError
from trainer.process.heartbeat import Heartbeat
from trainer.resilience import exactness
from trainer.resilience.checkpointer import Checkpointer
from trainer.resilience.diagnosis import is_memory_error, median_loss
from trainer.resilience.frozen import FrozenCheck, FrozenTensors, Loader
from trainer.resilience.inject import Injector
from trainer.resilience.replica import CorruptionError, Replica, Trust
from trainer.resilience.save_callback import SaveCallback
from trainer.rundir.lock import held
from trainer.rundir.logs import Row
from trainer.rundir.paths import RunDir
from trainer.runtime.determinism import (
    nondeterministic_operator,
    prefer_determinism,
    require_determinism,
)
from trainer.runtime.device import describe_machine, set_up_device
from trainer.state import Lap, TrainState
from trainer.worker.fault_report import describe_bad_batch, describe_error
from trainer.worker.frozen import load_inherited, load_reread, reread_first_weights
from trainer.worker.link import Link, LinkStore, Order, SupervisorRelay
from trainer.worker.result import closing_metrics, deliver
from trainer.worker.sharding import form_shard_group, shard_recovery_for

if TYPE_CHECKING:
    from trainer.builder.sharded_assembly import ShardedAssembly


class Worker:
    """Joins each group that the supervisor orders, restores its state, and trains or saves."""

    def __init__(
        self, plan: Plan, link: Link, heartbeat: Heartbeat, slot: int, address: str
    ) -> None:
        spec = plan.spec
        assert isinstance(spec.threads, int)
        self._plan = plan
        self._link = link
        self._heartbeat = heartbeat
        self._address = address
        self._device = set_up_device(spec.device, slot, spec.threads)
        if spec.device == "cuda":
            require_determinism()
        self._sharded: ShardedAssembly | None = None
        if plan.partition:
            from trainer.builder import sharded_assembly  # it takes a second or two

            self._sharded = sharded_assembly.ShardedAssembly(plan, self._device, heartbeat)
        self._assembly: Assembly = self._sharded or ReplicatedAssembly(
            plan, self._device, heartbeat
        )
        self._replica = Replica(TrainState({}), spec.fault_tolerance.repair)
        """Empty until the worker has a learner, which for a sharded model takes a rank."""
        self._frozen = FrozenTensors({}, (), None, self._emit)
        self._injector = Injector(
            spec.fault_tolerance.inject, lambda index: link.ask("claim", index=index)
        )
        self._shaping_keys = exactness.shaping_keys(spec)
        self._group = Group()
        self._shards: ShardGroup | None = None
        self._store: LinkStore | None = None
        try:
            if plan.layout is None:
                self._adopt_state()
                self._prepare_sink(plan.ranks, compiled=spec.sink.compile is True)
        except CompileError as error:
            self._report_uncompiled(error, generation=None)
        link.send("ready")

    def serve(self) -> NoReturn:
        """Follow orders for ever, and report whatever ends each."""
        while True:
            order = self._link.next_order()
            try:
                self._follow(order)
            except GroupBrokenError as error:
                self._link.send("broken", generation=order.generation, reason=str(error))
            except CompileError as error:
                self._report_uncompiled(error, order.generation)
            except (InputError, RunError) as error:
                problems = [asdict(problem) for problem in getattr(error, "problems", ())]
                self._link.send("fatal", reason=str(error), problems=problems)
            except Exception as error:
                self._report(order, error)

    @property
    def _state(self) -> TrainState:
        return self._replica.state

    @property
    def _saves(self) -> bool:
        return self._group.is_leader or self._plan.layout is not None

    @property
    def _lends(self) -> bool:
        """Whether saves may have the snapshots. A table's is kept, to be updated by rows."""
        return self._replica.verifies and not self._assembly.learner.embeddings.lookups.layers

    @cached_property
    def _run(self) -> RunDir:
        assert self._plan.spec.run_dir is not None
        return held(RunDir(self._plan.spec.run_dir))

    @cached_property
    def _checkpointer(self) -> Checkpointer:
        spec = self._plan.spec.checkpoint
        spec = spec if self._group.is_leader else spec.model_copy(update={"mirror": None})
        store = CheckpointStore(self._run, spec, self._emit)
        learner, plan = self._assembly.learner, self._plan
        probe_loss = partial(median_loss, learner, plan.task, plan.dataset.train)
        checkpointer = Checkpointer(
            store,
            plan.objective,
            probe_loss,
            self._heartbeat,
            lambda: self._link.ask("flush"),
            self._frozen,
            learner.copy_prefixes,
        )
        if self._shards:
            checkpointer.join(self._shards, self._lends)
        return checkpointer

    def _emit(self, event: str, /, **fields: Any) -> None:
        self._injector.on_event(event)
        self._link.send("event", event=event, fields=fields)

    def _prepare_sink(self, ranks: int, compiled: bool) -> None:
        with self._heartbeat.slow_work("loading"):
            sink = self._assembly.sink(ranks)
        if not isinstance(sink, ReplicatedSink):
            return
        if not compiled:
            sink.run_eagerly()
        elif not sink.compiled:
            with self._heartbeat.slow_work("compiling"):
                sink.compile()

    def _report_uncompiled(self, error: CompileError, generation: int | None) -> None:
        reason, inherent = str(error), error.inherent
        self._link.send("uncompiled", generation=generation, reason=reason, inherent=inherent)

    def _adopt_state(self) -> None:
        learner, layout = self._assembly.learner, self._plan.layout
        if (state := learner.state) is not self._state:
            self._frozen = FrozenTensors(learner.frozen, learner.frozen_names, layout, self._emit)
            shard_recovery = shard_recovery_for(self._sharded) if self._sharded else None
            self._replica = Replica(state, self._replica.verifies, shard_recovery)
            if "_checkpointer" in vars(self):
                self._close_checkpointer()  # it was another rank's

    def _follow(self, order: Order) -> None:
        if self._sharded:
            with self._heartbeat.slow_work("starting"):
                self._sharded.take_rank(order.rank, initial=False)
                self._adopt_state()
        if order.nondeterministic:
            prefer_determinism()
        if order.tainted:
            self._replica.taint()
        if order.goal == "train":
            self._prepare_sink(order.size, order.compiled)
        group, halted = self._join(order), self._replica.trust is Trust.LOST
        with self._heartbeat.slow_work("loading"):
            origin = self._replica.converge(group, lambda: self._checkpointer.load(self._state))
        self._restore_frozen(halted)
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
            if self._saves:
                self._checkpointer.save(self._state, required=True)
        self._conclude(order, group, finished)

    def _restore_frozen(self, halted: bool = False) -> bool:
        """Check every rank's frozen tensors, and fill them if need be. True if any had to be."""
        if not self._frozen.names:
            return False

        def load_stored(group: Group) -> bool:
            first_weights = partial(reread_first_weights, self._plan)
            found = self._saves and self._checkpointer.load_frozen(first_weights)
            return bool(broadcast_json(group, found))

        others = (partial(load, self._assembly) for load in (load_inherited, load_reread))
        loaders: list[Loader] = [load_stored, *others]
        with self._heartbeat.slow_work("loading"):
            return self._frozen.restore(self._group, self._state.progress, loaders, halted)

    def _join(self, order: Order) -> Group:
        self._group.close()
        self._group = (
            TorchGroup(order.rank, order.size, self._heartbeat) if order.size > 1 else Group()
        )
        self._link.attach(self._group, order)
        if isinstance(self._group, TorchGroup):
            self._store = LinkStore(self._link, order)  # torch holds no reference of its own
            self._group.connect(self._store, self._address, self._device)
        if self._plan.layout:
            self._assembly.bind(self._group)
            channel = SupervisorRelay(self._link, order)
            store = self._checkpointer.store
            self._shards = form_shard_group(self._plan, self._group, store, channel)
            self._checkpointer.join(self._shards, self._lends)
        return self._group

    def _train(self, order: Order, group: Group) -> bool:
        spec, link, timeline = self._plan.spec, self._link, self._assembly.timeline
        progress, last_step = self._state.progress, timeline.last_step
        own = describe_machine(self._device)
        machines = gather_json(group, own) if spec.parallel.nodes > 1 else [own]
        keys = self._shaping_keys | exactness.machine_keys(machines)
        now = exactness.conditions(spec, keys, order.size, order.compiled, last_step)
        mishaps = exactness.mishaps(order.compile_mishap, machines, order.nondeterministic)
        reasons = exactness.adopt(progress, now, last_step, mishaps)
        if group.is_leader:
            for reason in reasons:
                self._emit("inexact", reason=reason, message=f"The run is not exact: {reason}.")
        if self._saves:
            self._checkpointer.reserve(self._state)

        def report(rows: list[Row], lap: Lap | None) -> None:
            link.send("steps", generation=order.generation, rows=rows, lap=lap and vars(lap))

        self._injector.prepare(group, self._assembly.sink(order.size).operands)
        saves = SaveCallback(
            spec, timeline, self._replica, group, self._checkpointer if self._saves else None
        )
        checks = [FrozenCheck(progress.step, self._restore_frozen)] if self._frozen.names else []
        loop = self._assembly.loop(
            group,
            callbacks=[self._injector, _FirstStep(progress.step), *checks, saves],
            skip=order.skip,
            # A worker on its own has no collective at which a new order would reach it.
            stop_requested=lambda: link.stop_requested or group.interrupted,
            report=report,
            post=lambda topic, /, **fields: link.send("note", topic=topic, fields=fields),
            emit=lambda event, /, **fields: (
                self._emit(event, **fields) if group.is_leader else None
            ),
        )
        try:
            return loop.run()
        except ReplicasDifferError as error:
            self._replica.vote(dict(enumerate(error.fingerprints)), self._state.progress.step + 1)
            raise
        except ShardCorruptedError as error:
            self._replica.raise_if_corrupt(error.ranks, self._state.progress.step + 1)
            raise

    def _conclude(self, order: Order, group: Group, finished: bool) -> None:
        assembly, result_step = self._assembly, None
        while True:
            metrics = closing_metrics(assembly, group, finished, order.goal == "train")
            if self._saves:
                self._close_checkpointer()
            if self._saves and finished:
                metrics, result_step = deliver(assembly, group, self._run, metrics, self._emit)
            # Checked after they were written, so that no wrong value can slip into the result.
            if not (finished and self._restore_frozen()):
                break
        if group.is_leader:
            self._link.send(
                "done",
                generation=order.generation,
                finished=finished,
                metrics=metrics,
                result_step=result_step,
                progress=asdict(self._state.progress),
            )

    def _close_checkpointer(self) -> None:
        self._checkpointer.close()
        del self._checkpointer

    def _report(self, order: Order, error: Exception) -> None:
        """Tell the supervisor of a fault. It decides what happens next."""
        if isinstance(error, BadStepError | CorruptionError):
            fault: dict[str, Any] = {"kind": "corrupt", "step": error.step, "rank": error.rank}
            if isinstance(error, BadStepError):
                self._injector.note_verdict(error.step)
                fault["kind"] = error.verdict.name.lower()
                try:
                    fault |= describe_bad_batch(self._assembly, error.step)
                except GroupBrokenError as broken:
                    self._link.send("broken", generation=order.generation, reason=str(broken))
                    return
                if self._group.is_leader:
                    self._checkpointer.wait()  # the run may end here
            self._link.send("verdict", generation=order.generation, fault=fault)
            return
        if not order.nondeterministic and (operator := nondeterministic_operator(error)):
            self._link.send("nondeterministic", generation=order.generation, operator=operator)
            # A whole model's pass that fails has changed nothing, so this worker can go on.
            if not (self._sharded or isinstance(error, TornStateError)):
                return
        # A memory error that strikes again before the repair is done needs a new process.
        memory = is_memory_error(error) and self._replica.trust is Trust.GOOD
        if memory or isinstance(error, TornStateError):
            self._replica.trust = Trust.LOST
        self._save_if_last_holder()
        self._link.send("raised", **describe_error(error) | ({"kind": "memory"} if memory else {}))

    def _save_if_last_holder(self) -> None:
        whole = self._plan.layout is None and self._replica.trust is Trust.GOOD
        if whole and self._link.ask("last_holder"):
            # The exception that brought us here is the one to report.
            with contextlib.suppress(Exception):
                self._checkpointer.save(self._state, required=True)
                self._close_checkpointer()


class _FirstStep(Callback):
    """Ends a group's first sink after one step, so that the supervisor sees it at work."""

    name = "first_step"

    def __init__(self, step: int) -> None:
        self._step = step

    def next_due(self, step: int) -> int | None:
        return step + 1 if step == self._step else None
