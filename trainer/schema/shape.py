"""The schema, read as data: what each key accepts, its default and its role."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from trainer.schema.base import Key, Mark, Role, Spec
from trainer.schema.custom import CUSTOM, TargetSpec
from trainer.schema.interval import Interval
from trainer.schema.run import RunSpec

Tree = dict[str, Any]
"""A config, or a part of one, as nested plain values."""

_BOUNDS = ("ge", "gt", "le", "lt", "min_length", "max_length")


@dataclass(frozen=True)
class Scalar:
    """A plain type that a key accepts, with its bounds."""

    kind: Any
    bounds: Mapping[str, float]


@dataclass(frozen=True)
class Shape:
    """All that one key accepts. An unknown key's shape accepts nothing."""

    nodes: tuple[type[Spec], ...] = ()
    scalars: tuple[Scalar, ...] = ()
    choices: tuple[Any, ...] = ()
    item: "Shape | None" = None
    """What a list holds."""
    entry: "Shape | None" = None
    """What a mapping with free names holds."""
    nullable: bool = False
    path: bool = False
    role: Role | None = None
    field: FieldInfo | None = None

    def __or__(self, other: "Shape") -> "Shape":
        return Shape(
            nodes=tuple(dict.fromkeys(self.nodes + other.nodes)),
            scalars=self.scalars + other.scalars,
            choices=tuple(dict.fromkeys(self.choices + other.choices)),
            item=self.item or other.item,
            entry=self.entry or other.entry,
            nullable=self.nullable or other.nullable,
            path=self.path or other.path,
            role=self.role or other.role,
            field=self.field or other.field,
        )

    @property
    def known(self) -> bool:
        return bool(self.nodes or self.scalars or self.choices or self.item or self.entry)

    def takes(self, *kinds: Any) -> bool:
        return any(scalar.kind in kinds for scalar in self.scalars)

    @property
    def names(self) -> list[str]:
        """The keys below this one, over all its types."""
        return list(dict.fromkeys(name for node in self.nodes for name in node.model_fields))

    @cached_property
    def types(self) -> dict[str, type[Spec]]:
        return {
            name: node
            for node in self.nodes
            if "type" in node.model_fields
            for name in _field_shape(node, "type").choices
        }

    @cached_property
    def target_node(self) -> type[TargetSpec] | None:
        """The node that a `_target_` makes of this key, if it takes one."""
        return next((node for node in self.nodes if issubclass(node, TargetSpec)), None)

    @cached_property
    def is_switch_map(self) -> bool:
        """Whether this is a mapping by name of nodes that are on or off, like `callbacks`."""
        children = [self.child(name) for name in self.switches]
        return bool(children) and all(child.nodes and child.nullable for child in children)

    @property
    def switches(self) -> list[str]:
        """The names of the built-in nodes of a mapping like `callbacks`."""
        return [name for name in self.names if name != CUSTOM]

    @property
    def default(self) -> Any:
        if self.field is None or self.field.is_required():
            return None
        return self.field.get_default(call_default_factory=True)

    @property
    def dumped_default(self) -> Any:
        """The default as a config file holds it."""
        default = self.default
        return default.written() if isinstance(default, Interval) else default

    @property
    def default_type(self) -> str | None:
        if not self.types:
            return None
        factory: object = self.field.default_factory if self.field else None
        node = self.nodes[self.nodes.index(factory) if factory in self.nodes else 0]
        name = node.model_fields["type"].default
        return name if isinstance(name, str) else None

    def child(self, name: str) -> "Shape":
        if self.item and name.isdecimal():
            return self.item
        return self._children.get(name) or self.entry or Shape()

    @cached_property
    def _children(self) -> dict[str, "Shape"]:
        if self.entry is None:
            return _children_of(self.nodes)
        return {name: self.entry | shape for name, shape in _children_of(self.nodes).items()}

    def narrowed(self, value: Any) -> "Shape":
        """The shape of only the type that `value` names, or has by default."""
        if len(self.nodes) < 2:
            return self
        name = value.get("type", self.default_type) if isinstance(value, dict) else None
        node = self.types.get(name) if isinstance(name, str) else None
        return replace(self, nodes=(node,)) if node else self


ROOT = Shape(nodes=(RunSpec,), role=Role.SHAPING)


def _shape(annotation: Any, metadata: tuple[Any, ...] = ()) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _shape(arguments[0], (*arguments[1:], *metadata))
    marks = [m for e in metadata for m in (e.metadata if isinstance(e, FieldInfo) else [e])]
    shape = Shape(
        path=Mark.PATH in marks, role=next((m for m in marks if isinstance(m, Role)), None)
    )
    if origin in (Union, UnionType):
        for argument in arguments:
            shape |= _shape(argument, metadata)
        return shape
    if origin is Literal:
        return replace(shape, choices=arguments)
    if origin in (list, tuple):
        return replace(shape, item=_shape(arguments[0]))
    if origin is dict:
        return replace(shape, entry=_shape(arguments[1]))
    if annotation is NoneType:
        return replace(shape, nullable=True)
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        return replace(shape, nodes=(annotation,))
    bounds = {name: getattr(m, name) for m in marks for name in _BOUNDS if hasattr(m, name)}
    return replace(shape, scalars=(Scalar(annotation, bounds),))


@cache
def _field_shape(node: type[Spec], name: str) -> Shape:
    field = node.model_fields[name]
    return replace(_shape(field.annotation, tuple(field.metadata)), field=field)


@cache
def _children_of(nodes: tuple[type[Spec], ...]) -> dict[str, Shape]:
    """The shape of each key of any of the nodes."""
    children: dict[str, Shape] = {}
    for node in nodes:
        for name in node.model_fields:
            children[name] = children.get(name, Shape()) | _field_shape(node, name)
    return children


def shape_at(key: Key, tree: Tree | None = None) -> Shape:
    """The key's shape with its inherited role. With a `tree`, for the types that it names."""
    shape = ROOT
    value: Any = tree
    for name in key:
        child = shape.child(name)
        value = value_at(value, (name,))
        shape = replace(child, role=child.role or shape.role)
        if tree is not None:
            shape = shape.narrowed({} if value is None else value)
    return shape


def value_at(tree: Any, key: Key, missing: Any = None) -> Any:
    for name in key:
        if isinstance(tree, dict) and name in tree:
            tree = tree[name]
        elif isinstance(tree, list) and name.isdecimal() and int(name) < len(tree):
            tree = tree[int(name)]
        else:
            return missing
    return tree


def leaves(tree: Tree, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each key with its value. A list or an empty node counts as one value."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def all_keys(shape: Shape = ROOT, prefix: Key = ()) -> Iterator[Key]:
    """Every key of the schema, over all types."""
    for name in shape.names:
        yield (*prefix, name)
        yield from all_keys(shape.child(name), (*prefix, name))


def dotted(key: Key) -> str:
    return ".".join(key)


def within(key: Key, prefix: Key) -> bool:
    """Whether `key` is `prefix`, or lies below it."""
    return key[: len(prefix)] == prefix


def target_nodes(
    value: Any, shape: Shape = ROOT, key: Key = ()
) -> Iterator[tuple[Key, Tree, type[TargetSpec]]]:
    """Each `_target_` node of a config tree: its key, its values and its class in the schema."""
    if not (shape.known and isinstance(value, dict | list)):
        return
    shape = shape.narrowed(value)
    if isinstance(value, dict) and len(shape.nodes) == 1 and shape.target_node:
        yield key, value, shape.target_node
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from target_nodes(item, shape.child(str(name)), (*key, str(name)))
