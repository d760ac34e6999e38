"""Paths in a config: where they point, and what to say when nothing is there."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.errors import did_you_mean
from trainer.schema.shape import ROOT, Shape

_URL = re.compile(r"[a-zA-Z][\w+.-]*(://|::)")


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def exists(path: str | Path) -> bool:
    """Whether a path exists. A name that is too long or out of reach gives False."""
    return os.path.exists(path)  # noqa: PTH110


def anchored(text: str, home: Path) -> str:
    """Make a path absolute, as seen from `home`. A URL stays as it is."""
    if not text or is_url(text) or "\0" in text:
        return text
    # Unlike `Path.expanduser`, this leaves `~$draft.csv` alone.
    path = home / os.path.expanduser(text)  # noqa: PTH111
    # Only the file system knows where `..` leads from a symbolic link.
    if ".." not in path.parts:
        return str(path)
    if path.name == "..":
        return os.path.realpath(path)
    return str(Path(os.path.realpath(path.parent), path.name))


def map_paths(value: Any, change: Callable[[str], str], shape: Shape = ROOT) -> Any:
    """A copy of a config with `change` applied to each path in it."""
    if isinstance(value, dict):
        return {name: map_paths(item, change, shape.child(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_paths(item, change, shape.item or Shape()) for item in value]
    is_path = shape.path and isinstance(value, str) and value not in shape.choices
    return change(value) if is_path else value


def followed(text: str, old_run_dir: str, new_run_dir: str) -> str:
    """Where a file that is gone is now, if it moved along with its run directory."""
    if not Path(text).is_absolute() or exists(text):
        return text
    moved = os.path.normpath(Path(new_run_dir, os.path.relpath(text, old_run_dir)))
    return moved if exists(moved) else text


def displayed(text: str, home: Path) -> str:
    """Shorten a path below `home` to a relative one."""
    return str(Path(text).relative_to(home)) if Path(text).is_relative_to(home) else text


def neighbour_hint(text: str) -> str:
    """A sentence with the nearest name to the first part of the path that is missing."""
    path = Path(text)
    while not exists(path.parent) and path.parent != path:
        path = path.parent
    try:
        return did_you_mean(path.name, (entry.name for entry in path.parent.iterdir()))
    except OSError:
        return ""


def as_typed(path: Path) -> str:
    """Spell a path so that it can be typed in the current directory."""
    inside = path.is_relative_to(Path.cwd())
    relative = os.path.relpath(path)
    return relative if inside and not relative.startswith("~") else str(path)
