"""Validation that goes on past an error, and says one plain sentence for each bad key."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer.errors import Problem, did_you_mean
from trainer.schema.base import Key
from trainer.schema.run import RunSpec
from trainer.schema.shape import ROOT, Shape, Tree, dotted, shape_at, value_at
from trainer.schema.wording import accepted, either, spelled, unknown_key

MAX_EXPLAINED = 100
"""Looking for the nearest name takes a while, and nobody reads further than this."""

_ABSENT = object()


@dataclass(frozen=True)
class Validated:
    """A spec that validates, and what had to be removed for that."""

    spec: RunSpec
    """With the default in place of each bad value."""

    problems: list[Problem]

    doubtful: list[Key]
    """The keys whose value in `spec` may not be what the user meant."""


def validate(tree: Tree) -> Validated:
    """Validate a tree, removing each bad value until the rest is valid."""
    tree = copy.deepcopy(tree)
    reasons: dict[Key, str] = {}
    removed: list[Key] = []
    _name_default_types(tree, ROOT)
    while True:
        try:
            spec = RunSpec.model_validate(tree)
        except ValidationError as error:
            found = _by_key(error, tree)
        else:
            problems = [Problem(dotted(key), reason) for key, reason in reasons.items()]
            return Validated(spec, problems, removed)
        # Removing a bad value may make its node invalid, which needs no second report.
        upset = {key[:length] for key in removed for length in range(len(key) + 1)}
        for key, errors in found.items():
            if key not in upset:
                explain = len(reasons) < MAX_EXPLAINED
                reasons[key] = _reason(key, errors, tree) if explain else errors[0]["msg"]
        before = copy.deepcopy(tree)
        removed += [_remove(tree, key) for key in found]
        _name_default_types(tree, ROOT)
        if tree == before:
            # Nothing was taken out, so another round would find the same.
            removed.append(_remove(tree, ()))


def _name_default_types(tree: Any, shape: Shape) -> None:
    """Spell out each union's default type, as pydantic needs the tag."""
    if isinstance(tree, dict):
        if len(shape.nodes) > 1 and shape.default_type:
            tree.setdefault("type", shape.default_type)
        for name, value in tree.items():
            _name_default_types(value, shape.child(name))


def _by_key(error: ValidationError, tree: Tree) -> dict[Key, list[ErrorDetails]]:
    found: dict[Key, list[ErrorDetails]] = defaultdict(list)
    for details in error.errors(include_url=False):
        found[_key_of(details, tree)].append(details)
    # Where one branch of a union got further, the others' complaints are noise.
    parents = {key[:length] for key in found for length in range(len(key))}
    return {key: errors for key, errors in found.items() if key not in parents}


def _key_of(details: ErrorDetails, tree: Tree) -> Key:
    """The error's location without the names of union branches."""
    key: Key = ()
    location = [str(part) for part in details["loc"]]
    for place, name in enumerate(location, start=1):
        last = place == len(location)
        is_tag = not last and name == value_at(tree, (*key, "type"))
        given = value_at(tree, (*key, name), _ABSENT) is not _ABSENT
        if (given and not is_tag) or (last and details["type"] == "missing"):
            key = (*key, name)
    return (*key, "type") if details["type"].startswith("union_tag") else key


def _reason(key: Key, errors: list[ErrorDetails], tree: Tree) -> str:
    by_type = {details["type"]: details for details in errors}
    if "extra_forbidden" in by_type:
        return unknown_key(key, shape_at(key[:-1], tree), shape_at(key[:-1]))
    if "value_error" in by_type:
        return str(by_type["value_error"]["ctx"]["error"])
    shape = shape_at(key) if key[-1:] == ("type",) else shape_at(key, tree)
    if "missing" in by_type:
        return f"This key is required. Expected {accepted(shape)}."
    if "too_short" in by_type:
        return f"Expected at least {by_type['too_short']['ctx']['min_length']:,} items."
    if "too_long" in by_type:
        return f"Expected at most {by_type['too_long']['ctx']['max_length']:,} items."
    if "string_too_short" in by_type:
        return f"It is empty. Expected {accepted(shape)}."
    if "string_unicode" in by_type:
        return "It is not valid UTF-8."
    value = value_at(tree, key)
    if isinstance(value, dict) and value and not shape.nodes:
        return f"It has no key {either(value)}. Expected {accepted(shape)}."
    too_large = any(kind.startswith("less_than") for kind in by_type)
    choices = [spelled(choice) for choice in shape.choices] + ["true", "false"] * shape.takes(bool)
    hint = did_you_mean(value, choices) if isinstance(value, str) else ""
    return f"Expected {accepted(shape, exact=too_large)}.{hint}"


def _remove(tree: Tree, key: Key) -> Key:
    """Take out the key, or the list or node that cannot do without it. Returns which."""
    if key[-1:] == ("type",) and shape_at(key[:-1]).types:
        node = value_at(tree, key[:-1])
        # What all types share can still be checked, as can a name that none of them has.
        shape = shape_at(key[:-1])
        if isinstance(node, dict) and node.get("type") not in (None, shape.default_type):
            for name in shape.names:
                if name == "type" or not all(name in n.model_fields for n in shape.nodes):
                    node.pop(name, None)
            return key
        key = key[:-1]
    while key:
        parent = value_at(tree, key[:-1])
        if isinstance(parent, dict) and key[-1] in parent:
            del parent[key[-1]]
            return key
        if parent is None:
            return key
        key = key[:-1]
    tree.clear()
    return key
