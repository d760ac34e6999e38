"""`task=from_model`: the model returns its own loss."""

from collections.abc import Mapping

from torch import Tensor

from trainer.runtime.calling import Outputs
from trainer.schema.task import FromModelSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Batch, Losses, Task
from trainer.tasks.losses import LOSS


class FromModel(Task):
    """Outputs are the loss, or a mapping with `loss`. Its entries of one number each are logged."""

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        size = len(next(iter(batch.values())))
        entries = dict(outputs) if isinstance(outputs, Mapping) else {LOSS: outputs}
        means = {n for n, value in entries.items() if isinstance(value, Tensor) and not value.ndim}
        self.averages = self.averages or bool(means)
        entries |= {name: entries[name].expand(size) for name in means}
        return {
            name: value
            for name, value in entries.items()
            if name == LOSS or (isinstance(value, Tensor) and value.shape == (size,))
        }


def build(spec: FromModelSpec, data: DataInfo) -> Task:
    return FromModel()
