"""Layers of config, and how a later one wins over an earlier one."""

import copy
from dataclasses import dataclass, field
from typing import Any

from trainer.config.values import MISSING, Edit, ItemEdits, as_argument
from trainer.errors import Problem
from trainer.schema.base import Key
from trainer.schema.checks import RIVALS
from trainer.schema.custom import CUSTOM, TARGET, shared_keys
from trainer.schema.shape import ROOT, Shape, Tree, dotted, leaves, value_at, within

COMMAND_LINE = "command line"
SAVED = "saved config"


@dataclass(frozen=True)
class Layer:
    """Values from one source: a file, the command line or a saved run."""

    values: Tree
    origin: str


@dataclass
class Stack:
    """The layers so far, merged, with the origin of each key."""

    tree: Tree = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    chosen: set[str] = field(default_factory=set)
    """The keys of a saved config that the user stated. The rest are defaults, spelled out."""
    adopted: set[str] = field(default_factory=set)
    """The top-level keys that were moved under `vars`."""

    def push(self, *layers: Layer) -> "Stack":
        for layer in layers:
            for name, rival in RIVALS.items():
                if layer.values.get(name) not in (None, Edit.RESET):
                    self._forget(self.tree, (rival,))
            self._merge(self.tree, layer.values, ROOT, (), layer.origin)
        return self

    def fill(self, layer: Layer) -> None:
        """Set the keys that no layer has set, or that one has reset."""
        for key, value in leaves(layer.values):
            parents = (value_at(self.tree, key[:length], {}) for length in range(len(key)))
            if key not in self.origins and all(isinstance(node, dict) for node in parents):
                self.push(Layer(nested(key, value), layer.origin))

    def _merge(self, node: Tree, update: Tree, shape: Shape, at: Key, origin: str) -> None:
        update = _with_args(update, node, shape)
        if isinstance(update.get("type"), str):
            self._drop_foreign_keys(node, update["type"], shape, at)
        elif update.get("type") is Edit.RESET and self.origins.get((*at, "type")) == SAVED:
            self._forget_defaults(node, at)
            self._drop_foreign_keys(node, shape.default_type or "", shape, at)
        for name, value in update.items():
            key, child = (*at, name), shape.child(name)
            if value is Edit.RESET:
                self._forget(node, key)
                # A key that the node shares with its class may have gone to the class.
                if name in shared_keys(at, shape.target_node) and type(node.get("args")) is dict:
                    self._forget(node["args"], (*at, "args", name))
            # As in Hydra, a file's `???` asks for a value, and leaves one that is there.
            elif value != MISSING or node.get(name) is None or origin == COMMAND_LINE:
                node[name] = self._merged(node.get(name), value, child, key, origin)

    def _merged(self, old: Any, new: Any, shape: Shape, key: Key, origin: str) -> Any:
        self.origins[key] = origin
        # The schema does not know which arguments of a user's class are lists.
        by_index = isinstance(new, dict) and new and all(name.isdecimal() for name in new)
        if isinstance(new, ItemEdits) or (by_index and isinstance(old, list)):
            return self._edit_items(old, new, shape, key, origin)
        if isinstance(new, dict):
            node = old if isinstance(old, dict) else {}
            self._merge(node, new, shape, key, origin)
            return node
        if isinstance(new, list):
            return [
                self._merged(None, item, shape.child(str(index)), (*key, str(index)), origin)
                for index, item in enumerate(new)
            ]
        return new

    def _edit_items(self, old: Any, edits: Tree, shape: Shape, key: Key, origin: str) -> Any:
        items = copy.deepcopy(shape.default) if old is None else old
        items = items if isinstance(items, list) else []
        for index, value in edits.items():
            at = (*key, index)
            if len(index) < 10 and int(index) < len(items):
                item = self._merged(items[int(index)], value, shape.child(index), at, origin)
                items[int(index)] = item
            else:
                reason = f"There is no such item: the list has {len(items)}, counted from 0."
                self.problems.append(Problem(f"{dotted(at)} ({origin})", reason))
        return items

    def _drop_foreign_keys(self, node: Tree, new_type: str, shape: Shape, at: Key) -> None:
        old_type, from_run = node.get("type"), self.origins.get((*at, "type")) == SAVED
        if new_type not in shape.types or (new_type == old_type and not from_run):
            return
        if from_run and new_type != old_type:
            self._forget_defaults(node, at)
        kept = shape.types[new_type].model_fields
        # A key that no type has is a typo, and stays to be refused.
        dropped = [(*at, name) for name in node if name in shape.names and name not in kept]
        if dropped:
            listed = ", ".join(f"{dotted(key)} ({self.origins[key]})" for key in dropped)
            self.notices.append(f"{dotted(at)}={new_type} drops {listed}")
        for key in dropped:
            self._forget(node, key)

    def _forget_defaults(self, node: Tree, at: Key) -> None:
        """Unset the defaults that a saved config spells out, as they are those of its own type."""
        for key in [(*at, name) for name in node]:
            stated = any(f"{name}.".startswith(f"{dotted(key)}.") for name in self.chosen)
            if self.origins[key] == SAVED and not stated:
                self._forget(node, key)

    def _forget(self, node: Tree, key: Key) -> None:
        if node.pop(key[-1], Edit.RESET) is not Edit.RESET:
            self.origins = {k: origin for k, origin in self.origins.items() if not within(k, key)}


def nested(key: Key, value: Any) -> Any:
    """A tree that holds only `value`, at `key`."""
    for name in reversed(key):
        value = {name: value}
    return value


def _with_args(update: Tree, node: Tree, shape: Shape) -> Tree:
    """A layer's `update` of `node`, with the arguments of a `_target_` moved under `args`."""
    if shape.is_switch_map:
        return _custom_callbacks(update, node)
    if (kind := shape.target_node) is None:
        return update
    update = dict(update)
    if TARGET in update:
        update["target"] = update.pop(TARGET)
        if shape.types:
            update.setdefault("type", CUSTOM)
    if shape.types and update.get("type", node.get("type")) != CUSTOM:
        return update
    own = {name: value for name, value in update.items() if name in kind.model_fields}
    arguments = {name: as_argument(value) for name, value in update.items() if name not in own}
    if arguments and isinstance(own.setdefault("args", {}), dict):
        own["args"] = own["args"] | arguments
    return own


def _custom_callbacks(update: Tree, node: Tree) -> Tree:
    """An `update` of `callbacks`, with the user's own moved under `custom`."""
    known = node[CUSTOM] if isinstance(node.get(CUSTOM), dict) else {}
    moved = {
        name: value
        for name, value in update.items()
        if name in known or (isinstance(value, dict) and TARGET in value)
    }
    rest = {name: value for name, value in update.items() if name not in moved}
    return rest | {CUSTOM: moved} if moved else rest
