"""The default model for tables."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any

from torch import nn

from trainer.errors import refuse
from trainer.models.axes import Axes
from trainer.models.tabular import shared_layers
from trainer.models.tabular.columns import axes_of_columns
from trainer.models.tabular.inputs import table_of
from trainer.models.tabular.model import Tabular
from trainer.models.tabular.pictures import PICTURE_WIDTH, picture_columns
from trainer.models.tabular.sizes import advise, default_folds, design
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import Signature

__all__ = ["advise", "build", "column_axes", "default_folds", "design", "earlier_design"]

EMBEDS = True
FOLDS_TOGETHER = True


def earlier_design(blueprint: dict[str, Any]) -> ModuleType | None:
    """Return `shared_layers` for a blueprint of that model, and otherwise None."""
    return shared_layers if "members" in blueprint and "blend" not in blueprint else None


def build(spec: TabularSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if spec.trees not in ("auto", 0) and not blueprint["trees"]:
        raise refuse(
            "model.trees",
            "Trees need data.fold=all, a column that is no text, and a task with its default loss "
            "other than multi. Leave it out.",
        )
    return Tabular(signature, blueprint, spec.word_dropout)


def column_axes(signature: Signature, blueprint: dict[str, Any], names: list[Hashable]) -> Axes:
    """Where each input lies in the weights, as `Columns` groups the inputs by their kind."""
    own, outputs = axes_of_columns(table := table_of(signature), blueprint, names)
    axes = {(f"columns.{name}", dimension): along for (name, dimension), along in own.items()}
    features = range(PICTURE_WIDTH)
    outputs += [(names[start], at) for start, _ in picture_columns(table) for at in features]
    return axes | {("ensemble.layers.0.weight", 2): outputs}
