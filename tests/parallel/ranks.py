"""Real ranks on Gloo with no supervisor, forked from a server that has imported torch."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
from torch.distributed import FileStore

from tests import support
from tests.launcher import fork_server
from trainer.builder.assembly import ReplicatedAssembly
from trainer.builder.sharded_assembly import ShardedAssembly
from trainer.config.request import load_request
from trainer.distributed.group import Group
from trainer.distributed.torch_group import TorchGroup
from trainer.engine import piecewise
from trainer.launch.preparation import prepare_run
from trainer.process.heartbeat import Heartbeat

_PATIENCE_SECONDS = 900

TABLE = (f"data.path={support.DIGITS}", "data.label=label")
MLP = (*TABLE, "model=mlp", "model.hidden=[16,12,8]", "batch_size=22")
# The tests' tolerances were met on this very text, so leave it as it is.
_TEXT = Path(__file__).with_name("sample.txt")
GPT = (
    f"data.path={_TEXT}",
    "data=text",
    "data.context=8",
    "data.valid=0.01",
    "model=gpt",
    "model.layers=2",
    "model.width=16",
    "model.heads=4",
    "batch_size=7",
    "schedule.warmup=0",
)
RESIDUAL = (*TABLE, "model._target_=tests.parallel.networks.Residual", "batch_size=22")
SGD = ("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9")

SHARD, TENSOR, PIPELINE = "parallel.shard=2", "parallel.tensor=2", "parallel.pipeline=2"
LAYOUTS = {
    "shard": (SHARD,),
    "replicas": (SHARD, "parallel.workers=4"),
    "tensor": (TENSOR,),
    "pipeline": (PIPELINE,),
    "all": (SHARD, TENSOR, PIPELINE),
}


def plan_of(*arguments):
    words = ["device=cpu", "threads=1", "sink.compile=false", "log_every=1", *map(str, arguments)]
    return prepare_run(load_request(words)).plan


class Rank:
    def __init__(self, plan, rank, directory):
        self.plan, self.rank, self._directory = plan, rank, directory
        kind = ShardedAssembly if plan.partition else ReplicatedAssembly
        self.assembly = kind(plan, torch.device("cpu"), Heartbeat())
        if plan.partition:
            self.assembly.take_rank(rank)
        self.group, self._generation = Group(), 0
        self.regroup()

    def regroup(self):
        self.group.close()
        self._generation += 1
        if self.plan.ranks > 1:
            self.group = TorchGroup(self.rank, self.plan.ranks, self.assembly.heartbeat)
            store = FileStore(f"{self._directory}-store-{self._generation}")
            self.group.connect(store, "127.0.0.1", torch.device("cpu"))
        self.assembly.bind(self.group)

    def train(self, *callbacks):
        """To the end. Returns the log's rows."""
        rows = []
        self.assembly.loop(
            self.group, callbacks, (), lambda: False, lambda new, _: rows.extend(new)
        ).run()
        return rows

    def whole_state(self):
        learner = self.assembly.learner
        if self.plan.layout is None:
            return {
                name: tensor.numpy().copy() for name, tensor in learner.stored_tensors().items()
            }
        return {name: learner.whole(name).numpy().copy() for name in self.plan.layout.placements}


def trained(rank):
    """The log's rows and the whole state."""
    return rank.train(), rank.whole_state()


def on_ranks(work, *runs):
    """For each run's arguments, what `work(rank)` returns on each rank."""
    context = fork_server()
    ours, theirs = context.Pipe()
    process = context.Process(target=_lead, args=(work, runs, theirs))
    process.start()
    theirs.close()
    try:
        assert ours.poll(_PATIENCE_SECONDS), "timed out"
        found = ours.recv()
    finally:
        os.killpg(process.pid, 9)
        process.join()
    assert not isinstance(found, str), found
    return found


def _lead(work, runs, connection):
    os.setsid()
    piecewise.PIECE = 700  # so that these small models have several
    try:
        plans, found = [plan_of(*arguments) for arguments in runs], {}
        # Runs of one size share their processes, as the engines' first use takes a second.
        for size in {plan.ranks for plan in plans}:
            alike = {number: plan for number, plan in enumerate(plans) if plan.ranks == size}
            found |= zip(alike, zip(*_run(work, alike.values(), size), strict=True), strict=True)
        connection.send([found[number] for number in range(len(plans))])
    except Exception:
        connection.send(traceback.format_exc())
    connection.recv()


def _work_through(work, plans, rank, directory):
    for number, plan in enumerate(plans):
        place = Rank(plan, rank, directory / str(number))
        yield work(place)
        place.group.gather_ints([0])


def _run(work, plans, size):
    with tempfile.TemporaryDirectory() as directory:
        pipes = {}
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            if not os.fork():
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                try:
                    theirs.send(list(_work_through(work, plans, rank, Path(directory))))
                except BaseException:
                    theirs.send(RuntimeError(traceback.format_exc()))
                sys.stderr.flush()
                os._exit(0)
            theirs.close()
            pipes[rank] = ours
        found = [pipe.recv() for pipe in pipes.values()]
        errors = [str(result) for result in found if isinstance(result, RuntimeError)]
        assert not errors, min(errors, key=lambda text: "GroupBrokenError" in text)
        for _ in pipes:
            os.wait()
        return found


def assert_follows(sharded, whole, tolerance=2e-5):
    """Two results of `trained`: the same log and the same state, but for rounding."""
    (rows, state), (whole_rows, whole_state) = sharded, whole
    assert [list(row) for row in rows] == [list(row) for row in whole_rows]
    for name in {name for row in rows for name in row if name.endswith("loss")}:
        losses = ([row[name] for row in log if name in row] for log in (rows, whole_rows))
        np.testing.assert_allclose(*losses, atol=tolerance, rtol=0, err_msg=name)
    assert list(state) == list(whole_state)
    for name, tensor in state.items():
        assert tensor.dtype == whole_state[name].dtype, name
        np.testing.assert_allclose(tensor, whole_state[name], 1e-3, tolerance, err_msg=name)
