"""What a config and a glance at its files say of the data, before that is read."""

import builtins
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from trainer.config.paths import anchored
from trainer.schema.base import Spec
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import ROOT, Tree, value_at


class LazyClues:
    """The `DataClues` of a resolved config.

    Looking into a file takes slow imports, so each such clue waits until a type asks for it.
    """

    def __init__(self, tree: Tree, home: Path) -> None:
        self._data = data = tree["data"] if isinstance(tree.get("data"), dict) else {}
        self._model = model = tree["model"] if isinstance(tree.get("model"), dict) else {}
        mix = data.get("mix")
        first = mix[min(mix)] if isinstance(mix, dict) and mix else None
        self._path = _anchored(data.get("path"), home)
        self._source = self._path or _anchored(value_at(first, ("path",)), home)
        """The data, or the first source of a mix."""
        name = self._source.name.lower() if self._source else ""
        self.name = re.sub(r"\.(gz|bz2|xz|zst)$", "", name)
        self.keys = frozenset(data).intersection(ROOT.child("data").names)
        self.labelled = "label" in data
        self.task: str = value_at(tree, ("task", "type")) or "auto"
        self.model: str | None = model.get("type")
        self.type: str | None = None

    def has_key_only_of(self, kind: builtins.type[Spec]) -> bool:
        others = (each.model_fields for each in ROOT.child("data").nodes if each is not kind)
        return bool(self.keys.intersection(kind.model_fields).difference(*others))

    @cached_property
    def folder(self) -> Literal["arrays", "tables", "other"] | None:
        if self._source is None or not os.path.isdir(self._source):  # noqa: PTH112
            return None
        if any(self._source.glob("*.npy")):
            return "arrays"
        from trainer.data.formats.tables.parts import holds_only_tables

        return "tables" if holds_only_tables(self._source) else "other"

    @cached_property
    def columns(self) -> frozenset[str]:
        # A task of the user's own may take any table.
        is_open = self.task not in ("from_model", CUSTOM) and not self.labelled
        return self._all_columns() if is_open else frozenset()

    @cached_property
    def conversations(self) -> bool:
        if not self.columns or "text" in self.keys:
            return False
        from trainer.data.formats.chat_columns import names_chats

        return names_chats(self.columns)

    @cached_property
    def text_pairs(self) -> bool:
        # With a label it would be a table, which a pretrained model cannot take.
        is_pretrained = self._model.get("name") or self.model == "huggingface"
        if not (is_pretrained and "tokenizer" not in self.keys if self.labelled else self.columns):
            return False
        from trainer.data.formats.pair_columns import is_score, names_text_pairs

        if self.labelled:
            return is_score(str(self._data["label"])) and names_text_pairs(self._all_columns())
        return names_text_pairs(self.columns)

    @cached_property
    def tagged_words(self) -> bool:
        label = self._data.get("label")
        if self._path is None or not isinstance(label, str | None) or self._is_for_table_model:
            return False
        from trainer.data.formats.tables.tagged import holds_tagged_words

        return holds_tagged_words(self._path, label)

    @cached_property
    def masks(self) -> bool:
        if self.task != "auto":
            return self.task == "segmentation"
        image, label = self._data.get("image"), self._data.get("label")
        if self._path is None or not all(isinstance(each, str | None) for each in (image, label)):
            return False
        if self._data.get("layout", "auto") != "auto" or self._is_for_table_model:
            return False
        from trainer.data.formats.pictures.mask_pairs import holds_masks

        return holds_masks(self._path, image, label)

    @property
    def _is_for_table_model(self) -> bool:
        """Whether it is a labelled file, for a model that can learn neither tags nor masks."""
        is_dense = self.model in ("mlp", "tabular") or "hidden" in self._model
        return is_dense and self.labelled and os.path.isfile(self._path or "")  # noqa: PTH113

    def _all_columns(self) -> frozenset[str]:
        if self._source is None:
            return frozenset()
        from trainer.data.formats.tables.glimpse import likely_columns

        return likely_columns(self._source)


def _anchored(path: Any, home: Path) -> Path | None:
    return Path(anchored(path, home)) if isinstance(path, str) and path else None
