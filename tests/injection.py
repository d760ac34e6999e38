"""Makes a fault land in a live run at a chosen moment, and compares the outcome.

Nothing here depends on the machine's speed: a leash keeps the run from outrunning the test, and a
trap makes a worker signal itself on its way into a function.
"""

import functools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from safetensors.numpy import load_file

from tests import support
from tests.launcher import Command, Leash, precede

RECIPE = (
    f"data.path={support.DIGITS}",
    "data.label=label",
    "device=cpu",
    "threads=1",
    "model.hidden=[16]",
    "model.dropout=0.2",
    "optimizer.lr=3e-3",
    "batch_size=32",
    "sink.size=16",
    "sink.compile=false",
    "log_every=1",
    "checkpoint.every=null",
)
"""A run with no length yet. Neither its batches nor its epochs divide evenly among 3 workers."""

SAVING = "trainer.checkpoint.directory:CheckpointDirectory.commit"
STORING_THE_RESULT = "trainer.worker.result:write_result"
EVALUATING = "trainer.builder.assembly:evaluate"
PUBLISHING_ITS_ADDRESS = "trainer.worker.link:LinkStore.set"
CONNECTING = "trainer.worker.link:LinkStore.get"
SENDING_THE_STATE = "trainer.resilience.snapshot_buffer:SnapshotBuffer.broadcast"
COMPARING = "trainer.resilience.replica:Replica.verify"
STARTING = "trainer.worker.worker:set_up_device"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    """Freeze, and stay here when woken to dump the stack, which another thread does a bit later."""
    freeze()
    time.sleep(60)


def fail():
    raise ValueError("a trap's exception")


@dataclass(frozen=True)
class Trap:
    """Makes the first worker that enters `function`, and fits the rest, call `action`."""

    function: str
    action: Callable[[], None] = die
    rank: int | None = None
    step: int = 0
    """The least step that its state must have."""
    generation: int = 0
    """The least number that its group must have. The first is 1, and each recovery adds one."""
    times: int = 1


class Run(Command):
    """A run of `recipe` and `arguments` in `folder`, whose workers a test can hold and strike."""

    def __init__(self, folder, *arguments, leash=None, traps=(), prepare=None, recipe=RECIPE):
        """`leash` is the step near which it waits. `prepare` is called in its process, first."""
        self.dir = folder
        self._notes = folder.with_name(f"{folder.name}-{time.monotonic_ns()}")
        self._notes.mkdir()
        self._traps = traps
        self._earlier_events = len(support.rows(folder / "events.jsonl"))
        self._leash = Leash(self._notes / "leash", leash)
        command = [*recipe, *map(str, arguments), f"run_dir={folder}"]
        rig = functools.partial(_rig, self._notes, self._leash, traps, prepare)
        super().__init__(*command, cwd=self._notes, log=self._notes / "output", prepare=rig)

    def events(self, name):
        """Those of this launch."""
        rows = support.rows(self.dir / "events.jsonl")[self._earlier_events :]
        return [row for row in rows if row["event"] == name]

    def faults(self):
        return [(row["kind"], row["rank"]) for row in self.events("fault")]

    def ranks(self):
        """The pid of each rank."""
        return {row["rank"]: row["pid"] for row in self.events("worker_started")}

    def spare(self):
        """The pid of a spare, once one is ready."""

        def idle():
            ranked = self.events("worker_started") + self.events("spare_lost")
            ready = {row["pid"] for row in self.events("worker_ready")}
            return ready - {row["pid"] for row in ranked}

        return self.until(idle).pop()

    def allow(self, step):
        self._leash.allow(step)

    def reach(self, step):
        """Return once `step` is logged. The run goes on, but for a few sinks at most."""
        self.allow(step + 32)
        self.until(lambda: last_logged_step(self.dir) >= step)

    def strike(self, *pids, by=signal.SIGKILL):
        """Signal the workers, and wait until the run has got over it."""
        faults = len(self.events("fault")) + len(pids)
        for pid in pids:
            os.kill(pid, by)
        self.until(lambda: len(self.events("fault")) >= faults and self._has_recovered())

    def finish(self, status=0):
        """Let it run to its end. Every trap must have sprung, and no process be left."""
        self.allow(None)
        assert self.wait() == status, self.output
        if status == -signal.SIGKILL:
            support.wait_for(lambda: not self.processes())
        assert not self.processes()
        for number, trap in enumerate(self._traps):
            assert (self._notes / f"trap-{number}-0").exists(), f"{trap}\n{self.output}"
        return self

    def _has_recovered(self):
        recovered, faults = self.events("recovered"), self.events("fault")
        return recovered and recovered[-1]["time"] >= faults[-1]["time"]


def fit(folder, *arguments, status=0, **options):
    with Run(folder, *arguments, **options) as run:
        return run.finish(status)


def inject(*entries):
    """The argument for faults given as (kind, step, rank)."""
    listed = ",".join(f"{{kind: {k}, step: {step}, rank: {rank}}}" for k, step, rank in entries)
    return f"fault_tolerance.inject=[{listed}]"


def weight_arrays(folder):
    return load_file(folder / "model.safetensors")


def assert_identical(folder, reference):
    """The weights and every logged number, bit for bit."""
    assert support.rows(folder / "metrics.jsonl") == support.rows(reference / "metrics.jsonl")
    result = "model.safetensors"
    assert (folder / result).read_bytes() == (reference / result).read_bytes()
    assert support.summary(folder)["exact"]


def assert_close(folder, reference):
    """The same but for rounding. One example lost, repeated or wrongly weighed is far more."""
    logs = [support.rows(run / "metrics.jsonl") for run in (folder, reference)]
    for row, expected in zip(*logs, strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    for name, expected in weight_arrays(reference).items():
        assert weight_arrays(folder)[name] == pytest.approx(expected, abs=1e-4)


def last_logged_step(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0  # a row for each step


def _rig(notes, leash, traps, prepare):
    leash.attach()
    _set_traps(traps, notes)
    meet_before_injections()
    if prepare:
        prepare()


def meet_before_injections():
    """Or a slow survivor could be a step behind, and tests could not say which step is kept."""

    def meet(injector, step):
        if any(entry.step == step for entry in injector._entries):
            injector._group.gather_ints([0])

    precede("trainer.resilience.inject:Injector.before_sink", meet)


def _set_traps(traps, notes):
    now = {"rank": None, "generation": 0, "step": lambda: 0}

    def note(worker, order):
        now.update(vars(order), step=lambda: worker._state.progress.step)

    def spring(number, trap, *_, **__):
        due = now["step"]() >= trap.step and now["generation"] >= trap.generation
        for count in range(trap.times) if due and trap.rank in (None, now["rank"]) else ():
            try:
                (notes / f"trap-{number}-{count}").mkdir()
            except FileExistsError:
                continue
            trap.action()
            return

    precede("trainer.worker.worker:Worker._follow", note)
    for number, trap in enumerate(traps):
        precede(trap.function, functools.partial(spring, number, trap))
