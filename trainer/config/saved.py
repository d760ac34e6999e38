"""What a run directory remembers of its config: `config.yaml` and `launch.json`."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from trainer.config.library import CONF
from trainer.config.references import RESOLVERS, escaped, resolve, resolvers_in, unescaped
from trainer.config.values import MISSING_OR_ESCAPED, Reference, interpret
from trainer.config.yaml_file import parse_yaml, read_bytes, read_text
from trainer.errors import refuse
from trainer.rundir.paths import RunDir
from trainer.schema.base import Key, Role
from trainer.schema.custom import RECURSIVE, nested_targets, shared_keys
from trainer.schema.run import RunSpec
from trainer.schema.secrets import concealed
from trainer.schema.shape import ROOT, Shape, Tree, dotted, shape_at, target_nodes, value_at
from trainer.schema.validation import validate


class LaunchRecord(BaseModel):
    """`launch.json`: how the config came about, which a resume needs to know."""

    name: str | None = None
    first_version: str | None = None
    """Of the package that began the run. None before 0.2.0."""
    version: str | None = None
    """Of the package at the latest launch."""
    run_dir: str | None = None
    """Where the run was, so that files that moved with it can be found."""
    home: str | None = None
    """Where the recipes were looked up."""
    recipes: dict[str, str] = {}
    """Each recipe's name, and its file."""
    primary: str | None = None
    """The name of the primary config below them."""

    roots: tuple[str, ...] = (CONF,)
    """The user's folders of configs."""

    choices: dict[str, list[str]] = {}
    """The options that command lines chose for the `defaults` lists of these files."""

    started: float | None = None
    """When the run was first launched, which is the time that `${now:}` gives."""

    recipe_values: Tree = {}
    """The recipes as last composed. What differs now has been edited since."""
    typed: list[str] = []
    """The keys that a command line has set."""
    options: dict[str, list[Key]] | None = None
    """For each group whose option a command line chose, the keys that the option set.

    None for a run that began before 0.2.0, whose options lie over its recipes' choices.
    """
    settled: dict[str, Any] = {}
    """What each `auto` came to."""
    digests: dict[str, str] = {}
    """Of values from the environment: they are not saved, but a change must be noticed."""

    @property
    def stated(self) -> set[str]:
        """The keys that a command line has set, itself or through an option."""
        chosen = (self.options or {}).values()
        return {*self.typed, *(dotted(key) for keys in chosen for key in keys)}


@dataclass(frozen=True)
class SavedRun:
    """A run's stored config, as a tree and validated, with the record of its launches."""

    tree: Tree
    spec: RunSpec
    unresolved: dict[Key, str]
    launch: LaunchRecord
    marked: set[Key]
    """The keys of `_target_` nodes that it spells `_KEY_`. In `tree` they are plain."""


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def read_saved(run: RunDir) -> SavedRun:
    """Read and validate the config of a run. Nothing that it names is imported."""
    shown = str(run.config)
    tree = _as_data(interpret(parse_yaml(read_text(run.config, shown), shown), ROOT))
    tree = without(tree, Role.INVOCATION)
    launch, marked = _read_launch(run), _unmark_own_keys(tree)
    if launch.version is None and run.launch.exists():
        _keep_nested_targets_plain(tree)
    # A variable that is no longer set matters only if this launch needs its key.
    resolved = resolve(tree)
    validated = validate(resolved.tree)
    if validated.problems or not tree:
        lines = "".join(f"\n{p.subject}: {p.reason}" for p in validated.problems[:10])
        reason = "This is not the config of a run, or it is damaged or from a newer version."
        raise refuse(shown, reason + lines)
    return SavedRun(tree, validated.spec, resolved.unresolved, launch, marked)


def _keep_nested_targets_plain(tree: Tree) -> None:
    """Migrate a run from before 0.2.0, whose classes got a nested `_target_` as a mapping."""
    for _, node, _ in target_nodes(tree):
        if isinstance(node.get("args"), dict) and any(nested_targets(node["args"])):
            node["args"].setdefault(RECURSIVE, False)


def mark_own_keys(tree: Tree, marked: Collection[Key]) -> Tree:
    """Spell the shared keys of `_target_` nodes so that, in a recipe, no class would get them."""
    for at, node, kind in target_nodes(tree):
        for name in shared_keys(at, kind):
            if name in node and node[name] == Shape(nodes=(kind,)).child(name).dumped_default:
                del node[name]
            elif name in node and (*at, name) in marked:
                node[f"_{name}_"] = node.pop(name)
    return tree


def _unmark_own_keys(tree: Tree) -> set[Key]:
    marked = set()
    for at, node, kind in target_nodes(tree):
        for name in shared_keys(at, kind):
            if f"_{name}_" in node:
                node[name] = node.pop(f"_{name}_")
                marked.add((*at, name))
    return marked


def _read_launch(run: RunDir) -> LaunchRecord:
    if not run.launch.exists():
        return LaunchRecord()
    try:
        return LaunchRecord.model_validate_json(read_bytes(run.launch, str(run.launch)))
    except ValidationError:
        reason = "It is damaged. Delete it to go on from config.yaml alone."
        raise refuse(str(run.launch), reason) from None


def _as_data(value: Any) -> Any:
    """Read `???` as text, and likewise a `${` that is not one of our resolvers."""
    if isinstance(value, dict):
        return {name: _as_data(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_data(item) for item in value]
    if not isinstance(value, Reference):
        return value
    resolvers = set(resolvers_in(value))
    if not resolvers:
        return unescaped(str(value))
    return value if resolvers <= set(RESOLVERS) else str(value)


def without(tree: Tree, *roles: Role, at: Key = ()) -> Tree:
    """A copy without the keys of these roles."""
    return {
        name: without(value, *roles, at=(*at, name)) if type(value) is dict else value
        for name, value in tree.items()
        if shape_at((*at, name)).role not in roles
    }


def written(value: Any, unresolved: Mapping[Key, str], key: Key = ()) -> Any:
    """A dumped spec as a file spells it: references as they were given, and text as text."""
    if key in unresolved:
        return concealed(unresolved[key], key)
    if isinstance(value, dict):
        return {
            name: written(item, unresolved, (*key, name))
            for name, item in sorted(value.items(), key=lambda entry: entry[0] != "type")
            if item is not None or not _off_by_default((*key, name))
        }
    if isinstance(value, list):
        return [written(item, unresolved, (*key, str(index))) for index, item in enumerate(value)]
    if isinstance(value, str):
        value = f"\\{value}" if MISSING_OR_ESCAPED.fullmatch(value) else escaped(value)
    return concealed(value, key)


def _off_by_default(key: Key) -> bool:
    # Written out, the null would say "turned off on purpose" if the file were used as a recipe.
    shape = shape_at(key)
    return bool(shape.nodes) and shape.default is None


def environment_digests(tree: Tree, unresolved: Mapping[Key, str]) -> dict[str, str]:
    """Hash the values from the environment that shape the result. Files are known by content."""
    return {
        dotted(key): digest(value)
        for key in unresolved
        if (shape := shape_at(key, tree)).role in (Role.FIXED, Role.SHAPING) and not shape.path
        # A password shapes nothing, and its hash would confirm a guess.
        if (value := value_at(tree, key)) == concealed(value, key)
    }
