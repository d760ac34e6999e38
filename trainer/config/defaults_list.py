"""Config files as layers, in the order that Hydra gives their `defaults` lists."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import OverrideMetadata, Overrides, _create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.layers import COMMAND_LINE, Layer, nested
from trainer.config.library import EXPERIMENT, Library, builtin_option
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


@dataclass(frozen=True)
class Expansion:
    """The layers that some config files and all that they include come to."""

    layers: list[Layer]
    placed: set[str]
    """The groups whose given choice is among the layers."""
    chosen: dict[str, str | None]
    """Each group's option."""


def expand(
    library: Library,
    primary: str | None,
    choices: Mapping[str, Sequence[str]],
    appended: Collection[str],
) -> Expansion:
    """Load a primary config, with `choices` of options in the place of those that files make.

    A group of `appended` comes last if no file lists it. A group that a file overrides and none
    lists comes just before that file.
    """
    repository, first, last = _Repository(library), list[str](), list[str]()
    while True:
        before, after = ([{f"/{group}": None} for group in groups] for groups in (first, last))
        slots = [*before, *filter(None, [primary]), *after]
        entries, overrides = repository.expanded(slots, choices)
        unused = [group for group, known in overrides.override_metadata.items() if not known.used]
        added = [g for g in unused if g in appended and g not in last and choices[g]]
        # An option that is loaded apart takes the choices for its own groups along.
        added = [g for g in added if g.partition("/")[0] not in set(unused) - set(appended)]
        overridden = [g for g in unused if g not in (*choices, *first) and library.is_group(g)]
        if added:
            last += added
        elif overridden:
            first[:0] = overridden
        else:
            break
    for group in set(unused) - set(choices):
        origin = repository.files[overrides.override_metadata[group].containing_config_path or ""]
        raise refuse(origin.label, f"Its `defaults` list is wrong. Could not override '{group}'.")
    layers = []
    for path, package in _in_order(entries, overrides, first):
        file = repository.files[path]
        values = nested(tuple(filter(None, package.split("."))), file.body)
        layers.append(Layer(interpret(values, ROOT), file.label))
    chosen = {
        group: repository.names.get(f"{group}/{name}", name)
        for group, name in overrides.known_choices.items()
    }
    return Expansion(layers, set(choices) - set(unused), chosen)


def _in_order(
    defaults: list[ResultDefault], overrides: Overrides, unlisted: Sequence[str]
) -> list[tuple[str, str]]:
    """Order the files so that each `unlisted` group's option comes just before its recipe.

    Before all recipes, the body of a parent recipe would undo a child's `override`.
    """
    entries = [(entry.config_path or "", entry.package or "") for entry in defaults]
    for group in unlisted:
        chosen = [entry for entry in entries if entry[0].startswith(f"{group}/")]
        rest = [entry for entry in entries if entry not in chosen]
        paths = [path for path, _ in rest]
        if (recipe := overrides.override_metadata[group].containing_config_path) in paths:
            place = paths.index(recipe)
            entries = rest[:place] + chosen + rest[place:]
    return [entry for entry in entries if entry[0] != _ROOT]


class _Repository(ConfigRepository):
    """Shows Hydra the `defaults` of each file, and keeps the bodies as they were spelled."""

    def __init__(self, library: Library) -> None:
        self.sources = []
        self.library = library
        self.files: dict[str, _File] = {}
        self.names: dict[str, str] = {}
        """The recipes that were given as paths, which Hydra would take for nested groups."""
        self._latest = COMMAND_LINE
        self._loads = 0

    def expanded(
        self, entries: list[Any], choices: Mapping[str, Sequence[str]]
    ) -> tuple[list[ResultDefault], Overrides]:
        """Have Hydra expand a `defaults` list."""
        self.files[_ROOT] = _File(COMMAND_LINE, None, [*entries, "_self_"], {})
        self._latest, self._loads, overrides = COMMAND_LINE, 0, Overrides(self, [])
        for group, given in choices.items():
            names = [self._alias(group, name) for name in given]
            overrides.override_choices[group] = names if names[1:] else next(iter(names), None)
            overrides.override_metadata[group] = OverrideMetadata(external_override=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                return _create_defaults_list(self, _ROOT, overrides, False, False)[0], overrides
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            raise self.library.no_such(group, name, self._latest) from None
        except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
            detail = str(error).strip().split("\n\n")[0] or "An entry cannot be read."
            raise refuse(self._latest, f"Its `defaults` list is wrong. {detail}") from None

    def _alias(self, key: str, name: str) -> str:
        group = key.partition("@")[0]
        if self.library.find(group, name) is None and builtin_option(group, name) is None:
            raise self.library.no_such(group, name, COMMAND_LINE)
        if group != EXPERIMENT or "/" not in name:
            return name
        alias = Path(name).stem + "_"
        while self.names.setdefault(f"{group}/{alias}", name) != name:
            alias += "_"
        return alias

    def group_exists(self, config_path: str) -> bool:
        return self.library.is_group(config_path)

    def get_group_options(self, group_name: str, results_filter: Any = None) -> list[str]:
        return self.library.options(group_name)

    def config_exists(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path.endswith("/None"):
            return None  # Hydra looks even an empty choice up.
        self._loads += 1
        if self._loads > MAX_LOADS + 4 * len(self.files):
            raise refuse(self._latest, "Its `defaults` go round in a circle, or are too many.")
        if (file := self._file(config_path)) is None:
            return None
        if file.defaults:
            self._latest = file.label
        config = OmegaConf.create({"defaults": file.defaults})
        entries = self._extract_defaults_list(config_path, config)
        return ConfigResult(
            provider="train",
            path=file.label,
            config=config,
            header={"package": file.package},
            defaults_list=self._create_defaults_list(config_path, entries),
        )

    def _file(self, config_path: str) -> _File | None:
        if config_path not in self.files and (file := self._read(config_path)):
            self.files[config_path] = file
        return self.files.get(config_path)

    def _read(self, config_path: str) -> _File | None:
        group, _, name = config_path.partition("/") if "/" in config_path else ("", "", config_path)
        if (path := self.library.find(group, self.names.get(config_path, name))) is None:
            group, _, name = config_path.rpartition("/")
            values = builtin_option(group, name)
            return None if values is None else _File(f"option {group}={name}", None, [], values)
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
