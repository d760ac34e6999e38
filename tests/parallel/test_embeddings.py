"""Embedding tables on several workers, whole and cut by rows."""

import numpy as np
import pytest

from tests.parallel.ranks import PIPELINE, SHARD, TENSOR, assert_follows, on_ranks, trained
from tests.ratings import ratings_run
from trainer.distributed.torch_group import TorchGroup

TABLE = "model/embeddings.table.weight"
SETTINGS = (
    "steps=6 optimizer=sgd optimizer.lr=0.1 optimizer.clip_norm=0.3 ema.decay=0.5 batch_size=7"
)
LAYOUTS = {
    "replicas": ("parallel.workers=2",),
    "shard": (SHARD, "micro_batch_size=3", "recompute=true"),
    "tensor": (TENSOR,),
    "pipeline": (PIPELINE,),
    "shard and replicas": (SHARD, "parallel.workers=4"),
    "shard and tensor": (SHARD, TENSOR),
}


def trained_with_traffic(rank):
    """Also the most bytes that any one collective of training and evaluation has carried."""
    largest, run = [0], TorchGroup._start

    def counted(group, tensor, *rest):
        largest[0] = max(largest[0], tensor.nbytes)
        return run(group, tensor, *rest)

    TorchGroup._start = counted
    rows = rank.train()
    TorchGroup._start = run
    return (rows, rank.whole_state()), largest[0]


@pytest.fixture(scope="module")
def results(ratings):
    common = *ratings_run(ratings, 64), *SETTINGS.split(), "data.valid=0.01"
    layouts = {None: (), **LAYOUTS}
    found = on_ranks(trained_with_traffic, *((*common, *words) for words in layouts.values()))
    return dict(zip(layouts, found, strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_follows_one_worker_and_sends_no_table(results, layout):
    ((alone, _),) = results[None]
    assert alone[1][TABLE].any()
    for result, largest in results[layout]:
        assert_follows(result, alone, 2e-6)
        assert largest < alone[1][TABLE].nbytes / 10


def test_reproducible_steps_have_the_same_bits_on_any_number_of_workers(ratings):
    common = (
        *ratings_run(ratings),
        *SETTINGS.split(),
        "parallel.reproducible=true",
        "micro_batch_size=2",
    )
    runs = on_ranks(trained, *((*common, f"parallel.workers={count}") for count in (1, 3)))
    (_, expected), *others = (result for ranks in runs for result in ranks)
    for _, state in others:
        for name, tensor in expected.items():
            np.testing.assert_array_equal(state[name], tensor, name)
