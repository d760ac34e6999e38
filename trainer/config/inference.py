"""Inferring the types of `data` and `model`, where a new run's config does not name them."""

from pathlib import Path
from typing import Any

from trainer.config.data_clues import LazyClues
from trainer.config.layers import Stack
from trainer.config.references import resolve
from trainer.config.source_run import take_model_of_source
from trainer.schema.base import DataClues, Suitability
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import ROOT, Shape, Tree


def name_types(stack: Stack, home: Path) -> None:
    """Set `data.type` and `model.type` where they are unset, by each type's `suitability`."""
    clues = LazyClues(resolve(stack.tree).tree, home)
    data_type = str(_name_type(stack, "data", clues))
    if isinstance(task := stack.tree.get("task"), dict):
        if data_type == "text_pairs":
            task.setdefault("type", "similarity")
        if "beta" in task:
            task.setdefault("type", "preference")
        if "background" in task:
            task.setdefault("type", "segmentation")
    take_model_of_source(stack, home)
    # To a model, conversations are text.
    clues.type = "text" if data_type == "chat" else data_type
    _name_type(stack, "model", clues)


def _name_type(stack: Stack, group: str, clues: DataClues) -> Any:
    """Take the most suitable type that has all the node's keys, or else the most suitable."""
    node, shape = stack.tree.setdefault(group, {}), ROOT.child(group)
    if not isinstance(node, dict):
        return None
    if "type" in node:
        return node["type"]
    suits = {name: kind.suitability(clues) for name, kind in shape.types.items() if name != CUSTOM}
    ranked = sorted((n for n in suits if suits[n] > Suitability.NONE), key=lambda n: -suits[n])
    # A key that no type has is a typo, and says nothing.
    stated = {key: value for key, value in node.items() if key in shape.names}
    fitting = (
        name
        for name in ranked
        if suits[name] > Suitability.BEST or _fits(stated, shape.narrowed({"type": name}))
    )
    return node.setdefault("type", next(fitting, ranked[0]))


def _fits(node: Tree, shape: Shape) -> bool:
    # `layers` is a number for one type, and a list for another.
    return all(
        key in shape.names and (shape.child(key).item or not isinstance(value, list))
        for key, value in node.items()
    )
