"""Inferring the types of `data` and `model`, where a new run's config does not name them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config.layers import Stack
from trainer.config.paths import anchored
from trainer.config.references import resolve
from trainer.schema.base import DataClues, Suitability
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import ROOT, Shape, Tree


def name_types(stack: Stack, home: Path) -> None:
    """Set `data.type` and `model.type` where they are unset, by each type's `suitability`."""
    data = resolve(stack.tree).tree.get("data")
    clues = _clues(data if isinstance(data, dict) else {}, home)
    data_type = _name_type(stack, "data", clues)
    _name_type(stack, "model", replace(clues, type=str(data_type)))


def _clues(data: Tree, home: Path) -> DataClues:
    clues = DataClues(labelled="label" in data)
    if not isinstance(data.get("path"), str) or not data["path"]:
        return clues
    path = Path(anchored(data["path"], home))
    clues = replace(clues, name=re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower()))
    if not _is_folder(path):
        return clues
    if any(path.glob("*.npy")):
        return replace(clues, folder="arrays")
    from trainer.data.formats.tables.parts import holds_only_tables  # slow to import

    return replace(clues, folder="tables" if holds_only_tables(path) else "other")


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _name_type(stack: Stack, group: str, clues: DataClues) -> Any:
    """Take the most suitable type that has all the node's keys, or else the most suitable."""
    node, shape = stack.tree.setdefault(group, {}), ROOT.child(group)
    if not isinstance(node, dict):
        return None
    suits = {name: kind.suitability(clues) for name, kind in shape.types.items() if name != CUSTOM}
    ranked = sorted((n for n in suits if suits[n] > Suitability.NONE), key=lambda n: -suits[n])
    # A key that no type has is a typo, and says nothing.
    stated = {key: value for key, value in node.items() if key in shape.names}
    fitting = (name for name in ranked if _fits(stated, shape.narrowed({"type": name})))
    return node.setdefault("type", next(fitting, ranked[0]))


def _fits(node: Tree, shape: Shape) -> bool:
    # `layers` is a number for one type, and a list for another.
    return all(
        key in shape.names and (shape.child(key).item or not isinstance(value, list))
        for key, value in node.items()
    )
