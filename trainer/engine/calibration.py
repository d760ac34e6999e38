"""Fits a bag's calibration before each evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.engine.learner import Learner
from trainer.models.fitted import Fitted, FoldedExamples


@dataclass
class Calibration:
    """It follows from the weights alone, so all ranks find the same, and no step depends on it."""

    learner: Learner
    model: Fitted
    examples: FoldedExamples
    _found: dict[str, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def calibrated(self) -> Mapping[str, Tensor]:
        """The delivered weights with a new calibration. The state stays as it is."""
        learner = self.learner
        forward = learner.forward_with(learner.delivered)
        self._found = self.model.calibration(forward, self.examples, learner.device)
        return {**learner.delivered, **self._found}

    def keep(self) -> None:
        """Put the last calibration into the state."""
        for tensors in filter(None, (self.learner.current, self.learner.average)):
            for name, value in self._found.items():
                tensors[name].copy_(value)
