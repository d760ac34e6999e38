"""The data of a run, with what its model makes of it."""

from dataclasses import replace

from trainer.build.trained import signature_of, task_for
from trainer.data import Dataset, Preprocessing, prepare
from trainer.models import design_model
from trainer.spec.run import RunSpec
from trainer.spec.task import TaskSpec


def dataset_for(spec: RunSpec, fitted: Preprocessing | None) -> Dataset:
    dataset = prepare(spec.data, spec.task.type, fitted)
    if fitted:
        return dataset
    fitted = dataset.preprocessing
    task = task_for(spec.model_copy(update={"task": TaskSpec()}), fitted)
    blueprint = design_model(spec.model, signature_of(fitted, task))
    return replace(dataset, preprocessing=fitted.model_copy(update={"blueprint": blueprint}))
