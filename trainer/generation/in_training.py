"""Writes with the weights of a run that is training, and leaves its state as it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.distributed.group import Group
from trainer.engine.evaluate import seeded
from trainer.engine.learner import Learner
from trainer.generation.prompts import Prompt, Prompter
from trainer.generation.writer import Writer
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.calling import Forward, Outputs
from trainer.tasks import Task


@dataclass(frozen=True)
class LearnerWriter:
    """Gives a learner's greedy answers under any of its sets of weights."""

    prompter: Prompter
    kind: str
    """The `model.type`."""
    learner: Learner
    task: Task
    is_sharded: bool
    heartbeat: Heartbeat

    def greedy(
        self,
        weights: Mapping[str, Tensor],
        group: Group,
        prompts: Sequence[Prompt],
        limits: Sequence[int],
    ) -> list[str]:
        """Answer this rank's prompts. Under sharding it is a collective of `group`."""
        device = self.learner.device

        def answer(model: Forward) -> list[str]:
            writer = Writer(self.prompter, self.kind, model, self.task, device)
            return writer.greedy(prompts, limits, self._note_progress)

        with torch.no_grad(), seeded(device, 0):
            if self.is_sharded:
                return self._in_lockstep(answer, self.learner.forward_with(weights), group)
            model = self.learner.model
            named = {f"model.{name}": tensor.to(device) for name, tensor in weights.items()}
            try:
                lent = _Lender(model.eval())
                answers: list[str] = functional_call(lent, named, (answer,), tie_weights=False)
            finally:
                model.train()
            return answers

    def _note_progress(self, _: int) -> None:
        self.heartbeat.ticks += 1  # many answers may take longer than `slow_timeout`

    def _in_lockstep(
        self, answer: Callable[[Forward], list[str]], forward: Forward, group: Group
    ) -> list[str]:
        """Have every rank make as many calls as the busiest, as each holds a part of the model."""

        def busy_ranks(busy: bool) -> int:
            group.sum(count := torch.tensor([int(busy)]))
            return int(count)

        def announced(*args: Tensor, **kwargs: Tensor) -> Outputs:
            busy_ranks(True)
            return forward(*args, **kwargs)

        answers = answer(announced)
        idle = torch.zeros(1, 1, dtype=torch.int32, device=self.learner.device)
        while busy_ranks(False):
            self.task.next_logits(forward, idle)
        return answers


class _Lender(nn.Module):
    """Runs a function of a model as its `forward`, so that `functional_call` can lend weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)
