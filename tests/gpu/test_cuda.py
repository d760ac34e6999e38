"""The CUDA path, on one GPU. Each run is a command: this process must not have used CUDA."""

import csv
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.launcher import train
from tests.models.text import tiny
from tests.support import DIGITS, events, rows, summary

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

TABLE = (f"data.path={DIGITS}", "data.label=label")
MLP = (
    *TABLE,
    "model.hidden=[32]",
    "model.dropout=0.2",
    "model.norm=batch",
    "optimizer.clip_norm=1",
)
LONG = "data.path=text.txt", "data.context=1024", "batch_size=4"
CASES = {
    "eager": (*MLP, "sink.compile=false"),
    "compiled": (*MLP, "sink.compile=true"),
    "compiled micro-batches": (*MLP, "sink.compile=true", "micro_batch_size=12"),
    "reproducible": (*MLP, "micro_batch_size=12", "parallel.reproducible=true"),
    "third-party optimizer": (*MLP, "optimizer._target_=torch.optim.NAdam"),
    "fused optimizer": (*MLP, "optimizer._target_=torch.optim.AdamW", "optimizer.fused=true"),
    "in pieces": (*TABLE, "model.hidden=[2000,2000]", "micro_batch_size=12", "sink.compile=false"),
    "compiled tabular": (*TABLE, "model=tabular", "sink.compile=true"),
    "compiled cnn": ("data.path=pictures", "data.crop=1", "data.flip=true", "sink.compile=true"),
    "resnet": ("data.path=pictures", "model=resnet", "sink.compile=false"),
    "compiled gpt": ("data.path=text.txt", "model=gpt", "model.dropout=0.1", "sink.compile=true"),
    "long attention": (*LONG, "model=gpt", "model.dropout=0.1", "sink.compile=false"),
    "compiled long attention": (*LONG, "model=decoder", "sink.compile=true"),
    "transformers": ("data.path=text.txt", "model=huggingface", "model.name=llama"),
}
COMMON = ("steps=60", "schedule=cosine", "log_every=1", "eval_every=20")
FAULTS = [("nonfinite", 12), ("kill", 27), ("memory", 38), ("exception", 45), ("disk_full", 50)]


@pytest.fixture
def home(tmp_path):
    from PIL import Image

    table = np.loadtxt(DIGITS, np.uint8, delimiter=",", skiprows=1, max_rows=200)
    for number, row in enumerate(table):
        folder = tmp_path / "pictures" / str(row[-1])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(15 * row[:-1].reshape(8, 8)).resize((16, 16)).save(folder / f"{number}.png")
    (tmp_path / "text.txt").write_text(DIGITS.read_text()[:30000])
    return tmp_path


def losses(run_dir):
    return [row["train/loss"] for row in rows(run_dir / "metrics.jsonl")]


@pytest.mark.parametrize("case", CASES)
def test_faults_and_sink_size_change_no_bit(case, home):
    if case == "transformers":
        pytest.importorskip("transformers")
        tiny.save_llama(home / "llama")
    command = (*CASES[case], *COMMON, "device=cuda")
    assert "CUDA graph" not in train(*command, "run_dir=clean", cwd=home).stderr
    inject = ", ".join(f"{{kind: {kind}, step: {step}}}" for kind, step in FAULTS)
    disturbed = ("sink.size=7", "checkpoint.every=10", f"fault_tolerance.inject=[{inject}]")
    train(*command, *disturbed, "run_dir=hit", cwd=home)

    assert not events(home / "clean", "compile_failed")
    assert summary(home / "clean")["exact"]
    assert [fault["kind"] for fault in events(home / "hit", "fault")] == [k for k, _ in FAULTS]
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (home / "hit" / name).read_bytes() == (home / "clean" / name).read_bytes()


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_it_follows_the_cpu_within_rounding(compiled, home):
    train(*MLP, *COMMON, "optimizer=sgd", "device=cpu", "run_dir=cpu", cwd=home)
    train(*MLP, *COMMON, "optimizer=sgd", f"sink.compile={compiled}", "run_dir=gpu", cwd=home)
    assert "device: cuda" in (home / "gpu/config.yaml").read_text()
    assert losses(home / "gpu") == pytest.approx(losses(home / "cpu"), rel=1e-3)


def test_prefetching_and_a_saving_process_change_no_bit(home):
    train(*MLP, "steps=3000", "run_dir=resident", cwd=home)
    streamed = ("sink.resident=false", "checkpoint.background=process", "checkpoint.every=500")
    train(*MLP, *streamed, "steps=1700", "run_dir=streamed", cwd=home)
    train("steps=3000", "run_dir=streamed", cwd=home)
    assert not events(home / "streamed", "checkpoint_failed")
    results = [
        (home / name / "model.safetensors").read_bytes() for name in ("resident", "streamed")
    ]
    assert results[0] == results[1]


def test_a_run_predicts_and_resumes_on_the_cpu(home):
    train("mode=check", *MLP, "device=cuda", cwd=home)
    train(*MLP, "steps=60", "run_dir=run", cwd=home)
    predict = ("mode=predict", "run_dir=run", f"input={DIGITS}")
    gpu, cpu = (train(*predict, f"device={kind}", cwd=home).stdout for kind in ("cuda", "cpu"))
    tables = [np.array(list(csv.reader(text.splitlines()))[1:], float) for text in (gpu, cpu)]
    assert tables[0][:, 1:] == pytest.approx(tables[1][:, 1:], abs=1e-4)

    train("run_dir=run", "steps=70", "device=cpu", cwd=home)
    assert summary(home / "run")["inexact_reasons"] == [
        'device went from "cuda" to "cpu" after step 60'
    ]


def test_auto_fits_a_batch_that_is_out_of_memory_as_a_whole(home):
    (home / "text.txt").write_text(DIGITS.read_text() * 20)
    words = *LONG, "batch_size=4096", "model=decoder", "model.width=1024", "model.layers=12"
    words += "steps=2", "sink.compile=false"
    failed = train(*words, "micro_batch_size=null", "run_dir=whole", cwd=home, status=1)
    assert "micro_batch_size=auto" in failed.stderr
    train(*words, "run_dir=auto", cwd=home)
    assert not events(home / "auto", "fault")


REPLAY = """
import pytest, torch
from trainer.engine.cuda_graph import CudaGraphStep

def counting(syncs):
    count = torch.zeros((), device="cuda")
    step = CudaGraphStep(lambda: float(count.add_(1)) if syncs else count.add_(1))
    for _ in range(10):
        step()
    assert count.item() == 10
    return step

assert counting(syncs=False).graph is not None
with pytest.warns(UserWarning, match="without a CUDA graph"):
    assert counting(syncs=True).graph is None
"""


def test_each_call_is_one_step_whether_or_not_it_can_be_captured():
    subprocess.run([sys.executable, "-c", REPLAY], check=True, timeout=120)


NCCL = """
import pytest, torch
from trainer.distributed.group import GroupBrokenError
from trainer.distributed.torch_group import TorchGroup
from trainer.process.heartbeat import Heartbeat

for generation in range(2):
    group = TorchGroup(0, 1, Heartbeat())
    group.connect(torch.distributed.HashStore(), "127.0.0.1", torch.device("cuda", 0))
    values = torch.arange(3.0, device="cuda")
    group.sum(values)
    assert group.gather(values).tolist() == [[0, 1, 2]]
    group.interrupt()
    pytest.raises(GroupBrokenError, group.sum, values)
    group.close()
"""


def test_nccl_groups_of_one_form_and_are_given_up():
    subprocess.run([sys.executable, "-c", NCCL], check=True, timeout=120)
