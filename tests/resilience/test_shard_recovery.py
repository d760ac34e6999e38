"""Where the ranks of a sharded model find a lost slice, whenever its holder dies."""

import itertools

import pytest
import torch

from tests.checkpoint.stores import same_tensors
from tests.distributed.threads import Died, layout_on, slices_of, together, whole_state
from trainer.engine.shard_checksum import ShardChecksum
from trainer.layout.mesh import Mesh
from trainer.resilience import redundancy
from trainer.resilience.replica import CorruptionError, Origin, Replica
from trainer.resilience.shard_recovery import ShardRecovery
from trainer.state import TrainState

SHARDED = Mesh(shard=3)
TWICE_SHARDED = Mesh(replicas=2, shard=2)


class Ranks:
    """At step 15, and last verified at step 10."""

    def __init__(self, mesh, per_host=8):
        self.layout, self.size = layout_on(mesh), mesh.size
        self.tensor_groups = redundancy.sliced(self.layout, per_host)
        self.replicas = [None] * mesh.size
        self.loads = 0
        self.replace(*range(mesh.size))
        assert self.converge() == [Origin.START] * mesh.size
        self.advance(10)
        assert self.verify() == [None] * mesh.size
        self.advance(15)
        self.loads = 0

    def replace(self, *ranks):
        for rank in ranks:
            state = TrainState(slices_of(whole_state(99), self.layout, rank))
            slices = ShardRecovery(
                self.tensor_groups,
                ShardChecksum(state.tensors.values()),
                step_totals=lambda: None,
                finish_step=lambda step, totals: False,
                keep_as_best=lambda: None,
                initialize=lambda group: self._put(group.rank, 0),
            )
            self.replicas[rank] = Replica(state, verifies=True, shard_recovery=slices)

    def advance(self, step):
        for rank in range(self.size):
            self._put(rank, step)

    def verify(self, lives=()):
        return together(self.size, lambda group: self.replicas[group.rank].verify(group), lives)

    def converge(self, lives=()):
        def converge(group):
            return self.replicas[group.rank].converge(group, self._load)

        return together(self.size, converge, lives)

    def step(self):
        """The one step that all are at, with its very values."""
        (step,) = {replica.state.progress.step for replica in self.replicas}
        for rank, replica in enumerate(self.replicas):
            expected = slices_of(whole_state(step), self.layout, rank)
            assert same_tensors(replica.state.tensors, expected)
        return step

    def _load(self):
        self.loads += 1

    def _put(self, rank, step):
        replica = self.replicas[rank]
        for name, tensor in slices_of(whole_state(step), self.layout, rank).items():
            replica.state.tensors[name].copy_(tensor)
        replica.state.progress.step = step
        replica.shard_recovery.shard_checksum.renew()


@pytest.mark.parametrize(
    ("mesh", "per_host", "dead", "origin", "step"),
    [
        (TWICE_SHARDED, 4, [0], Origin.REPLICA, 15),
        (TWICE_SHARDED, 2, [2, 3], Origin.REPLICA, 15),
        (TWICE_SHARDED, 4, [1, 3], Origin.START, 0),
        (SHARDED, 3, [2], Origin.SNAPSHOT, 10),
        (SHARDED, 3, [0, 1], Origin.START, 0),
        (Mesh(shard=4), 4, [0, 2], Origin.SNAPSHOT, 10),
        (Mesh(shard=4), 2, [2, 3], Origin.SNAPSHOT, 10),
        (Mesh(pipeline=2, replicas=2), 2, [2, 3], Origin.SNAPSHOT, 10),
        (Mesh(pipeline=2, shard=2, tensor=2), 4, [0, 1, 2, 3], Origin.SNAPSHOT, 10),
    ],
    ids=str,
)
def test_a_replica_comes_first_then_a_snapshot_and_then_the_disk(
    mesh, per_host, dead, origin, step
):
    ranks = Ranks(mesh, per_host)
    ranks.replace(*dead)
    assert ranks.converge() == [origin] * mesh.size
    assert ranks.step() == step
    assert bool(ranks.loads) == (origin is Origin.START)


@pytest.mark.parametrize("parcel_bytes", [1, 50, 100])
def test_a_snapshot_arrives_whole_however_it_is_packed(monkeypatch, parcel_bytes):
    monkeypatch.setattr("trainer.resilience.snapshot_buffer._CHUNK_BYTES", parcel_bytes)
    ranks = Ranks(SHARDED)
    ranks.replace(0)
    ranks.converge()
    assert ranks.step() == 10


def test_a_replacement_holds_the_snapshots_that_the_dead_rank_held():
    ranks = Ranks(SHARDED)
    for victim in (0, 2, 1, 0):
        ranks.replace(victim)
        ranks.converge()
        assert ranks.step() == 10
        ranks.advance(12)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_at_any_point_of_a_snapshot_needs_no_disk(victim):
    steps = set()
    for transfers in itertools.count(0, 2):
        ranks = Ranks(Mesh(shard=2))
        died = isinstance(ranks.verify({victim: transfers})[victim], Died)
        ranks.replace(victim)
        assert ranks.converge() == [Origin.SNAPSHOT] * 2
        steps.add(ranks.step())
        if not died:
            break
    assert steps == {10, 15}


def test_a_second_death_at_any_point_of_a_recovery_leaves_one_whole_step():
    steps = []
    for transfers in itertools.count(0, 4):
        ranks = Ranks(SHARDED)
        ranks.replace(1)
        died = isinstance(ranks.converge({0: transfers})[0], Died)
        ranks.replace(0)
        ranks.converge()
        steps.append(ranks.step())
        if not died:
            break
    assert (steps[0], steps[-1]) == (0, 10), "until rank 1 has it, rank 0's slice has one copy"
    assert set(steps) == {0, 10}


@pytest.mark.parametrize("mesh", [SHARDED, TWICE_SHARDED], ids=str)
def test_a_flipped_bit_is_traced_to_its_rank_with_or_without_a_replica(mesh):
    ranks = Ranks(mesh)
    ranks.replicas[1].state.tensors["model/out"].view(torch.int32)[0, 0] ^= 1
    errors = ranks.verify()
    assert [(type(error), error.rank) for error in errors] == [(CorruptionError, 1)] * mesh.size
    assert ranks.converge() == [Origin.SNAPSHOT] * mesh.size
    assert ranks.step() == 10


def test_a_damaged_snapshot_is_never_handed_on():
    ranks = Ranks(SHARDED)
    for buffer in ranks.replicas[1]._snapshots.buffers.values():
        next(tensor for tensor in buffer.snapshot().tensors.values() if tensor.numel()).add_(1)
    ranks.replace(0)
    assert ranks.converge() == [Origin.START] * 3
    assert ranks.step() == 0
