"""`mode=check` plans models that are far larger than the machine, from their configs alone."""

import json
import os
import subprocess
import sys

import pytest
import transformers

from tests.models.text import tiny
from tests.support import ROOT

SEVEN = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
SEVENTY = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
SEVENTY |= {"num_attention_heads": 64, "num_key_value_heads": 8}
DECODER = ["model=decoder", "model.layers=80", "model.width=8192", "model.heads=64"]
DECODER += ["model.kv_heads=8", "model.mlp_width=28672", "data.tokenizer=./llama"]
SHARDED = ["data.path=corpus.txt", "data.context=2048", "steps=1000", "batch_size=64"]
SHARDED += ["parallel.nodes=8", "parallel.workers=8", "parallel.shard=64"]
# A process's peak starts at its parent's size, so the parent must be a small one, and not pytest.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def planned(folder, sizes, *words):
    """Return what a check prints, the ranks of its layout, and its peak memory in bytes."""
    tiny.save_llama(folder / "llama")
    (folder / "llama/model.safetensors").unlink()
    config = transformers.LlamaConfig(vocab_size=32000, dtype="bfloat16", **sizes)
    config.save_pretrained(folder / "llama")
    (folder / "corpus.txt").write_text("".join(f"line {n} of a corpus\n" for n in range(30_000)))
    tiny.write_lines(folder / "chats.jsonl", tiny.conversations(60))
    command = [sys.executable, "-m", "trainer", "mode=check", "output=plan.json", *words]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"cwd": folder, "env": environment, "text": True}
    output = subprocess.check_output([sys.executable, "-c", MEASURED, *command], **options)
    printed, _, kibibytes = output.rstrip().rpartition("\n")
    print(printed, f"{int(kibibytes) / 2**10:,.0f} MiB")
    ranks = json.loads((folder / "plan.json").read_text())["ranks"]
    return printed, ranks, int(kibibytes) * 2**10


def test_lora_on_7_billion_parameters(tmp_path):
    words = "data.path=chats.jsonl", "model.name=./llama", "model.lora.rank=16"
    printed, (rank,), peak = planned(tmp_path, SEVEN, *words)
    frozen, adapters = 6_738_415_616, 39_976_960
    assert rank["train"]["weights"] == pytest.approx(2 * frozen + 4 * adapters, rel=1e-3)
    assert rank["train"]["optimizer"] == 2 * 4 * adapters
    assert "to train:" in printed and "only its config was read" in printed
    assert peak < 2e9


@pytest.mark.slow
@pytest.mark.parametrize("model", [["model.name=./llama"], DECODER], ids=["llama", "decoder"])
def test_sharded_pretraining_of_70_billion(tmp_path, model):
    _, ranks, peak = planned(tmp_path, SEVENTY, *SHARDED, *model)
    assert len(ranks) == 64
    assert sum(rank["train"]["weights"] for rank in ranks) == pytest.approx(4 * 69e9, rel=0.01)
    assert peak < 2e9
