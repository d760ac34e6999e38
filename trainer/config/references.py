"""`${...}`: another key's value, the launch's time, `${oc.env:NAME}` or `${shipped:FILE}`."""

import re
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from trainer.config.flow import unquoted
from trainer.config.paths import anchored
from trainer.config.values import (
    MISSING,
    MISSING_OR_ESCAPED,
    Bare,
    Disputed,
    Reference,
    Unquoted,
    interpret,
)
from trainer.errors import Problem, did_you_mean
from trainer.plugins import SHIPPED
from trainer.schema.base import Key
from trainer.schema.custom import PARTIAL
from trainer.schema.shape import ROOT, Tree, all_keys, dotted, leaves, shape_at, value_at
from trainer.schema.wording import spelled

MAX_LENGTH = 10_000
MAX_CHAIN = 16
RESOLVERS = ("oc.env", "oc.decode", "shipped")
"""Those that depend on the machine. A run saves them as they are spelled."""
VARS = "vars"
STARTED = ("hydra", "runtime", "started")
HOME = ("hydra", "runtime", "cwd")
OUTPUT_DIR = ("hydra", "runtime", "output_dir")

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_INLINED = re.compile(
    r"(?<!\\)(?P<slashes>(?:\\\\)*)\$\{\s*(?:now:(?P<format>[^${}]*)"
    r"|(?:(?P<resolver>hydra|oc\.select):\s*)?(?P<dots>\.*)(?P<key>[\w./\[\]-]+)\s*"
    r"(?:,(?P<default>(?:[^${}]|\$\{(?:oc\.env|shipped):[^${}]*\})*))?)\}"
)
_RESOLVER = re.compile(r"\s*([\w.]+):")
_ABSENT = object()
_AS_TEXT = "\nFor plain text, write \\${."


def escaped(text: str) -> str:
    """`text`, spelled so that no `${` in it is resolved."""
    return _OPENING.sub(lambda match: match[1] * 2 + r"\${", text)


def unescaped(text: str) -> str:
    if MISSING_OR_ESCAPED.fullmatch(text):
        return text.removeprefix("\\")
    return _OPENING.sub(lambda match: "\\" * (len(match[1]) // 2) + "${", text)


def resolvers_in(text: str) -> list[str]:
    """The resolver of each `${` that is not escaped; empty text where it names none."""
    starts = [match.end() for match in _OPENING.finditer(text) if len(match[1]) % 2 == 0]
    return [match[1] if (match := _RESOLVER.match(text, start)) else "" for start in starts]


@dataclass
class Resolved:
    """A tree without references, and what became of them."""

    tree: Tree = field(default_factory=dict)
    unresolved: dict[Key, str] = field(default_factory=dict)
    """The spelling of each value that depends on the machine, and so is saved as it was given."""
    failures: dict[Key, Problem] = field(default_factory=dict)
    """These keys are left out of `tree`."""


def resolve(tree: Tree) -> Resolved:
    """Replace every reference in a copy of the tree by its value."""
    resolved = Resolved()
    inliner = _Inliner(tree)

    def visit(value: Any, key: Key) -> Any:
        try:
            if isinstance(value, Reference):
                value = inliner.inlined(value, key)
            if isinstance(value, Reference):
                resolved.unresolved[key] = str(value)
                value = _evaluate(value, key)
                return str(value) if isinstance(value, Unquoted) else value
        except ValueError as error:
            resolved.failures[key] = Problem(dotted(key), str(error))
            return _ABSENT
        if isinstance(value, dict):
            if value.get(PARTIAL) is True:  # As in Hydra, `???` is then left to the caller.
                value = {name: item for name, item in value.items() if not _is_missing(item)}
            node = {name: visit(item, (*key, name)) for name, item in value.items()}
            return {name: item for name, item in node.items() if item is not _ABSENT}
        if isinstance(value, list):
            items = [visit(item, (*key, str(index))) for index, item in enumerate(value)]
            return _ABSENT if _ABSENT in items else items
        return str(value) if isinstance(value, Unquoted) else value

    resolved.tree = visit(tree, ())
    return resolved


class _Inliner:
    """Replaces references to keys, which may be at their defaults, and leaves the resolvers."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.chain: list[Key] = []
        self.known: dict[Key, Any] = {}

    def inlined(self, text: str, key: Key) -> Any:
        if text == MISSING:
            raise _missing(key)

        def substitute(match: re.Match[str]) -> str:
            value = self._meant(match, key)
            spelling = value if isinstance(value, Reference) else escaped(spelled(value))
            return match["slashes"] + spelling

        # From the inside out, as in ${vars.sizes.${vars.size}}.
        for _ in range(MAX_CHAIN):
            if (whole := _INLINED.fullmatch(text)) and not whole["slashes"]:
                return _as_kind_of(key, self._meant(whole, key))
            text, count = _INLINED.subn(substitute, text)
            if len(text) > MAX_LENGTH:
                raise ValueError(f"It expands to more than {MAX_LENGTH:,} characters.")
            if not count:
                break
        return Reference(text) if resolvers_in(text) else _plain(unescaped(text), key)

    def _meant(self, match: re.Match[str], key: Key) -> Any:
        if match["format"] is not None:
            started = datetime.fromtimestamp(value_at(self.tree, STARTED) or time.time())
            return started.strftime(unquoted(match["format"].strip()))
        base = key[: -len(match["dots"])] if match["dots"] else ()
        base = ("hydra",) if match["resolver"] == "hydra" else base
        target = (*base, *match["key"].replace("[", ".").replace("]", "").split("."))
        if match["resolver"] != "oc.select":
            if match["default"] is not None:
                raise ValueError(f"A default needs ${{oc.select:KEY,DEFAULT}}.{_AS_TEXT}")
            return self._target(target)
        stated = value_at(self.tree, self._place(target), _ABSENT)
        if stated is not _ABSENT and not _is_missing(stated):
            return self._target(target)
        if match["default"] is None:
            return shape_at(target, self.tree).dumped_default
        return interpret(unquoted(match["default"].strip()), shape_at(key))

    def _place(self, key: Key) -> Key:
        """Where a key stands: a `_target_`'s argument under `args`, and one's own under `vars`."""
        places = [key, *((*key[:at], "args", *key[at:]) for at in range(1, len(key)))]
        places += [] if key[0] in ROOT.names else [(VARS, *key)]
        return next((k for k in places if value_at(self.tree, k, _ABSENT) is not _ABSENT), key)

    def _target(self, target: Key) -> Any:
        if target not in self.known:
            if target in self.chain or len(self.chain) >= MAX_CHAIN:
                raise ValueError("Its references go round in a circle, or too deep.")
            self.chain.append(target)
            try:
                self.known[target] = self._value(target)
            finally:
                self.chain.pop()
        return self.known[target]

    def _value(self, key: Key) -> Any:
        if key == OUTPUT_DIR:
            if self.tree.get("run_dir") is None:
                raise ValueError("It refers to the run's directory. Set run_dir or hydra.run.dir.")
            folder, home = self._target(("run_dir",)), Path(value_at(self.tree, HOME, ""))
            return folder if isinstance(folder, Reference) else anchored(str(folder), home)
        key = self._place(key)
        value, shape = value_at(self.tree, key, _ABSENT), shape_at(key, self.tree)
        if value is _ABSENT and shape.field is None:
            stated = (other for other, _ in leaves(self.tree))
            hint = did_you_mean(dotted(key), map(dotted, (*all_keys(), *stated)))
            raise ValueError(f"It refers to {dotted(key)}, which is not a key.{hint}{_AS_TEXT}")
        value = shape.dumped_default if value is _ABSENT else value
        items = value if isinstance(value, list) else []
        if shape.nodes or any(isinstance(v, dict | list) for v in items) or isinstance(value, dict):
            raise ValueError(f"It refers to {dotted(key)}, which is not a single value.")
        if items:
            if any(isinstance(item, Reference) for item in items):
                raise ValueError(f"It refers to {dotted(key)}, a list that holds references.")
            return items
        return self.inlined(value, key) if isinstance(value, Reference) else value


def _evaluate(text: str, key: Key) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    if not set(resolvers_in(text)) <= set(RESOLVERS):
        forms = "${KEY}, ${oc.env:NAME}, ${oc.select:KEY,DEFAULT}, ${now:FORMAT}, ${hydra:KEY}"
        raise ValueError(f"A reference is {forms} or ${{shipped:FILE}}.{_AS_TEXT}")
    OmegaConf.register_new_resolver("shipped", _shipped, replace=True)
    try:
        node: Any = OmegaConf.to_container(OmegaConf.create({"value": str(text)}), resolve=True)
    except (OmegaConfBaseException, RecursionError) as error:
        detail = str(error).splitlines()[0].rpartition("resolving interpolation: ")[2].strip('".')
        raise ValueError(f"It cannot be resolved: {detail}.") from None
    value = node["value"]
    if not isinstance(value, str):
        return value
    if value == MISSING:
        raise _missing(key)
    # A variable holds text, which is read as if it had been typed, but never resolved again.
    return value if "${" in value else interpret(Bare(value), shape_at(key))


def _as_kind_of(key: Key, value: Any) -> Any:
    """Read another key's value as `key` would, had it been written there."""
    shape = shape_at(key)
    if isinstance(value, Disputed) and shape.known:
        return interpret(Bare(value), shape)
    as_text = shape.takes(str) and not shape.takes(int, float)
    return spelled(value) if as_text and isinstance(value, int | float) else value


def _plain(text: str, key: Key) -> Any:
    """One text stands for a list of one, where the key takes only lists."""
    shape = shape_at(key)
    return [text] if shape.item and not shape.scalars and text not in shape.choices else text


def _is_missing(value: Any) -> bool:
    return isinstance(value, Reference) and value == MISSING


def _missing(key: Key) -> ValueError:
    return ValueError(f"{MISSING} stands for a value that must be given: {dotted(key)}=VALUE.")


def _shipped(name: str) -> str:
    files = {file.name: file for file in (SHIPPED / "recipes" / "data").iterdir()}
    if name not in files:
        raise ValueError(f"no file {name} is shipped; there are {', '.join(sorted(files))}")
    return str(files[name])
