"""The recipes of a launch, and what has been edited in them since a run last saw them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import relpath
from pathlib import Path
from typing import Any

from trainer.config.layers import Layer, Stack, nested
from trainer.config.library import EXPERIMENT, Library
from trainer.config.references import resolvers_in
from trainer.config.saved import LaunchRecord
from trainer.config.values import Edit, Reference
from trainer.schema.base import Key, Role
from trainer.schema.secrets import concealed
from trainer.schema.shape import Tree, dotted, leaves, shape_at

_INFERRED = (("data", "type"), ("model", "type"))
"""They have no one default to go back to, so a run keeps its own."""


@dataclass(frozen=True)
class Recipes:
    """The files and layers of a command's recipes."""

    home: Path
    files: dict[str, str] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)

    @property
    def values(self) -> Tree:
        return Stack().push(*self.layers).tree

    def only(self, *roles: Role) -> list[Layer]:
        """The layers of the keys with these roles, which a saved run does not supply."""
        stack = Stack().push(*self.layers)
        return [
            Layer(nested(key, value), stack.origins[key])
            for key, value in leaves(stack.tree)
            if shape_at(key).role in roles
        ]

    def edits(self, launch: LaunchRecord, typed: Collection[str]) -> list[Layer]:
        """The result keys that differ from what the run last saw in its recipes.

        A key that is gone from them stays if it is among the `typed`.
        """
        if not self.layers:
            return []
        stack = Stack().push(*self.layers)
        by_origin: dict[str, Tree] = {}
        gone = [(key, Edit.RESET) for key in removed(launch.recipe_values, stack.tree, typed)]
        for key, value in [*gone, *_edited(launch.recipe_values, stack.tree, typed, ())]:
            if shape_at(key).role not in (Role.INVOCATION, Role.PLACEMENT):
                origin = stack.origins.get(key, self.layers[-1].origin)
                node = by_origin.setdefault(origin, {})
                for name in key[:-1]:
                    node = node.setdefault(name, {})
                node[key[-1]] = value
        return [Layer(values, origin) for origin, values in by_origin.items()]


def load_options(
    library: Library, group: str, names: Sequence[str], replaced: Collection[str]
) -> list[Layer]:
    """Recipes or options, in order, without what they choose from the `replaced` groups."""
    layers: list[Layer] = []
    for name in reversed(names):
        # Hydra takes a sixth of a second to import, and a command may need no file at all.
        from trainer.config.defaults_list import load_layers

        own, overridden = load_layers(library, group, name, replaced)
        layers, replaced = own + layers, {*replaced, *overridden, EXPERIMENT}
    return layers


def load_recipes(library: Library, names: Sequence[str], replaced: Collection[str]) -> Recipes:
    layers = load_options(library, EXPERIMENT, names, replaced)
    files = {name: str(library.find(EXPERIMENT, name)) for name in names}
    return Recipes(library.home, files, layers)


def remembered_recipes(
    launch: LaunchRecord, here: Library, run_dir: str, replaced: Collection[str]
) -> Recipes:
    """Load a run's recipes from where they were, or from here if the project moved."""
    if launch.home is not None:
        then = Library(Path(launch.home), here.files)
        copied = relpath(run_dir, here.home) == relpath(launch.run_dir or run_dir, then.home)
        for library in (here,) if copied else (then, here):
            expected = {
                name: library.home / Path(file).relative_to(then.home)
                if Path(file).is_relative_to(then.home)
                else Path(file)
                for name, file in launch.recipes.items()
            }
            if all(library.find(EXPERIMENT, name) == file for name, file in expected.items()):
                return load_recipes(library, list(launch.recipes), replaced)
            if then.home.exists():
                break
    return Recipes(here.home)


def removed(old: Tree, new: Tree, typed: Collection[str], at: Key = ()) -> Iterator[Key]:
    """The keys that `old` sets and `new` does not, but for the `typed` ones."""
    for name, before in old.items():
        key = (*at, name)
        if isinstance(before, dict) and isinstance(new.get(name), dict):
            yield from removed(before, new[name], typed, key)
        elif name not in new and dotted(key) not in typed and key not in _INFERRED:
            partly_typed = any(other.startswith(f"{dotted(key)}.") for other in typed)
            if isinstance(before, dict) and (partly_typed or not shape_at(key).nullable):
                yield from removed(before, {}, typed, key)
            elif not partly_typed:
                yield key


def _edited(old: Tree, new: Tree, typed: Collection[str], at: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in new.items():
        key, before = (*at, name), old.get(name, Edit.RESET)
        if isinstance(value, dict) and isinstance(before, dict):
            yield from _edited(before, value, typed, key)
        # What it refers to may have changed, and a password is known only to the recipe.
        elif before not in (value, concealed(value, key)) or (
            (_refers(value) or value != before)
            and not any(dotted(key[:end]) in typed for end in range(1, len(key) + 1))
        ):
            yield key, value


def _refers(value: Any) -> bool:
    """Whether it holds a `${KEY}`, which a saved config has only the value of."""
    if isinstance(value, dict | list):
        return any(map(_refers, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Reference) and "" in resolvers_in(value)
