"""The default model for tables: embedded columns, then an ensemble that shares its layers."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import nn

from trainer.models.axes import Axes
from trainer.models.tabular.columns import EMBEDDING, Columns, kinds_of
from trainer.models.tabular.defaults import advise, design, table_of
from trainer.models.tabular.ensemble import Ensemble
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import Signature

__all__ = ["advise", "build", "column_axes", "design"]


def build(spec: TabularSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    columns = Columns(
        table_of(signature),
        frequencies=blueprint["frequencies"],
        word_width=blueprint["width"],
        word_dropout=spec.word_dropout,
    )
    ensemble = Ensemble(
        columns.width,
        signature.outputs,
        signature.task,
        members=blueprint["members"],
        width=blueprint["width"],
        depth=blueprint["depth"],
        dropout=blueprint["dropout"],
    )
    return nn.Sequential(OrderedDict(columns=columns, ensemble=ensemble))


def column_axes(signature: Signature, blueprint: dict[str, Any], names: list[Hashable]) -> Axes:
    """Where each input lies in the weights, as `Columns` groups the inputs by their kind."""
    kinds = kinds_of(table_of(signature))
    plain, numbers, words = (
        [name for name, kind in zip(names, kinds, strict=True) if kind == wanted]
        for wanted in ("plain", "number", "words")
    )
    embedding = range(EMBEDDING if blueprint["frequencies"] else 1)
    joined: list[Hashable] = [
        *plain,
        *((name, at) for name in numbers for at in embedding),
        *range(blueprint["width"] if words else 0),
    ]
    return {
        ("columns.numbers.gates", 0): numbers,
        ("columns.numbers.mixtures", 0): numbers,
        ("columns.words.1.weight", 1): words,
        ("ensemble.scales", 1): joined,
        ("ensemble.layers.0.weight", 1): joined,
    }
