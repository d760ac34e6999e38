"""`task=from_model`: the model returns its own loss."""

from collections.abc import Mapping

from torch import Tensor

from trainer.runtime.calling import Forward, Outputs
from trainer.schema.task.own import FromModelSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Batch, Losses, Task, batch_size
from trainer.tasks.losses import COUNT, LOSS, LossShapeError
from trainer.tasks.wiring import takes_label


class FromModel(Task):
    """Takes the loss from the outputs, and logs a mapping's other entries of one number.

    An entry with a number for each example is a sum over that example's `count`, which is 1 unless
    there is such an entry. A single number is a mean over all that the batch counts.
    """

    loss_key = "model"
    model_sees_label = True

    def losses(self, outputs: Outputs, batch: Batch) -> Losses:
        entries = outputs if isinstance(outputs, Mapping) else {LOSS: outputs}
        if isinstance(loss := entries.get(LOSS), Tensor):  # others may have been through `item()`
            numbers = {n: v for n, v in entries.items() if isinstance(v, int | float)}
            entries = {**entries, **{n: loss.new_full((), v) for n, v in numbers.items()}}
        entries = {
            name: value
            for name, value in entries.items()
            if name in (LOSS, COUNT) or (isinstance(value, Tensor) and value.ndim < 2)
        }
        means = [n for n, value in entries.items() if isinstance(value, Tensor) and not value.ndim]
        if not means:
            return entries
        if self.data.weight:
            raise LossShapeError(
                f"Its {means[0]} is one number for the batch, so data.weight cannot weigh the "
                "examples in it. Return a number for each example."
            )
        self.averages, size = True, batch_size(batch)
        if COUNT in means:
            entries[COUNT] = (entries[COUNT] / size).expand(size)
        counts = entries.get(COUNT, 1)
        return entries | {n: entries[n].expand(size) * counts for n in means if n != COUNT}

    def answer(self, model: Forward, batch: Batch) -> Answers:
        def named(*args: Tensor, **kwargs: Tensor) -> Outputs:
            outputs = model(*args, **kwargs)
            # A model that never gets a label returns the same as in training.
            is_loss = isinstance(outputs, Tensor) and outputs.ndim < 2 and not takes_label(self)
            return {LOSS: outputs} if is_loss else outputs

        return super().answer(named, batch)


def build(spec: FromModelSpec, data: DataInfo) -> Task:
    return FromModel()
