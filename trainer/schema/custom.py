"""Nodes that name the user's code with `_target_`, and the list of all code that a spec names."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field

from trainer.schema.base import Key, Role, Spec, walk

TARGET = "_target_"
ARGS = "_args_"
PARTIAL = "_partial_"
RECURSIVE = "_recursive_"
CONVERT = "_convert_"
CUSTOM = "custom"

_RESERVED = {
    "model": ("freeze", "init_from"),
    "data": ("valid", "test", "split_seed"),
    "optimizer": ("lr", "clip_norm", "groups"),
    "task.metrics": ("name", "probabilities"),
}
"""The keys that each `_target_` node has had from its first release. Never add to them."""

NO_IMPORT_PATH = "Expected an import path, such as my_package.models.Net."


def is_import_path(value: Any) -> bool:
    return isinstance(value, str) and "." in value and all(map(str.isidentifier, value.split(".")))


def _import_path(text: str) -> str:
    if not is_import_path(text):
        raise ValueError(NO_IMPORT_PATH)
    return text


ImportPath = Annotated[str, AfterValidator(_import_path)]


class TargetSpec(Spec):
    """A class or function of yours. `{_target_: PATH, size: 3}` is short for the two keys below.

    Arguments may be `_target_`s too. `_partial_`, `_args_` and `_recursive_` work as in Hydra.
    """

    target: ImportPath
    """The import path of a class, or of a function that returns an instance."""

    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments, which are checked against its signature."""

    def import_paths(self) -> dict[Key, str]:
        paths: dict[Key, str] = {(TARGET,): self.target}
        # Also under `_recursive_: false`, where the class may import them itself.
        for key, path in nested_targets(self.args):
            paths[("args", *key) if key[0] in type(self).model_fields else key] = path
        return paths


class CustomSpec(TargetSpec):
    """A `_target_` that takes the place of a built-in type, and so shapes the saved state."""

    type: Annotated[Literal["custom"], Role.FIXED] = "custom"

    target: Annotated[ImportPath, Role.FIXED]
    """The import path of a class, or of a function that returns an instance."""

    args: Annotated[dict[str, Any], Role.FIXED] = Field(default_factory=dict)
    """Its keyword arguments, which are checked against its signature."""


def shared_keys(key: Key, node: type[TargetSpec] | None) -> list[str]:
    """The keys of the `_target_` node at `key` that go to its class, if that takes them.

    They are all that the node has gained since its first release, so a new key takes no argument
    away from a class. `_KEY_` always means the node's own, and `args.KEY` the class's.
    """
    reserved = _RESERVED.get(".".join(name for name in key if not name.isdecimal()), ())
    names = node.model_fields if node else ()
    return [name for name in names if name not in (*CustomSpec.model_fields, *reserved)]


def nested_targets(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """Each `_target_` in plain mappings and lists, with its key."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if name == TARGET:
                yield (*key, TARGET), str(item)
            else:
                yield from nested_targets(item, (*key, str(name)))


class CodeTarget(NamedTuple):
    """One import path in a config."""

    node: Key
    """The node that it belongs to."""
    key: Key
    """Its key, as the user would type it."""
    path: str


def code_targets(spec: Spec) -> list[CodeTarget]:
    """All the code that a spec names: `_target_`s, those in their arguments, and functions."""
    found = []
    for at, node in walk(spec):
        typed = at[:1] + at[2:] if at[:2] == ("callbacks", CUSTOM) else at
        found += [CodeTarget(at, (*typed, *key), path) for key, path in node.import_paths().items()]
    return found
