"""What can be checked of the CUDA path on a machine that has no GPU."""

import functools
import platform
import sys

import pytest
import yaml

import trainer
from tests.engine.precision.running import plan_of
from tests.gpu import pretend
from tests.launcher import train
from tests.models.text import tiny
from tests.support import DIGITS, ROOT, SMALL, events, summary, weights
from trainer.builder import micro_batches
from trainer.cli.main import run
from trainer.runtime.determinism import require_determinism

TABLE = f"data.path={DIGITS}", "data.label=label"
TEXT = "data.path=text.txt", "data.context=64", "batch_size=16"
LLAMA = *TEXT, "model=huggingface", "model.name=llama"
CONFIGS = {
    "table": TABLE,
    "an optimizer of one's own": (*SMALL, "optimizer._target_=torch.optim.NAdam"),
    "transformers": (*LLAMA, "model.lora.rank=2", "optimizer=muon", "callbacks.summary={}"),
    "recomputed": (*TEXT, "model=decoder", "recompute=true", "callbacks.flops={}"),
}
# The fork server may have imported transformers and peft, whose imports could start CUDA unseen.
FRESH = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import torch._dynamo  # it would miss the CUDA build's own functions
from tests.gpu import pretend
from trainer.cli.main import main
pretend.one_gpu()
main()
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("gpu")
    (home / "text.txt").write_text(DIGITS.read_text()[:30000])
    tiny.save_llama(home / "llama")
    return home


def launched(home, run_dir, *words, fresh=False, **gpu):
    """Run a command up to its first worker. Returns its errors, and the config that it saved."""
    forked = {"prepare": functools.partial(pretend.one_gpu, **gpu)}
    how = {"program": [sys.executable, "-c", FRESH]} if fresh else forked
    words = *words, "steps=5", f"run_dir={run_dir}"
    done = train(*words, "device=auto", cwd=home, status=pretend.REACHED, **how)
    return done.stderr, yaml.safe_load((run_dir / "config.yaml").read_text())


@pytest.mark.parametrize("name", CONFIGS)
def test_cuda_is_not_started_before_the_fork(name, home, tmp_path):
    words = [
        word for word in CONFIGS[name] if not word.startswith(("device=", "steps=", "epochs="))
    ]
    errors, config = launched(home, tmp_path / "run", *words, fresh=name == "transformers")
    assert pretend.STARTED not in errors, errors
    assert config["device"] == "cuda"
    assert config["precision"]["type"] == ("bf16" if "data.context=64" in words else "fp32")
    assert config["micro_batch_size"] == config["batch_size"]


def test_a_start_of_cuda_would_be_seen(home, tmp_path):
    (home / "eager_code.py").write_text(
        "import torch\n"
        "def model():\n"
        "    torch.cuda.get_device_properties(0)\n"
        "    return torch.nn.Linear(64, 10)\n"
    )
    errors, _ = launched(home, tmp_path / "run", *TABLE, "model._target_=eager_code.model")
    assert pretend.STARTED in errors


def test_a_small_old_gpu_gets_small_passes_in_float32(home, tmp_path):
    _, config = launched(home, tmp_path / "run", *TEXT, "model=gpt", memory=2**26, major=7)
    assert config["precision"]["type"] == "fp32"
    assert 1 < config["micro_batch_size"] < config["batch_size"]


def test_auto_takes_the_fewest_equal_passes_that_fit(monkeypatch):
    def chosen(memory, *words):
        monkeypatch.setattr(micro_batches, "total_memory", lambda: memory)
        wide = "model.hidden=[4000]", "batch_size=1000", "micro_batch_size=auto"
        return plan_of(*SMALL, *wide, *words).spec.micro_batch_size

    assert [chosen(size * 2**20) for size in (1, 128, 200, 1000)] == [1, 250, 500, 1000]
    assert chosen(2**30, "parallel.workers=2") == 500


def test_auto_is_saved_and_a_resume_on_another_machine_keeps_it(tmp_path):
    words = *SMALL, "model.hidden=[4000]", "batch_size=1000", "micro_batch_size=auto"
    train(*words, "steps=2", "run_dir=parts", cwd=tmp_path, prepare=little_memory)
    train(*words, "steps=4", "run_dir=parts", cwd=tmp_path)
    train(*words, "steps=4", "run_dir=whole", cwd=tmp_path, prepare=little_memory)
    assert "micro_batch_size: 250" in (tmp_path / "parts/config.yaml").read_text()
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")


def little_memory():
    micro_batches.total_memory = lambda: 128 * 2**20


MODELS = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

class Greedy(Net):
    def forward(self, inputs):
        if self.training and len(inputs) > 8:
            torch.empty(2**50)
        return super().forward(inputs)

class Scattering(Net):
    def forward(self, inputs):
        if self.training and len(inputs) > 8:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return super().forward(inputs)
"""
OWN = *TABLE, "device=cpu", "steps=6", "batch_size=32", "run_dir=run"


def test_running_out_of_memory_says_what_to_change_and_is_not_tried_again(tmp_path):
    (tmp_path / "nets.py").write_text(MODELS)
    words = *OWN, "model._target_=nets.Greedy"
    done = train(*words, cwd=tmp_path, status=1)
    assert "micro_batch_size=auto or a smaller number" in done.stderr
    assert [fault["kind"] for fault in events(tmp_path / "run", "fault")] == ["out_of_memory"]
    train(*words, "micro_batch_size=8", cwd=tmp_path)
    assert summary(tmp_path / "run")["exact"]


@pytest.mark.filterwarnings("ignore:put_")
@pytest.mark.parametrize("workers", [1, 2])
def test_an_operator_with_no_deterministic_kernel_runs_and_is_named(workers, tmp_path):
    (tmp_path / "nets.py").write_text(MODELS)
    words = *OWN, "model._target_=nets.Scattering", f"parallel.workers={workers}"
    train(*words, "fault_tolerance=fail_fast", cwd=tmp_path, prepare=require_determinism)
    assert not events(tmp_path / "run", "fault")
    assert summary(tmp_path / "run")["inexact_reasons"] == [
        "the operator put_ has no deterministic kernel on this device"
    ]


def test_another_system_is_refused_at_once(monkeypatch, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert run(["+experiment=digits"]) == 1
    assert "train needs Linux, and this is Darwin" in capsys.readouterr().err
    for call in (trainer.fit, trainer.load):
        with pytest.raises(trainer.RunError, match="needs Linux"):
            call("runs/a")
