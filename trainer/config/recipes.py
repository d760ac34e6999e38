"""The recipes of a launch, and what has been edited in them since a run last saw them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os.path import relpath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.layers import COMMAND_LINE, Layer, Stack, nested
from trainer.config.library import EXPERIMENT, Library, is_builtin
from trainer.config.references import resolvers_in
from trainer.config.saved import LaunchRecord
from trainer.config.values import Edit, Reference
from trainer.schema.base import Key, Role
from trainer.schema.secrets import concealed
from trainer.schema.shape import Tree, dotted, leaves, shape_at

if TYPE_CHECKING:
    from trainer.config.defaults_list import Expansion

_INFERRED = (("data", "type"), ("model", "type"))
"""They have no one default to go back to, so a run keeps its own."""

Choices = Mapping[str, Sequence[str]]
"""By group, the options that take the place of a file's choice. With none, it is left out."""


@dataclass(frozen=True)
class Recipes:
    """The files and layers of a command's primary config and recipes."""

    library: Library
    primary: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    choices: Choices = field(default_factory=dict)
    """The options that command lines chose, and that are among the layers."""
    chosen: Mapping[str, str | None] = field(default_factory=dict)
    """Each group's option, whoever chose it."""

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
    library: Library, group: str, names: Sequence[str], choices: Choices
) -> list[Layer]:
    """Some options of one group, with `choices` in the place of what they choose from others."""
    inner = [other for other in choices if other.startswith(f"{group}/") and not is_builtin(other)]
    others = {other: choices[other] if other in inner else [] for other in choices}
    return _expand(library, None, others | {group: names}, [group, *inner]).layers if names else []


def load_recipes(
    library: Library, primary: str | None, names: Sequence[str], choices: Choices
) -> Recipes:
    """Load a primary config and recipes, with the chosen options that find a place among them.

    An option of the user's own groups always does. Any other needs a `defaults` list that has it.
    """
    if primary and library.find("", primary) is None:
        raise library.no_such("", primary, COMMAND_LINE)
    wanted = {**choices, EXPERIMENT: names} if names else choices
    appended = [group for group in wanted if not is_builtin(group)]
    if not (primary or appended):
        return Recipes(library)
    # Recipes come before the options that are added to them.
    found = _expand(library, primary, dict(sorted(wanted.items(), key=_is_option)), appended)
    files = {name: str(library.find(EXPERIMENT, name)) for name in names}
    placed = {group: list(choices[group]) for group in choices if group in found.placed}
    return Recipes(library, primary, files, found.layers, placed, found.chosen)


def _is_option(choice: tuple[str, Sequence[str]]) -> bool:
    return choice[0] != EXPERIMENT


def _expand(
    library: Library, primary: str | None, choices: Choices, appended: Collection[str]
) -> "Expansion":
    # Hydra takes a sixth of a second to import, and a command may need no file at all.
    from trainer.config.defaults_list import expand

    return expand(library, primary, choices, appended)


def remembered_recipes(
    launch: LaunchRecord, here: Library, run_dir: str, choices: Choices
) -> Recipes:
    """Load a run's config files from where they were, or from here if the project moved."""
    if launch.home is not None:
        then = Library(Path(launch.home), here.files, launch.roots)
        moved = replace(here, roots=launch.roots)
        copied = relpath(run_dir, here.home) == relpath(launch.run_dir or run_dir, then.home)
        for library in (moved,) if copied else (then, moved):
            if _has_files_of(launch, library, then.home):
                return load_recipes(library, launch.primary, list(launch.recipes), choices)
            if then.home.exists():
                break
    return load_recipes(
        here, None, [], {g: n for g, n in choices.items() if g not in launch.choices}
    )


def _has_files_of(launch: LaunchRecord, library: Library, old_home: Path) -> bool:
    def expected(file: Path) -> Path:
        return library.home / file.relative_to(old_home) if file.is_relative_to(old_home) else file

    options = [(key.partition("@")[0], n) for key, names in launch.choices.items() for n in names]
    options += [("", launch.primary)] if launch.primary else []
    return all(library.find(*option) for option in options) and all(
        library.find(EXPERIMENT, name) == expected(Path(file))
        for name, file in launch.recipes.items()
    )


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
