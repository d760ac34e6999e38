"""Where recipes and group options are found: the user's folders first, then the shipped ones."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from trainer.config.flags import Flags
from trainer.config.paths import anchored, displayed, exists, neighbour_hint
from trainer.config.yaml_file import read_text
from trainer.errors import InputError, nearest, refuse
from trainer.plugins import SHIPPED
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import ROOT, Tree

EXPERIMENT = "experiment"
PRIMARY = "config"
"""The usual name of Hydra's primary config: the user's own defaults, below every recipe."""
CONF = "conf"
SUFFIXES = (".yaml", ".yml")
_GROUP_NAME = re.compile(r"[\w-]+(/[\w-]+)*")
GROUPS = [name for name in ROOT.names if ROOT.child(name).nodes]
HYDRA_GROUPS = tuple(
    f"hydra/{name}"
    for name in ("sweeper", "sweeper/sampler", "launcher", "job_logging", "hydra_logging")
)
"""Any name is an option of these, and becomes their `type`."""

Files = dict[Path, str | None]
"""The text of each config file that was read, and None for each that was looked for in vain."""


def builtin_options(group: str) -> dict[str, Tree]:
    """The options that need no file: one names each type, and one turns each callback on."""
    shape = ROOT.child(group)
    if shape.is_switch_map:
        return {name: {name: {}} for name in shape.switches}
    return {name: {"type": name} for name in shape.types}


def builtin_option(group: str, name: str) -> Tree | None:
    """The values of one, which may be named like a file. A file of that name comes first."""
    name = name.removesuffix(".yaml")
    return {"type": name} if group in HYDRA_GROUPS else builtin_options(group).get(name)


def is_builtin(group: str) -> bool:
    """Whether the group exists without a folder of the user's, and holds no recipes."""
    return group in GROUPS or group in HYDRA_GROUPS


@dataclass(frozen=True)
class Library:
    """Finds and reads config files."""

    home: Path
    """Where the command is typed."""
    files: Files = field(default_factory=dict)
    """Each file is read once, so that an edit cannot change a command that has begun."""
    roots: tuple[str, ...] = (CONF,)
    """The user's folders of configs, as seen from `home`."""

    @classmethod
    def of(cls, home: Path, flags: Flags, files: Files | None = None) -> Self:
        """The library that a command's flags name. A folder that is not there is refused."""
        given = {"--config-path": flags.config_path, "--config-dir": flags.config_dir}
        for flag, name in given.items():
            if name is not None and not os.path.isdir(folder := anchored(name, home)):  # noqa: PTH112
                raise refuse(f"{flag}={name}", f"There is no such folder.{neighbour_hint(folder)}")
        roots = flags.config_path or CONF, *filter(None, [flags.config_dir])
        return cls(home, {} if files is None else files, roots)

    def folders(self, group: str) -> list[Path]:
        own = [Path(anchored(root, self.home), group) for root in self.roots]
        if group == EXPERIMENT:
            return list(dict.fromkeys([self.home / "recipes", *own, SHIPPED / "recipes"]))
        return list(dict.fromkeys([*own, SHIPPED / CONF / group]))

    def is_group(self, key: str) -> bool:
        """Whether `NAME` or `NAME@PACKAGE` is built in, or a folder of the user's options."""
        group = key.partition("@")[0]
        if group == EXPERIMENT or is_builtin(group):
            return True
        is_name = _GROUP_NAME.fullmatch(group) and group not in ROOT.names
        return bool(is_name) and any(map(os.path.isdir, self.folders(group)))

    def groups(self) -> list[str]:
        """The built-in groups, and then the user's own."""
        own = (
            file.parent.relative_to(root).as_posix()
            for root in self.folders("")
            for suffix in SUFFIXES
            for file in root.glob(f"*/**/*{suffix}")
        )
        found = [*GROUPS, *sorted(filter(self.is_group, own))]
        return [name for name in dict.fromkeys(found) if name.partition("/")[0] != EXPERIMENT]

    def is_own(self, group: str, name: str) -> bool:
        """Whether an option is a file of the user's."""
        file = self.find(group, name)
        return file is not None and (
            self.home == SHIPPED or not file.is_relative_to(SHIPPED / CONF)
        )

    def find(self, group: str, name: str) -> Path | None:
        is_file_name = name.lower().endswith(SUFFIXES)
        names = [name] if is_file_name else [name + suffix for suffix in SUFFIXES]
        files = [folder / name for folder in self.folders(group) for name in names]
        if group == EXPERIMENT and is_file_name:
            files.insert(0, Path(anchored(name, self.home)))
        return next(filter(self.holds, files), None)

    def holds(self, file: Path) -> bool:
        if file not in self.files:
            self.files[file] = read_text(file, self.label(file)) if exists(file) else None
        return self.files[file] is not None

    def options(self, group: str) -> list[str]:
        """The names of a group's options, or of the recipes."""
        return sorted({*self.option_files(group), *builtin_options(group)} - {CUSTOM})

    def option_files(self, group: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder in self.folders(group):
            for suffix in SUFFIXES:
                for file in folder.glob(f"[!.]*{suffix}"):
                    found.setdefault(file.stem, file)
        return dict(sorted(found.items()))

    def label(self, file: Path) -> str:
        """How messages name a file."""
        for folder in ("conf", "recipes"):
            if self.home != SHIPPED and file.is_relative_to(SHIPPED / folder):
                return f"shipped {file.relative_to(SHIPPED)}"
        return displayed(str(file), self.home)

    def no_such(self, group: str, name: str, origin: str) -> InputError:
        """The error for an option or a recipe that does not exist."""
        options = self.options(group)
        kind = "recipe" if group == EXPERIMENT else "option" if group else "config"
        key = f"+{group}" if group == EXPERIMENT else group or "--config-name"
        reason = f"There is no such {kind}."
        if near := nearest(name, options):
            reason += f" Did you mean {key}={near}?"
        elif "path" in ROOT.child(group).names and "." in name:
            reason += f" Did you mean {group}.path={name}?"
        elif ROOT.child(group).names and not ROOT.child(group).types:
            reason += f" To set a key, write {group}.KEY=VALUE."
            reason += f"\nIts keys: {', '.join(ROOT.child(group).names)}"
        if options:
            reason += f"\nThe {kind}s: {', '.join(options)}"
        return refuse(f"{key}={name} ({origin})", reason)
