"""A run's own objects, built from a command's words and stepped in this process."""

import torch

from tests import support
from trainer.builder.assembly import ReplicatedAssembly
from trainer.config.request import load_request
from trainer.distributed.group import Group
from trainer.launch.preparation import prepare_run
from trainer.process.heartbeat import Heartbeat

MLP = (
    f"data.path={support.DIGITS}",
    "data.label=label",
    "model.hidden=[16,16]",
    "model.dropout=0.2",
    "model.norm=batch",
    "batch_size=16",
)
RESTLESS = ("precision=fp16", "precision.init_loss_scale=1e6", "precision.scale_window=2")
"""It overflows at first, and again every few steps."""


def plan_of(*words):
    return prepare_run(load_request([*map(str, words), "device=cpu", "steps=2000"])).plan


class Run:
    def __init__(self, *words, compiled=False, schedule=lambda step: 1.0):
        self.plan = plan_of(*words)
        assembly = ReplicatedAssembly(self.plan, torch.device("cpu"), Heartbeat())
        self.learner, self.sink = assembly.learner, assembly.sink(ranks=1)
        if compiled:
            self.sink.compile()
        self.sink.follow(Group(), self.plan.timeline, schedule)
        self.losses, self.norms, self.scaling = [], [], []

    def to(self, step, sink_size=1000):
        while (done := len(self.losses)) < step:
            steps = range(done + 1, min(step, done + sink_size) + 1)
            empty = sum(not losses[1] for losses in self.losses)
            result = self.sink.run(steps, skipped=empty, wants_to_end=lambda: False)
            self.losses += result.losses
            self.norms += result.norms
            self.scaling += result.scaling
            if result.error:
                raise result.error
        return self

    def bits(self, *prefixes):
        return {
            name: tensor.numpy().tobytes()
            for name, tensor in self.learner.state.tensors.items()
            if name.startswith(prefixes or "")
        }
