"""Muon and `decoder` under layouts, against one worker."""

import pytest

from tests.parallel.ranks import GPT, LAYOUTS, MLP, SGD, SHARD, TENSOR, assert_follows
from tests.parallel.test_same_as_one_worker import cases, compare, run_all

DECODER = (*(word.replace("=gpt", "=decoder") for word in GPT), "model.kv_heads=2")
FP16 = ("precision=fp16", "precision.init_loss_scale=4194304", "micro_batch_size=11")
RUNS = {
    # SGD shows a gradient of the wrong scale, as the norms of queries and keys would have.
    "sgd": ((*DECODER, *SGD, "model.dropout=0.1", "model.tied=true"), {"tensor": (TENSOR,)}, 2e-5),
    "muon": (
        (*DECODER, "optimizer=muon", "optimizer.clip_norm=0.5", "recompute=true"),
        {"uneven": ("parallel.shard=3",), "all": LAYOUTS["all"]},
        2e-4,
    ),
    "fused": ((*GPT, "optimizer=muon"), {"tensor": (TENSOR,)}, 2e-4),
    "fp16": ((*MLP, *FP16, "optimizer=muon", "optimizer.lr=0.02"), {"shard": (SHARD,)}, 2e-3),
}


@pytest.fixture(scope="module")
def results():
    return compare(RUNS, run_all(RUNS))


@pytest.mark.parametrize(("name", "layout"), cases(RUNS))
def test_a_layout_gives_the_results_of_one_worker(results, name, layout):
    assert_follows(*results[name, layout])
