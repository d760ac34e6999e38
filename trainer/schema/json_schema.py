"""A JSON Schema of recipes, with which editors complete and check them.

It follows the schema's `Shape`s and not pydantic's own export, as a recipe is only a part of a
config: it may leave out a `type`, use a shorthand, or give any value as a reference.
"""

from inspect import cleandoc
from typing import Any

from trainer.schema.base import Spec
from trainer.schema.custom import CUSTOM, TARGET
from trainer.schema.docstrings import description_of
from trainer.schema.interval import Interval
from trainer.schema.shape import ROOT, Scalar, Shape

Schema = dict[str, Any]

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_DEFINITIONS: dict[str, Schema] = {
    "reference": {"type": "string", "pattern": r"\$\{|^\?\?\?$"},
    # To YAML 1.1, 3e-3 is text.
    "numeral": {"type": "string", "pattern": r"^[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$"},
    "target": {"type": "object", "properties": {TARGET: {"type": "string"}}, "required": [TARGET]},
}


def json_schema() -> Schema:
    """The schema of a recipe or a primary config, as draft 7."""
    root = _node(ROOT.nodes[0])
    root["properties"]["defaults"] = {"type": "array", "description": "Hydra's defaults list."}
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": "A recipe of train", **root, "definitions": _DEFINITIONS}


def _defined(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _node(node: type[Spec]) -> Schema:
    shape = Shape(nodes=(node,))
    properties = {name: _key(shape.child(name), description_of(node, name)) for name in shape.names}
    others = {"anyOf": [_defined("target"), {"type": "null"}]} if shape.is_switch_map else False
    described = {"type": "object", "description": cleandoc(node.__doc__ or "")}
    return described | {"properties": properties, "additionalProperties": others}


def _key(shape: Shape, description: str = "") -> Schema:
    schema: Schema = {} if shape.takes(Any) else {"anyOf": _forms(shape)}
    if description:
        schema["description"] = description
    if isinstance(default := shape.dumped_default, bool | int | float | str | list):
        schema["default"] = default
    return schema


def _forms(shape: Shape) -> list[Schema]:
    """Every way in which a file may spell a value of this shape."""
    forms = [form for scalar in shape.scalars for form in _scalar(scalar)]
    forms += [{"enum": list(shape.choices)}] * bool(shape.choices)
    forms += [{"type": "null"}] * bool(shape.nullable or shape.nodes)
    if shape.item:  # One item may stand for a list of it.
        forms += [{"type": "array", "items": _key(shape.item)}, _key(shape.item)]
    if shape.entry:
        forms.append({"type": "object", "additionalProperties": _key(shape.entry)})
    forms += [_node(node) for node in shape.nodes if node is not shape.target_node]
    forms += [_defined("target")] * bool(shape.target_node)
    return [*forms, *_shorthands(shape), _defined("reference")]


def _scalar(scalar: Scalar) -> list[Schema]:
    if scalar.kind is Interval:
        return [{"type": ["integer", "string"]}]
    if scalar.kind is str:  # A name such as 2024 is text to a key that takes text.
        return [{"type": ["string", "number"]}]
    bounds = {_BOUNDS[name]: value for name, value in scalar.bounds.items() if name in _BOUNDS}
    plain = {"type": _TYPES.get(scalar.kind, ["string", "number"]), **bounds}
    return [plain, _defined("numeral")] if scalar.kind in (int, float) else [plain]


def _shorthands(shape: Shape) -> list[Schema]:
    if shape.is_switch_map:
        names = {"enum": [*shape.switches, "none"]}
        return [names, {"type": "array", "items": names}]
    forms: list[Schema] = [{"type": "boolean"}] * bool(shape.nodes and shape.nullable)
    if shape.types:
        return [*forms, {"enum": [name for name in shape.types if name != CUSTOM]}]
    return forms + [{"type": "string"}] * ("path" in shape.names)
