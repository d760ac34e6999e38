"""LoRA on packed conversations, with a head in chunks, through the engine."""

import pytest
import torch

from tests.launcher import train
from tests.models.text import samples, tiny
from tests.parallel.ranks import PIPELINE, SGD, SHARD, assert_follows, on_ranks, trained

RUN = ("data.path=chats.jsonl", "model.name=./llama", "data.context=128")
LORA = (*RUN, "model.lora.rank=2")


@pytest.fixture(autouse=True)
def files(home):
    tiny.save_llama(home / "llama", dtype=torch.bfloat16, vocab_size=1200)
    tiny.tokenizer(special=[f"<{n}>" for n in range(900)]).save_pretrained(home / "llama")
    tiny.write_lines(home / "chats.jsonl", tiny.conversations(60))


def test_defaults_go_by_tokens_and_give_way_to_the_users():
    spec = samples.plan_of(*LORA).spec
    assert (spec.batch_size, spec.micro_batch_size) == (1, None)  # there are few rows
    spec = samples.plan_of(*LORA, "batch_size=16").spec
    assert (spec.batch_size, spec.micro_batch_size) == (16, 1024 // 128)
    assert samples.plan_of(*LORA, "parallel.workers=3").spec.batch_size == 3


def test_a_traced_step_follows_an_eager_one(graphs):
    words = *LORA, "optimizer=sgd", "optimizer.lr=0.5", "batch_size=2"
    traced, eager = (samples.trained(*words, steps=3, compiled=flag)[0] for flag in (True, False))
    assert len(graphs) == 1
    torch.testing.assert_close(traced.weights, eager.weights, rtol=0, atol=1e-4)


def test_random_weights_need_only_a_config(home, command):
    (home / "llama/model.safetensors").unlink()
    assert "model.pretrained=false" in command("mode=check", *RUN, status=2)
    models = [samples.plan_of(*RUN, "model.pretrained=false", f"seed={n}").model for n in (1, 1, 2)]
    first, same, other = (model.lm_head.weight for model in models)
    assert torch.equal(first, same) and not torch.equal(first, other)


def test_a_later_checkpoint_costs_under_five_adapters(home):
    words = "model.lora.rank=512", "steps=2", "checkpoint.every=1", "device=cpu", "run_dir=run"
    train(*RUN, *words, cwd=home)
    own = [path.stat() for path in (home / "run/checkpoints/step-2").iterdir()]
    adapter = 2 * 512 * (2 * 32 + 2 * 24 + 3 * 48) * 4
    assert adapter < sum(file.st_size for file in own if file.st_nlink == 1) < 5 * adapter


@pytest.mark.slow
def test_layouts_follow_one_worker(home):
    tiny.save_llama(home / "wide", vocab_size=1200)  # numpy, which compares, has no bfloat16
    (home / "wide/model.safetensors").replace(home / "llama/model.safetensors")
    data = f"data.path={home}/chats.jsonl", f"model.name={home}/llama", "data.context=128"
    whole = *data, *SGD, "steps=3", "batch_size=4"
    lora, stages = (*whole, "model.lora.rank=2"), (PIPELINE, "parallel.layers=['model.layers.*']")
    runs = [whole, (*whole, SHARD), lora, (*lora, SHARD, "recompute=true"), (*lora, *stages)]
    found = [ranks[0] for ranks in on_ranks(trained, *runs)]
    for sharded, alone in ((1, 0), (3, 2), (4, 2)):
        assert_follows(found[sharded], found[alone])
