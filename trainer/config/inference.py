"""The types of `data` and `model`, where a new run's config does not name them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.config.layers import Stack
from trainer.config.paths import anchored
from trainer.config.references import resolve
from trainer.schema.custom import CUSTOM
from trainer.schema.model.suited import can_read, suited_models
from trainer.schema.shape import ROOT, Shape

_ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")


def name_types(stack: Stack, home: Path) -> None:
    data = resolve(stack.tree).tree.get("data")
    data = data if isinstance(data, dict) else {}
    data_type = str(_name_type(stack, "data", _suited_data(data, home), ROOT.child("data").types))
    others = [name for name in ROOT.child("model").types if can_read(name, data_type)]
    _name_type(stack, "model", suited_models(data_type, labelled="label" in data), others)


def _suited_data(data: dict[str, Any], home: Path) -> list[str]:
    if not isinstance(data.get("path"), str) or not data["path"]:
        return ["table"]
    path = Path(anchored(data["path"], home))
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())
    if name.endswith(_ARRAY_SUFFIXES) or (_is_folder(path) and any(path.glob("*.npy"))):
        return ["arrays", "images"]
    if _is_folder(path):
        from trainer.data.table.parts import holds_only_tables  # slow to import

        return ["table"] if holds_only_tables(path) else ["images"]
    if name.endswith("-ubyte"):
        return ["images"]
    return ["text"] if name.endswith(".txt") and "label" not in data else ["table"]


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _name_type(stack: Stack, group: str, suited: list[str], others: Iterable[str]) -> Any:
    """The first type that has all the node's keys: a suited one, or else one of the `others`."""
    node, shape = stack.tree.setdefault(group, {}), ROOT.child(group)
    if not isinstance(node, dict):
        return None
    # A key that no type has is a typo, and says nothing.
    stated = {key: value for key, value in node.items() if key in shape.names}
    candidates = (name for name in [*suited, *others] if name != CUSTOM)
    fitting = (name for name in candidates if _fits(stated, shape.narrowed({"type": name})))
    return node.setdefault("type", next(fitting, suited[0]))


def _fits(node: dict[str, Any], shape: Shape) -> bool:
    # `layers` is a number for one type, and a list for another.
    return all(
        key in shape.names and (shape.child(key).item or not isinstance(value, list))
        for key, value in node.items()
    )
