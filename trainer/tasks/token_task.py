"""What the tasks share that train a language model."""

from collections.abc import Mapping

from trainer.runtime.calling import Inputs, Outputs
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import INPUTS, POSITIONS, TARGET
from trainer.tasks.base import Batch, Task

LOG_PROBS, SUMMED_LOG_PROBS, HITS = "log_probs", "summed_log_probs", "hits"
"""What a model that `scores_targets` returns for them. See `models/token_head.py`."""
WRITTEN = EXACT_MATCH, BLEU, CHRF = "exact_match", "bleu", "chrf"
"""The metrics of written answers, and so not of a batch. `generation/scoring.py` computes them."""


class TokenTask(Task):
    """Gives the targets to a model that scores them itself, so that no logits need to exist."""

    model_scores_targets = False
    """Whether the model has a true `scores_targets`, as the built-in language models do."""

    def feed(self, batch: Batch) -> Inputs:
        if not (self.model_scores_targets and TARGET in batch):
            return super().feed(batch)
        fields = {"tokens": INPUTS, "positions": POSITIONS, "targets": TARGET}
        return {argument: batch[name] for argument, name in fields.items() if name in batch}

    def shortened(self, batch: Batch, length: int) -> Batch:
        """Cut each text after `length` tokens, which changes nothing before them."""
        tokens = (INPUTS, POSITIONS, TARGET)
        return {name: t[:, :length] if name in tokens else t for name, t in batch.items()}

    def are_scores(self, outputs: Outputs) -> bool:
        """Whether the model has scored the targets, and has not returned logits."""
        return self.model_scores_targets and isinstance(outputs, Mapping)


def answer_meaning(spec: SupervisedSpec) -> str:
    """What `exact_match` depends on besides its name."""
    return "" if spec.final_answer == "auto" else f"final answer {spec.final_answer!r}"
