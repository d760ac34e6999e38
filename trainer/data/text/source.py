"""`data.type=text`: from the config to the splits."""

from pathlib import Path

from trainer.data.dataset import Dataset, Split
from trainer.data.preprocessing import Preprocessing
from trainer.data.text import corpus, labelled
from trainer.data.text.label import NextToken
from trainer.data.text.labelled import read_inputs
from trainer.errors import refuse
from trainer.schema.data import DataSpec, TextSpec

__all__ = ["prepare", "read_examples", "read_inputs"]


def prepare(spec: TextSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    if spec.path is None:
        raise refuse("data.path", "No data is given. Set data.path=FILE.")
    if fitted and task_type not in ("auto", fitted.task_type):
        raise refuse("task.type", f"The run's task is {fitted.task_type}, and cannot change.")
    if spec.label is None:
        if task_type not in ("auto", "language_model"):
            raise refuse("data.label", f"{task_type} needs a table, and the column to predict.")
        return corpus.prepare(spec, fitted)
    if task_type == "language_model":
        raise refuse("data.label", "A language model learns from a text file, and has no label.")
    return labelled.prepare(spec, task_type, fitted)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    kind = corpus if isinstance(fitted.label, NextToken) else labelled
    split: Split = kind.read_examples(spec, path, key, fitted, notices)
    return split
