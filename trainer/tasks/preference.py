"""`task=preference`: direct preference optimization (DPO) on pairs of answers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import Problems, did_you_mean, refuse
from trainer.runtime.calling import Inputs, Outputs
from trainer.schema.task.base import SupervisedSpec
from trainer.schema.task.language import PreferenceSpec
from trainer.signature import (
    INPUTS,
    MOST_PAIRS_IN_A_ROW,
    POSITIONS,
    REFERENCE_LOG_PROBS,
    TARGET,
    DataInfo,
)
from trainer.tasks.base import Batch, Losses, Task
from trainer.tasks.losses import COUNT, LOSS
from trainer.tasks.token_task import EXACT_MATCH, LOG_PROBS, WRITTEN, TokenTask, answer_meaning

ACCURACY, MARGIN = "preference_accuracy", "reward_margin"
METRICS = (ACCURACY, MARGIN, "chosen_reward", "rejected_reward")


class Preference(TokenTask):
    """Makes the chosen answer likelier than the rejected one, against a reference model.

    An answer's reward is `beta` times the log of its probability over that under the reference.
    Tokens are `[rows, T, 2]`, with the chosen side first, and a packed row holds several pairs.
    """

    has_user_code = False
    trivial_predictor = "no preference"

    def __init__(self, spec: PreferenceSpec, data: DataInfo) -> None:
        self.spec, self.data = spec, data
        wanted, problems = METRICS if spec.metrics == "auto" else spec.metrics, Problems()
        known = (*METRICS, *WRITTEN)
        for name in wanted:
            if name not in (LOSS, *known):
                hint = did_you_mean(name, known) if isinstance(name, str) else ""
                problems.add("task.metrics", f"Those of preferences: {', '.join(known)}.{hint}")
        for key in sorted(spec.stated().keys() - {"metrics", "label_smoothing", "final_answer"}):
            problems.add(f"task.{key}", "It has no use for preferences. Leave it out.")
        if spec.label_smoothing >= 0.5:
            reason = "It is the chance that a pair is the wrong way round, so it must be under 0.5."
            problems.add("task.label_smoothing", reason)
        problems.raise_if_any()
        self.logged_terms = [name for name in METRICS if name in wanted]
        self.metric_names = [name for name in known if name in wanted]

    def feed(self, batch: Batch) -> Inputs:
        if TARGET not in batch:
            return batch[INPUTS]
        arguments = {"tokens": _in_turns(batch[INPUTS]), "targets": _in_turns(batch[TARGET])}
        if POSITIONS in batch:
            arguments["positions"] = batch[POSITIONS].repeat_interleave(2, dim=0)
        return arguments

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        ratios = (outputs[LOG_PROBS] - outputs[REFERENCE_LOG_PROBS]).unflatten(0, (-1, 2))
        members = _members(batch)
        # Not a scatter, whose order of addition may vary.
        sums = torch.where(members[:, None], ratios[:, :, None], 0).sum(dim=3)
        chosen, rejected = (self.spec.beta * sums).unbind(dim=1)
        margins, real = chosen - rejected, members.any(dim=2)
        losses = -functional.logsigmoid(margins)
        if doubt := self.spec.label_smoothing:
            losses = (1 - doubt) * losses - doubt * functional.logsigmoid(-margins)
        # A tie is half right, so a model that has learnt nothing scores 0.5.
        found = dict(
            zip(METRICS, ((margins.sign() + 1) / 2, margins, chosen, rejected), strict=True)
        )
        each = {LOSS: losses, COUNT: torch.ones_like(losses)}
        each |= {name: found[name] for name in self.logged_terms}
        return {name: torch.where(real, values, 0).sum(dim=1) for name, values in each.items()}

    def higher_is_better(self, metric: str) -> bool | None:
        return {LOSS: False, **dict.fromkeys((ACCURACY, MARGIN, *WRITTEN), True)}.get(metric)

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        return {LOSS: math.log(2), ACCURACY: 0.5}

    def perfect_score(self, metric: str) -> float | None:
        return 1.0 if metric == ACCURACY else None

    def meaning(self, metric: str) -> str:
        if metric in (ACCURACY, *WRITTEN):
            return answer_meaning(self.spec) if metric == EXACT_MATCH else ""
        doubt = self.spec.label_smoothing if metric == LOSS else 0
        return f"dpo, beta {self.spec.beta}" + (f", label smoothing {doubt}" if doubt else "")


def _in_turns(pairs: Tensor) -> Tensor:
    """Put each row's two sides next to each other, as a row's noise is then that of both."""
    return pairs.transpose(1, 2).flatten(0, 1)


def _members(batch: Batch) -> Tensor:
    """Whether a place holds a target of a row's first, second... pair, as `[rows, pairs, T]`."""
    trained = (batch[TARGET] >= 0).any(dim=2)[:, None]
    if POSITIONS not in batch:
        return trained
    pairs = (batch[POSITIONS] == 0).cumsum(dim=1) - 1
    return trained & (
        pairs[:, None] == torch.arange(MOST_PAIRS_IN_A_ROW, device=pairs.device)[:, None]
    )


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    if data.target is None or data.target.kind != "preference":
        raise refuse("task.type", "preference needs data=chat, with chosen and rejected answers.")
    if not isinstance(spec, PreferenceSpec):
        spec = PreferenceSpec.model_construct(**spec.stated())
    return Preference(spec, data)
