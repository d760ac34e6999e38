"""How ranks agree on one state, with threads for ranks."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trainer.distributed.group import Group
from trainer.resilience.replica import CorruptionError, Origin, Replica, Trust
from trainer.resilience.snapshot_buffer import checksum
from trainer.state import TrainState


class Threads(Group):
    def __init__(self, rank, table, barrier):
        self.rank, self.size = rank, len(table)
        self._table, self._barrier = table, barrier

    def gather(self, tensor):
        self._table[self.rank] = tensor.clone()
        self._barrier.wait(60)
        stacked = torch.stack(self._table)
        self._barrier.wait(60)
        return stacked

    def broadcast(self, tensor, source):
        tensor.copy_(self.gather(tensor)[source])


def together(replicas, act):
    """What `act` returns or raises on each rank."""
    table, barrier = [None] * len(replicas), threading.Barrier(len(replicas))
    with ThreadPoolExecutor(len(replicas)) as pool:
        futures = [
            pool.submit(act, replica, Threads(rank, table, barrier))
            for rank, replica in enumerate(replicas)
        ]
        return [future.exception() or future.result() for future in futures]


def converge(replicas, stored=None):
    return together(replicas, lambda replica, group: replica.converge(group, lambda: stored))


def fresh():
    return Replica(TrainState({"model/weight": torch.zeros(5)}), verifies=True)


def advance(replica, step):
    replica.state.tensors["model/weight"].fill_(step)
    replica.state.progress.step = step


def corrupt(replica):
    replica.state.tensors["model/weight"].view(torch.int32)[2] ^= 1


def assert_all_at(replicas, step):
    for replica in replicas:
        assert replica.state.progress.step == step
        assert replica.state.tensors["model/weight"].tolist() == [step] * 5


@pytest.fixture
def ranks():
    """Three ranks at step 15, last verified at step 10."""
    replicas = [fresh() for _ in range(3)]
    assert converge(replicas) == [Origin.START] * 3
    for replica in replicas:
        advance(replica, 10)
    assert together(replicas, Replica.verify) == [None] * 3
    for replica in replicas:
        advance(replica, 15)
    return replicas


def test_the_survivor_that_got_furthest_is_the_source(ranks):
    advance(ranks[2], 16)
    ranks[0] = fresh()

    assert converge(ranks) == [Origin.REPLICA] * 3
    assert_all_at(ranks, 16)


def test_a_rank_with_bad_memory_is_no_source(ranks):
    advance(ranks[0], 16)
    ranks[0].trust = Trust.LOST

    assert converge(ranks) == [Origin.REPLICA] * 3
    assert_all_at(ranks, 15)


def test_the_disk_is_the_last_resort(ranks):
    newcomers = [fresh(), fresh()]

    assert converge(newcomers, ranks[0].state.snapshot()) == [Origin.CHECKPOINT] * 2
    assert_all_at(newcomers, 15)


@pytest.mark.parametrize(("size", "named"), [(3, 1), (2, None)])
def test_a_corruption_is_named_by_a_majority_and_undone_either_way(ranks, size, named):
    corrupt(ranks[1])
    errors = together(ranks[:size], Replica.verify)

    assert [(type(error), error.rank) for error in errors] == [(CorruptionError, named)] * size
    regrouped = [fresh(), ranks[1]]
    assert converge(regrouped) == [Origin.SNAPSHOT] * 2
    assert_all_at(regrouped, 10)


def test_a_corruption_counts_when_only_the_dead_saw_it(ranks):
    regrouped = [ranks[0], fresh(), ranks[2]]
    for replica in regrouped:
        replica.taint()

    assert converge(regrouped) == [Origin.SNAPSHOT] * 3
    assert_all_at(regrouped, 10)


def test_a_damaged_snapshot_is_replaced_by_a_peers(ranks):
    (buffer,) = ranks[0]._snapshots.buffers.values()
    buffer.snapshot().tensors["model/weight"][0] = 99
    ranks[1].taint()

    assert converge(ranks) == [Origin.SNAPSHOT] * 3
    assert_all_at(ranks, 10)


def test_conditions_that_only_one_rank_has_noted_are_no_corruption(ranks):
    ranks[0].state.progress.conditions = {"the number of workers": 3}

    assert converge(ranks) == [Origin.REPLICA] * 3
    assert_all_at(ranks, 15)
    assert together(ranks, Replica.verify) == [None] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_any_one_bit_changes_the_checksum(dtype):
    raw = torch.tensor(list(random.Random(0).randbytes(24)), dtype=torch.uint8)
    state = TrainState({"model/weight": raw.view(dtype)})
    clean = checksum(state.snapshot())
    for bit in range(8 * len(raw)):
        raw[bit // 8] ^= 1 << bit % 8
        assert checksum(state.snapshot()) != clean
        raw[bit // 8] ^= 1 << bit % 8
