"""Writes the config reference: `python -m trainer.schema.reference > docs/config.md`."""

from collections.abc import Iterator
from dataclasses import replace
from inspect import cleandoc

from trainer.schema.base import Key, Role, Spec
from trainer.schema.custom import TARGET, TargetSpec
from trainer.schema.docstrings import description_of
from trainer.schema.interval import Interval
from trainer.schema.shape import ROOT, Scalar, Shape, dotted
from trainer.schema.wording import HUGE, spelled

_INTRODUCTION = """\
# Config reference

<!-- Generated from the schema: python -m trainer.schema.reference > docs/config.md -->

Every key can be set in a recipe or on the [command line](command-line.md). A key with no default
shown is `null`, which is unset. `int[1,64]` and `float[0,1)` are ranges. An `interval` is a whole
number of steps (optimizer updates), or `2epochs`, `30s`, `5min`, `4h`.

A key's kind says what it means to a saved run. Each section names the kind of its keys, and a key
of another kind is marked in italics.

| kind | on resume |
|---|---|
| fixed | A change would falsify the saved state, and is refused. |
| shaping | A change takes effect and changes bits, so the run is no longer `exact`. |
| neutral | A change takes effect, and is recorded. |
| placement | Settled again at each launch. |
| invocation | Belongs to one command, and is never read from a run. |"""
_NOUNS = {int: "int", float: "float", bool: "bool", str: "text", Interval: "interval"}


def reference() -> str:
    """The whole page, as Markdown."""
    rows = [_row((name,), TargetSpec, None) for name in TargetSpec.model_fields]
    targets = [f"## `{TARGET}`", _summary(TargetSpec), "\n".join(rows)]
    return "\n\n".join([_INTRODUCTION, *_sections(ROOT, ()), *targets]) + "\n"


def _sections(shape: Shape, key: Key) -> Iterator[str]:
    """The section of one node, and those of the nodes below it."""
    yield f"{'#' * min(max(len(key), 1) + 1, 3)} " + (f"`{dotted(key)}`" if key else "Top level")
    facts = [] if len(shape.nodes) > 1 or not key else [_summary(shape.nodes[0])]
    if shape.nullable and shape.field:
        facts.append("Off by default." if shape.default is None else "On by default.")
    yield " ".join([*facts, f"Kind: {(shape.role or Role.SHAPING).value}."])
    if len(shape.nodes) > 1:
        yield from _types(shape, key)
    for types, rows in _rows_by_types(shape, key).items():
        if len(shape.nodes) > 1:
            yield f"For {', '.join(types)}:" if len(types) < len(shape.types) else "For all types:"
        yield "\n".join(rows)
    for name in shape.names:
        child = shape.child(name)
        child = replace(child, role=child.role or shape.role)
        if child.nodes and _has_section(child):
            yield from _sections(child, (*key, name))
        elif child.item and _has_section(child.item):
            yield from _sections(replace(child.item, role=child.role), (*key, name, "N"))


def _has_section(shape: Shape) -> bool:
    """Whether it has nodes that say more than the section on `_target_` does."""
    return any(node is not TargetSpec for node in shape.nodes)


def _types(shape: Shape, key: Key) -> Iterator[str]:
    default = f"`{shape.default_type}`"
    if any("suitability" in vars(node) for node in shape.nodes):
        default = "inferred from the data"
    role = shape.child("type").role
    kind = f" *{role.value}*" if role and role is not shape.role else ""
    yield f"`{dotted((*key, 'type'))}` is by default {default}.{kind}"
    yield "\n".join(
        f"- {', '.join(f'`{name}`' for name in _names(shape, node))}: {_summary(node)}"
        for node in shape.nodes
    )


def _names(shape: Shape, node: type[Spec]) -> list[str]:
    return [name for name, kind in shape.types.items() if kind is node]


def _rows_by_types(shape: Shape, key: Key) -> dict[tuple[str, ...], list[str]]:
    """A row for each key, under the types that have it alike. The most widely shared come first."""
    alike: dict[str, list[str]] = {}
    for node in shape.nodes:
        for name in node.model_fields:
            child = Shape(nodes=(node,)).child(name)
            told = name == "type" or (issubclass(node, TargetSpec) and name in ("target", "args"))
            if not told and (description_of(node, name) or not child.nodes):
                row = _row((*key, name), node, shape.role)
                alike.setdefault(row, []).extend(f"`{each}`" for each in _names(shape, node))
    rows: dict[tuple[str, ...], list[str]] = {}
    for row, types in alike.items():
        rows.setdefault(tuple(types), []).append(row)
    return dict(sorted(rows.items(), key=lambda entry: -len(entry[0])))


def _summary(node: type[Spec]) -> str:
    return " ".join(cleandoc(node.__doc__ or "").split())


def _row(key: Key, node: type[Spec], usual: Role | None) -> str:
    shape = Shape(nodes=(node,)).child(key[-1])
    assert shape.field is not None
    default = "" if shape.default is None else f"={spelled(shape.default)}"
    facts = [*_accepted(shape), *(["required"] if shape.field.is_required() else [])]
    kind = f" *{shape.role.value}*" if shape.role and usual and shape.role is not usual else ""
    meaning = " ".join(description_of(node, key[-1]).split())
    return f"- `{dotted(key)}{default}` ({', '.join(facts)}): {meaning}{kind}"


def _accepted(shape: Shape) -> list[str]:
    words = [_scalar(scalar, shape.path) for scalar in shape.scalars]
    words += [f"`{spelled(choice)}`" for choice in shape.choices]
    if shape.item:
        words.append(f"list of {' or '.join(_accepted(shape.item))}")
    if shape.entry:
        words.append(f"mapping to {' or '.join(_accepted(shape.entry))}")
    if shape.nodes:
        words.append(f"`{TARGET}`" if shape.target_node else "mapping")
    if shape.nullable and shape.default is not None:
        words.append("`null`")
    return list(dict.fromkeys(words))


def _scalar(scalar: Scalar, path: bool) -> str:
    noun = "path" if path and scalar.kind is str else _NOUNS.get(scalar.kind, "any")
    bounds = {name: bound for name, bound in scalar.bounds.items() if bound < HUGE}
    low = next((f"{'(['[n == 'ge']}{bounds[n]}" for n in ("ge", "gt") if n in bounds), None)
    high = next((f"{bounds[n]}{')]'[n == 'le']}" for n in ("le", "lt") if n in bounds), None)
    return f"{noun}{low or '(-∞'},{high or '∞)'}" if low or high else noun


if __name__ == "__main__":
    print(reference(), end="")
