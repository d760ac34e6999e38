"""Inferring the types of `data` and `model`, where a new run's config does not name them."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config.layers import Stack
from trainer.config.paths import anchored
from trainer.config.references import resolve
from trainer.config.source_run import take_model_of_source
from trainer.schema.base import DataClues, Suitability
from trainer.schema.custom import CUSTOM
from trainer.schema.data.tagged import TaggedSpec
from trainer.schema.data.text import TextSpec
from trainer.schema.shape import ROOT, Shape, Tree, value_at


def name_types(stack: Stack, home: Path) -> None:
    """Set `data.type` and `model.type` where they are unset, by each type's `suitability`."""
    tree = resolve(stack.tree).tree
    data = tree["data"] if isinstance(tree.get("data"), dict) else {}
    # A task of the user's own may take any table.
    looks = value_at(tree, ("task", "type")) not in ("from_model", CUSTOM)
    clues = _clues(data, home, looks and not data.keys() & {"type", "label"})
    clues = replace(clues, model=value_at(tree, ("model", "type")))
    may_be_other = not _is_plain_table(tree, data, home)
    clues = replace(clues, masks=looks and may_be_other and _has_masks(tree, data, home))
    node = stack.tree.setdefault("data", {})
    if isinstance(node, dict) and "type" not in node and _is_text_pairs(tree, data, clues, home):
        node["type"] = "text_pairs"
    if isinstance(node, dict) and may_be_other and _is_tagged(tree, data, home):
        node.setdefault("type", "tagged")
    if isinstance(node, dict) and _is_chat(data, clues):
        node.setdefault("type", "chat")
    if isinstance(node, dict) and "horizon" in data:
        node.setdefault("type", "series")
    data_type = str(_name_type(stack, "data", clues))
    if data_type == "text_pairs" and isinstance(task := stack.tree.get("task"), dict):
        task.setdefault("type", "similarity")
    if isinstance(task := stack.tree.get("task"), dict) and "beta" in task:
        task.setdefault("type", "preference")
    if isinstance(task, dict) and "background" in task:
        task.setdefault("type", "segmentation")
    if clues.masks and data_type == "images":  # which take other models than any pictures do
        data_type = "masks"
    take_model_of_source(stack, home)
    # To a model, conversations are text.
    _name_type(stack, "model", replace(clues, type="text" if data_type == "chat" else data_type))


def _is_chat(data: Tree, clues: DataClues) -> bool:
    shape = ROOT.child("data")
    others = (kind.model_fields for name, kind in shape.types.items() if name != "chat")
    if data.keys() & set(shape.types["chat"].model_fields).difference(*others):
        return True
    if not clues.columns or "text" in data:
        return False
    from trainer.data.formats.chat_columns import names_chats  # slow to import

    return names_chats(clues.columns)


def _is_plain_table(tree: Tree, data: Tree, home: Path) -> bool:
    """Tell from the config alone, as looking into a file takes slow imports."""
    path, task = data.get("path"), value_at(tree, ("task", "type"))
    is_file = isinstance(path, str) and os.path.isfile(anchored(path, home))  # noqa: PTH113
    model = tree.get("model")
    of_tables = isinstance(model, dict) and (
        model.get("type") in ("mlp", "tabular") or "hidden" in model
    )
    return is_file and of_tables and "label" in data and task in (None, "auto")


def _is_tagged(tree: Tree, data: Tree, home: Path) -> bool:
    task, model = (value_at(tree, (group, "type")) for group in ("task", "model"))
    if task == "tagging" or model == "tagger" or data.keys() & {"tokens", "tag_names"}:
        return True
    path, label = data.get("path"), data.get("label")
    if "type" in data or task not in (None, "auto") or not (isinstance(path, str) and path):
        return False
    if not isinstance(label, str | None) or not data.keys() <= TaggedSpec.model_fields.keys():
        return False
    from trainer.data.formats.tables.tagged import holds_tagged_words  # slow to import

    return holds_tagged_words(Path(anchored(path, home)), label)


def _is_text_pairs(tree: Tree, data: Tree, clues: DataClues, home: Path) -> bool:
    """Go by the task, by keys that only pairs have, or by columns that nothing else could train."""
    shape, task = ROOT.child("data"), value_at(tree, ("task", "type"))
    fields = {name: set(kind.model_fields) for name, kind in shape.types.items()}
    own = fields.pop("text_pairs")
    if task == "similarity" or data.keys() & own.difference(*fields.values()):
        return True
    if task not in (None, "auto") or (data.keys() - own) & set(shape.names):
        return False
    # With a label it would be a table, which a pretrained model cannot take.
    is_pretrained = value_at(tree, ("model", "name")) or clues.model == "huggingface"
    if not (is_pretrained if "label" in data else clues.columns):
        return False
    from trainer.data.formats.pair_columns import is_score, names_text_pairs  # slow to import

    if "label" not in data:
        is_other = _is_chat(data, clues) or TextSpec.suitability(clues) == Suitability.BEST
        return names_text_pairs(clues.columns) and not is_other
    if not is_score(str(data["label"])) or "tokenizer" in data:
        return False
    return names_text_pairs(_clues(data, home, with_columns=True).columns)


def _has_masks(tree: Tree, data: Tree, home: Path) -> bool:
    if (task := value_at(tree, ("task", "type"))) not in (None, "auto"):
        return bool(task == "segmentation")
    path, image, label = (data.get(key) for key in ("path", "image", "label"))
    is_other = data.get("type", "images") != "images" or data.get("layout", "auto") != "auto"
    if is_other or not (path and all(isinstance(v, str | None) for v in (path, image, label))):
        return False
    from trainer.data.formats.pictures.mask_pairs import holds_masks  # slow to import

    return holds_masks(Path(anchored(path, home)), image, label)


def _clues(data: Tree, home: Path, with_columns: bool) -> DataClues:
    clues, mix = DataClues(labelled="label" in data), data.get("mix")
    sources = [mix[name] for name in sorted(mix)] if isinstance(mix, dict) else []
    given = data.get("path") or value_at(next(iter(sources), None), ("path",))
    if not isinstance(given, str) or not given:
        return clues
    path = Path(anchored(given, home))
    if with_columns:
        from trainer.data.formats.tables.glimpse import likely_columns  # slow to import

        clues = replace(clues, columns=likely_columns(path))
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
