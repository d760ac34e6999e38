"""What every node of the schema is made of."""

import builtins
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import reduce
from importlib import import_module
from operator import or_
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Key = tuple[str, ...]
"""The parts of a dotted key."""


@dataclass(frozen=True)
class Conflict:
    """A key whose value does not go with that of another."""

    key: str
    reason: str
    others: tuple[str, ...] = ()
    """The other keys that the verdict rests on."""


class RunFacts(Protocol):
    """What a node may know of the rest of its config."""

    @property
    def open_ended(self) -> bool: ...

    @property
    def needs_label(self) -> bool: ...

    @property
    def data(self) -> "Spec": ...


class DataClues(Protocol):
    """What is known of the data before it is read, from which unnamed types are inferred.

    Ask for what the config says first: the properties may look into files.
    """

    name: str
    """Of the file or folder, in lower case and without an ending such as `.gz`."""
    keys: frozenset[str]
    """The keys of `data` that are given, without typos."""
    labelled: bool
    """Whether `data.label` is given."""
    task: str
    """`task.type`, or `auto`."""
    model: str | None
    """`model.type`, if it is given."""
    type: str | None
    """`data.type`, which is inferred before the model's."""

    @property
    def folder(self) -> Literal["arrays", "tables", "other"] | None:
        """What it holds, if it is a folder."""

    @property
    def columns(self) -> frozenset[str]:
        """The likely ones of a table with no label, in lower case and without spaces or `_`."""

    @property
    def conversations(self) -> bool:
        """Whether its columns are named like those of conversations."""

    @property
    def text_pairs(self) -> bool:
        """Whether its columns are named like those of pairs of texts."""

    @property
    def tagged_words(self) -> bool:
        """Whether it has a tag for each word."""

    @property
    def masks(self) -> bool:
        """Whether it is pictures with masks."""

    def has_key_only_of(self, kind: builtins.type["Spec"]) -> bool:
        """Whether a key is given that no other kind of data has."""


class Suitability(IntEnum):
    """How well a type suits the data. The best that has all of the config's keys is taken.

    Above `BEST`, a type is taken even if it lacks some, which are then refused.
    """

    NONE = 0
    POSSIBLE = 1
    GOOD = 2
    BEST = 3
    RECOGNIZED = 4
    """The file's contents are of this kind."""
    IMPLIED = 5
    """The config has a key, a task or a model that goes with no other kind."""


class Spec(BaseModel):
    """A node of the config. A field's docstring is its text in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def conflicts(self, run: RunFacts) -> Iterable[Conflict]:
        """The rules across keys that this node breaks. Only modes that train ask."""
        return ()

    def import_paths(self) -> dict[Key, str]:
        """The code that this node names, by key below the node."""
        return {}

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        """For a kind of data or a model: how well it suits a config that names no type."""
        return Suitability.POSSIBLE


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Spec]]:
    """Every node in `value` with its key, parents first."""
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Spec):
        yield key, value
        children = value
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
    for name, child in children:
        yield from walk(child, (*key, str(name)))


def union_of(base: type[Spec], module: str, default: type[Spec]) -> Any:
    """The union of the subclasses of `base` with a `type` that a module or a package defines.

    The `default` comes first and `_target_`'s node last, as the first of equals is inferred.
    """
    modules = [sys.modules[module]]
    found = pkgutil.iter_modules(getattr(modules[0], "__path__", []), f"{module}.")
    modules += [import_module(each.name) for each in found]
    nodes = [
        node
        for each in modules
        for node in vars(each).values()
        if isinstance(node, type) and issubclass(node, base) and node.__module__ == each.__name__
        if "type" in node.model_fields
    ]
    nodes.sort(key=lambda node: (node is not default, "target" in node.model_fields))
    return Annotated[reduce(or_, nodes), Field(discriminator="type")]


class Role(Enum):
    """What a key means to a saved run. A key without one has its parent's; the root's is SHAPING.

    The first three are the result keys: saved with the run and compared on resume.
    """

    FIXED = "fixed"
    """A change would falsify the saved state, so it is refused."""
    SHAPING = "shaping"
    """A change takes effect and changes bits: the run is no longer `exact`."""
    NEUTRAL = "neutral"
    """A change takes effect and changes no bit."""
    PLACEMENT = "placement"
    """Settled again at each launch."""
    INVOCATION = "invocation"
    """Belongs to one command, and is never read from a run."""


class Mark(Enum):
    """How the launcher treats a key's value."""

    PATH = "path"
    """`~` is expanded, and a relative path is anchored where the command is typed."""


def _whole(value: Any) -> Any:
    # `steps=1e5` is a float to YAML and to Hydra.
    return int(value) if isinstance(value, float) and value.is_integer() else value


Auto = Literal["auto"]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Text = Annotated[str, Field(min_length=1)]
PathText = Annotated[str, Field(min_length=1), Mark.PATH]
