"""The config reference: `python -m trainer.schema.reference > docs/config.md`."""

from collections.abc import Iterator
from dataclasses import replace
from inspect import cleandoc

from pydantic import BaseModel

from trainer.schema.base import Role
from trainer.schema.shape import ROOT, Key, Shape, dotted
from trainer.schema.wording import accepted, spelled

_INTRODUCTION = """\
# Config reference

<!-- Generated from the schema: python -m trainer.schema.reference > docs/config.md -->

Every key can be set in a recipe or on the [command line](command-line.md). An interval is a whole
number of steps, or `2epochs`, `30s`, `5min`, `4h`. A step is one optimizer update.

A key's kind says what it means to a saved run. The first three are the result keys, which are saved
with the run and compared on resume.

| kind | on resume |
|---|---|
| fixed | A change would falsify the saved state, and is refused. |
| shaping | A change takes effect and changes bits, so the run is no longer `exact`. |
| neutral | A change takes effect, and is recorded. |
| placement | Settled again at each launch. |
| invocation | Belongs to one command, and is never read from a run. |
"""
_HEADER = "| key | kind | accepts | default | meaning |\n|---|---|---|---|---|"


def reference() -> str:
    return "\n\n".join([_INTRODUCTION.rstrip(), *_sections(ROOT, ())]) + "\n"


def _sections(shape: Shape, key: Key) -> Iterator[str]:
    level = "#" * min(max(len(key), 1) + 1, 4)
    yield f"{level} `{dotted(key)}`" if key else f"{level} Top level"
    if len(shape.nodes) > 1:
        common = [name for name in shape.names if name != "type" and _alike(shape, name)]
        yield f"The default type is `{shape.default_type}`. Keys that all types share:"
        yield from _table(shape, key, ["type", *common])
        for name, node in shape.types.items():
            yield f"{level}# `{dotted(key)}={name}`"
            yield _summary(node)
            own = [name for name in node.model_fields if name not in ("type", *common)]
            yield from _table(replace(shape, nodes=(node,)), key, own)
    else:
        if key:
            yield _summary(shape.nodes[0])
        if shape.nullable:
            yield "Off by default." if shape.default is None else "On by default."
        yield from _table(shape, key, shape.names)
    for name in shape.names:
        child = _child(shape, name)
        if child.nodes:
            yield from _sections(child, (*key, name))
        elif child.item and child.item.nodes:
            yield from _sections(replace(child.item, role=child.role), (*key, name, "N"))


def _child(shape: Shape, name: str) -> Shape:
    child = shape.child(name)
    return replace(child, role=child.role or shape.role)


def _alike(shape: Shape, name: str) -> bool:
    """Whether all the types have the key, with one default and one description."""
    fields = [node.model_fields.get(name) for node in shape.nodes]
    return len({field and (repr(field.default), field.description) for field in fields}) == 1


def _summary(node: type[BaseModel]) -> str:
    return cleandoc(node.__doc__ or "")


def _table(shape: Shape, key: Key, names: list[str]) -> Iterator[str]:
    rows = []
    for name in names:
        child = _child(shape, name)
        if child.nodes or child.field is None:
            continue
        default = shape.default_type if name == "type" else child.default
        cells = [
            f"`{dotted((*key, name))}`",
            (child.role or Role.SHAPING).value,
            accepted(child),
            "required" if child.field.is_required() else f"`{spelled(default)}`",
            " ".join((child.field.description or "").split()),
        ]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    if rows:
        yield "\n".join([_HEADER, *rows])


if __name__ == "__main__":
    print(reference(), end="")
