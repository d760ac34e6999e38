"""The command line's `key=value` arguments, sorted into recipes, group options and values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config.flow import parse_flow, unquoted
from trainer.config.library import EXPERIMENT, GROUPS, SUFFIXES, Library
from trainer.config.paths import exists
from trainer.config.values import Bare, Edit, all_off, interpret
from trainer.config.yaml_file import MAX_DEPTH
from trainer.errors import Problems, nearest, refuse
from trainer.rundir.paths import RunDir
from trainer.schema.base import Key
from trainer.schema.custom import TARGET
from trainer.schema.shape import ROOT, Shape, Tree, shape_at
from trainer.wording import LONE_SURROGATE

_ARGUMENT = re.compile(r"(~|\+{0,2})([^=]*)(?:=(.*))?", re.DOTALL)
_INDEX = re.compile(r"\[(\d+)\]")
_FOR_HYDRA = re.compile(r"(~|\+{0,2})hydra[./]")
_ONE_VALUE = "It takes one value. For sweeps over several, add -m."
_OR_SWEEP = "\nFor a run with each of them, add -m."


@dataclass
class Arguments:
    """A parsed command line."""

    recipes: list[str] = field(default_factory=list)
    options: dict[str, list[str]] = field(default_factory=dict)
    """By group, the options that take the place of the recipes' choice."""
    additions: list[tuple[str, str]] = field(default_factory=list)
    """Each is a group and an option that joins the recipes' choice: `+callbacks=history`."""
    cleared: Tree = field(default_factory=dict)
    """The groups that start afresh: `~optimizer`."""
    values: Tree = field(default_factory=dict)


def parse_arguments(words: Sequence[str], library: Library, problems: Problems) -> Arguments:
    """Parse each argument. One that is malformed goes to `problems`, and is left out."""
    arguments = Arguments()
    for word in words:
        with problems.collect():
            _add(arguments, word, library)
    return arguments


def is_for_hydra(word: str) -> bool:
    return bool(_FOR_HYDRA.match(word))


def assignment(word: str) -> tuple[Key, str] | None:
    """The key and the text of a sound `KEY=VALUE`."""
    match = _ARGUMENT.fullmatch(word)
    if not match or word.startswith(("-", "~")) or match[3] is None or LONE_SURROGATE.search(word):
        return None
    return _key(match[2]), match[3]


def _add(arguments: Arguments, word: str, library: Library) -> None:
    if LONE_SURROGATE.search(word):
        raise refuse(LONE_SURROGATE.sub("?", word), "It is not valid UTF-8.")
    match = _ARGUMENT.fullmatch(word)
    if not match or word.startswith("-") or (match[3] is None and match[1] != "~"):
        raise refuse(word or '""', _not_an_argument(word, library))
    prefix, name, text = match.groups()
    key = _key(name)
    if not all(key) or name != name.strip() or len(key) > MAX_DEPTH:
        raise refuse(word, "Expected KEY=VALUE, with no space around the = sign.")
    shape = shape_at(key)
    try:
        if name == EXPERIMENT and (prefix == "~" or text == "null"):
            arguments.recipes, arguments.options[name] = [], []
            return
        if name not in (EXPERIMENT, *GROUPS) and library.is_group(name) and not _is_node(text):
            arguments.options[name] = (
                [] if prefix == "~" or text in ("null", "[]") else _names(text)
            )
            return
        if prefix == "~" and text and shape.is_switch_map:
            raise ValueError(f"To turn one off, write ~{name}.{text}.")
        if (prefix == "~" and name in GROUPS) or (shape.is_switch_map and text in ("null", "[]")):
            _clear(arguments, name)
        elif prefix == "~":
            _put(arguments.values, key, _removal(key))
        elif name == EXPERIMENT:
            arguments.recipes += _names(text)
        elif name in GROUPS and text not in ("null", "[]") and not _is_node(text):
            _choose(arguments, name, text, beside=bool(prefix))
        else:
            _put(arguments.values, key, interpret(_parse(text, shape), shape))
    except ValueError as error:
        raise refuse(word, str(error)) from None


def _is_node(text: str | None) -> bool:
    return text is not None and text.startswith("{")


def _choose(arguments: Arguments, group: str, text: str, beside: bool) -> None:
    if not ROOT.child(group).is_switch_map:
        arguments.options[group] = _names(text, several=False)
    elif beside:
        arguments.additions += [(group, name) for name in _names(text)]
    else:
        arguments.options.setdefault(group, []).extend(_names(text))


def _clear(arguments: Arguments, group: str) -> None:
    arguments.cleared[group] = _removal((group,))
    arguments.options[group] = []
    arguments.additions = [pair for pair in arguments.additions if pair[0] != group]
    arguments.values.pop(group, None)


def _key(name: str) -> Key:
    """The parts of a dotted key. A free name, such as a column's, keeps its dots."""
    parts = name.split(".")
    for length in range(1, min(len(parts), MAX_DEPTH)):
        entry = shape_at(tuple(parts[:length])).entry
        if entry and not entry.nodes and not entry.takes(Any):
            return (*parts[:length], ".".join(parts[length:]))
    return tuple(_INDEX.sub(r".\1", name).split("."))


def _parse(text: str, shape: Shape) -> Any:
    if not text:
        if shape.known:
            raise ValueError("The value is missing. To unset a key, give it null.")
        return text
    # Such a key takes `[draft] a,b.csv` as it stands.
    is_text = shape.takes(str) or "path" in shape.names
    # Where one name will do, only several make a list: a column may be called `[x]`.
    several = shape.item and text[-1] == "]" and "," in text
    if text[0] == "[" and (several or not is_text):
        return parse_flow(text)
    is_node = (shape.nodes or text.startswith("{" + TARGET)) and text[-1] == "}"
    if text[0] == "{" and (not is_text or is_node):
        return parse_flow(text)
    scalar = unquoted(text)
    if isinstance(scalar, Bare) and "," in text and "${" not in text and not is_text:
        if shape.item:
            raise ValueError(f"A list needs brackets: [{text}]{_OR_SWEEP}")
        if shape.known:
            raise ValueError(_ONE_VALUE)
    return scalar


def _names(text: str, several: bool = True) -> list[str]:
    names = parse_flow(text) if text.startswith("[") else [unquoted(text)]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError("Expected a name. `train --help` lists them.")
    if len(names) > 1 and not several:
        raise ValueError("It takes one name.")
    if any("," in name for name in names):
        raise ValueError(f"A list needs brackets: [{text}]{_OR_SWEEP}" if several else _ONE_VALUE)
    return [str(name) for name in names]


def _removal(key: Key) -> Any:
    shape = shape_at(key)
    if shape_at(key[:-1]).entry:
        return Edit.RESET
    if shape_at(key[:-1]).item:
        raise ValueError("To take an item out, give the list without it.")
    if shape.is_switch_map:
        return all_off(shape)
    # A null keeps a callback off that is on by default, and lets the schema refuse a typo.
    return None if shape.nullable or not shape.known else Edit.RESET


def _put(tree: Tree, key: Key, value: Any) -> None:
    *above, name = key
    for part in above:
        if isinstance(tree.get(part), list):
            raise ValueError(f"This command gives the whole of {part}. Make the change there.")
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    if isinstance(value, dict) and isinstance(tree.get(name), dict):
        for inner, item in value.items():
            _put(tree, (name, inner), item)
    else:
        tree[name] = value


def _not_an_argument(word: str, library: Library) -> str:
    reason = "Expected KEY=VALUE."
    name, _, value = word.lstrip("-").partition("=")
    if word.startswith("-"):
        key = nearest(name.replace("-", "_"), ROOT.names)
        hint = f" Did you mean {key}={value or '...'}?" if key else ""
        return f"{reason} `train --help` lists the flags.{hint}"
    if word in ROOT.child("mode").choices:
        return f"{reason} Did you mean mode={word}?"
    if word in library.options(EXPERIMENT) or word.endswith(SUFFIXES):
        return f"{reason} Did you mean +experiment={word}?"
    if word and exists(RunDir(library.home / word).config):
        return f"{reason} Did you mean run_dir={word}?"
    if Path(word).suffix in (".csv", ".tsv"):
        return f"{reason} Did you mean data.path={word}?"
    return f"{reason} If a value has spaces, quote the whole argument."
