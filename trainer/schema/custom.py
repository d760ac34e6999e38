"""Nodes that name a third-party class with `_target_`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from trainer.schema.base import Role, Spec

TARGET = "_target_"
CUSTOM = "custom"


def _import_path(text: str) -> str:
    if "." not in text or not all(part.isidentifier() for part in text.split(".")):
        raise ValueError("Expected an import path, such as my_package.models.Net.")
    return text


ImportPath = Annotated[str, AfterValidator(_import_path)]


class TargetSpec(Spec):
    """A third-party class. `{_target_: PATH, size: 3}` is short for `target` and `args`."""

    target: ImportPath
    """The import path of a class, or of a function that returns an instance."""

    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments, which are checked against its signature."""


class CustomSpec(TargetSpec):
    """One that takes the place of a built-in type, and so shapes the saved state."""

    type: Annotated[Literal["custom"], Role.FIXED] = "custom"

    target: Annotated[ImportPath, Role.FIXED]
    """The import path of a class, or of a function that returns an instance."""

    args: Annotated[dict[str, Any], Role.FIXED] = Field(default_factory=dict)
    """Its keyword arguments, which are checked against its signature."""
