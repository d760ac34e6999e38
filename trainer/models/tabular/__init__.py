"""The default model for tables: embedded columns, then an ensemble that shares its layers."""

from collections import OrderedDict
from typing import Any

from torch import nn

from trainer.models.tabular.columns import Columns
from trainer.models.tabular.defaults import advise, design, table_of
from trainer.models.tabular.ensemble import Ensemble
from trainer.signature import Signature
from trainer.spec.model.tabular import TabularSpec

__all__ = ["advise", "build", "design"]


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
