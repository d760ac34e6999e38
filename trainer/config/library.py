"""Where recipes and group options are found: the user's folders first, then the shipped ones."""

from dataclasses import dataclass, field
from pathlib import Path

from trainer.config.paths import anchored, displayed, exists
from trainer.config.yaml_file import read_text
from trainer.errors import InputError, nearest, refuse
from trainer.plugins import SHIPPED
from trainer.schema.custom import CUSTOM
from trainer.schema.shape import ROOT, Tree

EXPERIMENT = "experiment"
PRIMARY = "conf/config.yaml"
"""Hydra's primary config: the user's own defaults, below every recipe."""
SUFFIXES = (".yaml", ".yml")
GROUPS = [name for name in ROOT.names if ROOT.child(name).nodes]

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
    return builtin_options(group).get(name.removesuffix(".yaml"))


@dataclass(frozen=True)
class Library:
    """Finds and reads config files."""

    home: Path
    """Where the command is typed."""
    files: Files = field(default_factory=dict)
    """Each file is read once, so that an edit cannot change a command that has begun."""

    def folders(self, group: str) -> list[Path]:
        roots = dict.fromkeys([self.home, SHIPPED])
        if group == EXPERIMENT:
            return [root / name for root in roots for name in ("recipes", "conf/experiment")]
        return [root / "conf" / group for root in roots]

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
        kind = "recipe" if group == EXPERIMENT else "option"
        key = f"+{group}" if group == EXPERIMENT else group
        reason = f"There is no such {kind}."
        if near := nearest(name, options):
            reason += f" Did you mean {key}={near}?"
        elif "path" in ROOT.child(group).names and "." in name:
            reason += f" Did you mean {group}.path={name}?"
        elif group != EXPERIMENT and not ROOT.child(group).types:
            reason += f" To set a key, write {group}.KEY=VALUE."
            reason += f"\nIts keys: {', '.join(ROOT.child(group).names)}"
        if options:
            reason += f"\nThe {kind}s: {', '.join(options)}"
        return refuse(f"{key}={name} ({origin})", reason)
