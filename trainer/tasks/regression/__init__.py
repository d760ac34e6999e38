"""`task=regression`: a number, or an array of numbers, for each example."""

from trainer.errors import refuse
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.regression.plain import Regression
from trainer.tasks.regression.quantiles import QuantileRegression


def build(spec: SupervisedSpec, data: DataInfo) -> Regression:
    assert data.target is not None
    if spec.levels != tuple(data.target.quantiles):
        predicts = (
            f"the quantiles {[*data.target.quantiles]}" if data.target.quantiles else "a mean"
        )
        raise refuse("task.loss", f"This run's model predicts {predicts}. Use a new run_dir.")
    return (QuantileRegression if spec.levels else Regression)(spec, data)
