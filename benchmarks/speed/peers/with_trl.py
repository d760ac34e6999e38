"""A LoRA fine-tune with TRL, on a CPU: python -m benchmarks.speed.peers.with_trl JOB.json

It trains for one epoch, and writes its seconds, tokens and validation loss beside the job.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

VARIANTS = {
    "singly": {"per_device_train_batch_size": 1},
    "by length": {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
    "padding-free": {"per_device_train_batch_size": 4, "padding_free": True},
    "packed": {"per_device_train_batch_size": 1, "packing": True, "eval_packing": False},
    "checkpointed": {"per_device_train_batch_size": 1, "gradient_checkpointing": True},
}
"""The ways to spend little on padding. All use TRL's head in chunks."""


class Stopwatch(TrainerCallback):
    """Adds up the time within steps, which leaves out loading batches, logging and saving."""

    seconds = 0.0

    def on_step_begin(self, *args, **kwargs) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *args, **kwargs) -> None:
        self.seconds += time.perf_counter() - self._began


def conversations(path: str) -> Dataset:
    rows = [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]
    return Dataset.from_list([{"prompt": turns[:-1], "completion": turns[-1:]} for turns in rows])


@torch.no_grad()
def validation_loss(trainer: SFTTrainer) -> float:
    """The mean over all the answers' tokens. TRL's own is a mean of the batches' means."""
    total = count = 0
    for example in trainer.eval_dataset:
        batch = {name: torch.tensor([example[name]]) for name in ("input_ids", "labels")}
        outputs = trainer.model.eval()(**batch, fused_lm_head=True)
        total, count = total - outputs.log_probs.sum(), count + outputs.label_mask.sum()
    return float(total / count)


def fine_tune(job: dict, folder: Path) -> dict:
    torch.set_num_threads(job["threads"])
    settings = {"gradient_checkpointing": False} | VARIANTS[job["variant"]]
    train = conversations(job["train"])
    passes = job["rows"] if "packing" in settings else len(train)
    passes /= settings["per_device_train_batch_size"]
    config = SFTConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,  # slower than float32, unless the processor has matrix units
        model_init_kwargs={"dtype": torch.float32},
        max_length=job["context"],
        pad_to_multiple_of=None,
        num_train_epochs=1,
        gradient_accumulation_steps=math.ceil(passes / job["steps"]),
        learning_rate=job["lr"],
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=job["warmup"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    trainer = SFTTrainer(
        job["model"],
        config,
        train_dataset=train,
        eval_dataset=conversations(job["valid"]),
        peft_config=LoraConfig(
            r=job["rank"], lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[stopwatch := Stopwatch()],
    )
    trainer.train()
    return {
        "seconds": stopwatch.seconds,
        "tokens": sum(len(example["input_ids"]) for example in trainer.train_dataset),
        "steps": trainer.state.global_step,
        "loss": validation_loss(trainer),
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    found = fine_tune(json.loads(path.read_text()), path.parent)
    path.with_name("result.json").write_text(json.dumps(found))
