"""Recipes and group options as layers, in the order that Hydra gives their `defaults` lists.

This is the only module that uses `hydra._internal`.
"""

import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.layers import COMMAND_LINE, Layer, nested
from trainer.config.library import EXPERIMENT, GROUPS, PRIMARY, Library, builtin_option
from trainer.config.values import interpret
from trainer.config.yaml_file import parse_yaml
from trainer.errors import refuse
from trainer.schema.shape import ROOT, Tree

MAX_LOADS = 200
"""Hydra does not notice a recipe that inherits from itself; this does."""

_ROOT = "_train_"
_PACKAGE_HEADER = re.compile(r"^#[ \t]*@package[ \t]+(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class _File:
    label: str
    package: str | None
    defaults: Any
    body: Tree


def load_layers(
    library: Library, group: str, name: str, replaced: Collection[str]
) -> tuple[list[Layer], set[str]]:
    """Load a recipe or an option after all that it inherits. Also returns the overridden groups.

    What it chooses from the `replaced` groups is left out.
    """
    if library.find(group, name) is None and builtin_option(group, name) is None:
        raise library.no_such(group, name, COMMAND_LINE)
    repository = _Repository(library, group, name, replaced)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = create_defaults_list(
                repository, _ROOT, [], prepend_hydra=False, skip_missing=False
            )
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        detail = str(error).strip().split("\n\n")[0] or "An entry cannot be read."
        raise refuse(repository.latest, f"Its `defaults` list is wrong. {detail}") from None
    layers = []
    for path, package in _in_order(result):
        file = repository.files[path]
        values = nested(tuple(filter(None, package.split("."))), file.body)
        layers.append(Layer(interpret(values, ROOT), file.label))
    return layers, set(result.overrides.override_choices)


def _in_order(result: DefaultsList) -> list[tuple[str, str]]:
    """Order the files so that each option comes just before the recipe that chose it.

    Hydra puts a group before all recipes, where the body of a parent recipe would undo a child's
    `override`.
    """
    entries = [(entry.config_path or "", entry.package or "") for entry in result.defaults]
    for group, metadata in result.overrides.override_metadata.items():
        chosen = [entry for entry in entries if entry[0].startswith(f"{group}/")]
        rest = [entry for entry in entries if entry not in chosen]
        paths = [path for path, _ in rest]
        if metadata.containing_config_path in paths:
            place = paths.index(metadata.containing_config_path)
            entries = rest[:place] + chosen + rest[place:]
    return [entry for entry in entries if entry[0] != _ROOT]


class _Repository(ConfigRepository):
    """Shows Hydra the `defaults` of each file, and keeps the bodies as they were spelled."""

    def __init__(self, library: Library, group: str, name: str, replaced: Collection[str]) -> None:
        self.sources = []
        self.library = library
        self.latest = COMMAND_LINE
        self.loads = 0
        # A recipe may be given as a path, which Hydra would take for nested groups.
        alias = Path(name).stem + "_" if "/" in name else name
        self.names = {f"{group}/{alias}": name}
        self.files: dict[str, _File] = {}
        entry: Any = {group: alias}
        listed = {group}
        if name == PRIMARY:
            entry, group = Path(PRIMARY).stem, ""
            defaults = self._read(entry).defaults
            keys = (key for item in defaults if isinstance(item, dict) for key in item)
            listed = {key.removeprefix("optional ").lstrip("/") for key in keys}
        # An empty choice in each group gives a recipe's `override /schedule: ...` its target.
        empty = [{other: None} for other in GROUPS if other not in listed]
        # The outermost override wins.
        unused = [
            {f"override {other}": None}
            for other in replaced
            if other != group and (other in GROUPS or other in listed)
        ]
        self.files[_ROOT] = _File(COMMAND_LINE, None, [*empty, entry, "_self_", *unused], {})

    def group_exists(self, config_path: str) -> bool:
        return config_path == EXPERIMENT or config_path in GROUPS

    def config_exists(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        return config_path in self.files or bool(
            self.library.find(group, name) or builtin_option(group, name)
        )

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path.endswith("/None"):
            return None  # Hydra looks even an empty choice up.
        self.loads += 1
        if self.loads > MAX_LOADS:
            raise refuse(self.latest, "Its `defaults` go round in a circle, or are too many.")
        if config_path not in self.files:
            self.files[config_path] = self._read(config_path)
        file = self.files[config_path]
        if file.defaults:
            self.latest = file.label
        config = OmegaConf.create({"defaults": file.defaults})
        entries = self._extract_defaults_list(config_path, config)
        return ConfigResult(
            provider="train",
            path=file.label,
            config=config,
            header={"package": file.package},
            defaults_list=self._create_defaults_list(config_path, entries),
        )

    def _read(self, config_path: str) -> _File:
        group, _, name = config_path.partition("/")
        if not name:
            group, name = "", group
        path = self.library.find(group, self.names.get(config_path, name))
        if path is None:
            if values := builtin_option(group, name):
                return _File(f"option {group}={name}", None, [], values)
            raise self.library.no_such(group, name, self.latest)
        label = self.library.label(path)
        text = self.library.files[path] or ""
        body = parse_yaml(text, label)
        header = _PACKAGE_HEADER.search(text)
        package = "_global_" if group == EXPERIMENT else header[1] if header else None
        return _File(label, package, _plain(body.pop("defaults", None) or []), body)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value in ("null", "~", "") else str(value)
