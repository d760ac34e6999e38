"""How a launch differs from the saved run."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.config.saved import SavedRun, environment_digests, written
from trainer.plugins import MAIN
from trainer.schema.base import Key, Role
from trainer.schema.custom import TARGET
from trainer.schema.run import RunSpec
from trainer.schema.secrets import concealed
from trainer.schema.shape import dotted, shape_at, value_at


@dataclass(frozen=True)
class Change:
    """A key that differs from the saved run. Its values hold nothing from the environment."""

    key: str
    old: Any
    new: Any
    role: Role


def _moved_to_a_module(old: Any, new: Any) -> bool:
    """Whether the code of a script or a notebook is now named in a module, for the command."""
    return isinstance(new, str) and old == f"{MAIN}.{new.rpartition('.')[2]}"


def find_changes(saved: SavedRun, spec: RunSpec, unresolved: Mapping[Key, str]) -> list[Change]:
    """List the keys in which `spec` differs from the saved run."""
    before, now = saved.spec.model_dump(mode="json"), spec.model_dump(mode="json")
    keys = list(_differing(concealed(before), concealed(now), ()))
    for name, digest in environment_digests(now, unresolved).items():
        key = tuple(name.split("."))
        if name in saved.launch.digests and saved.launch.digests[name] != digest:
            keys.append(key)
    changes = []
    for key in dict.fromkeys(keys):
        shape = shape_at(key, now)
        role = shape.role or Role.SHAPING
        old, new = value_at(before, key), value_at(now, key)
        if role is Role.INVOCATION or (role is Role.PLACEMENT and new == "auto"):
            continue
        if (key, old, new) == (("sink", "fast_kernels"), "auto", False):
            continue  # a run that began without the key goes on as it was
        if role is Role.FIXED and shape.path and _moved_along(old, new, saved, spec):
            continue
        if key[-1] in ("target", TARGET) and _moved_to_a_module(old, new):
            continue
        spellings = written(old, saved.unresolved, key), written(new, unresolved, key)
        changes.append(Change(dotted(key), *spellings, role))
    return changes


def _moved_along(old: Any, new: Any, saved: SavedRun, spec: RunSpec) -> bool:
    """Whether two paths name the same place, each as seen from its run directory."""
    if not all(isinstance(path, str) for path in (old, new, saved.launch.run_dir, spec.run_dir)):
        return False
    return os.path.relpath(old, saved.launch.run_dir) == os.path.relpath(new, spec.run_dir)


def _differing(old: Any, new: Any, key: Key) -> Iterator[Key]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield key
        return
    for name in old | new:
        # Keys that only one type has come and go with the type.
        if (name in old and name in new) or not shape_at(key).nodes:
            yield from _differing(old.get(name), new.get(name), (*key, name))
