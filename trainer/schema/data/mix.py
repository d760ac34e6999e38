"""`data.mix`: several sources, blended by weight."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trainer.schema.base import PathText, Role, Spec
from trainer.schema.data.base import BaseDataSpec


class MixPart(Spec):
    """One source of a mix."""

    path: Annotated[PathText, Role.NEUTRAL]
    """A file, a folder or a pattern. A run knows it by content, so it may move."""

    weight: Annotated[float, Field(gt=0), Role.FIXED] = 1.0
    """Its share of the examples of each batch is its weight over the sum of the weights."""


class MixableSpec(BaseDataSpec):
    """For kinds of data that can be blended from several sources."""

    mix: Annotated[dict[str, MixPart] | None, Field(min_length=1)] = None
    """In place of `path`: sources by name, as in `{web: {path: web/, weight: 3}, ...}`."""

    @model_validator(mode="after")
    def _one_way_to_name_data(self) -> Self:
        if self.mix and self.path is not None:
            raise ValueError("data.mix takes the place of data.path. Give one of the two.")
        return self

    @property
    def parts(self) -> dict[str, MixPart]:
        """The sources by the config key of their path, in the order of their names."""
        if self.mix:
            return {f"data.mix.{name}.path": self.mix[name] for name in sorted(self.mix)}
        return {} if self.path is None else {"data.path": MixPart(path=self.path)}


def training_paths(spec: Spec) -> list[str]:
    """The files, folders or patterns that a `data` node trains on."""
    if isinstance(spec, MixableSpec):
        return [part.path for part in spec.parts.values()]
    return [path] if (path := getattr(spec, "path", None)) else []


def names_examples(key: str) -> bool:
    """Whether a dotted key's value may be a path to training or held-out examples."""
    in_mix = key.startswith("data.mix.") and key.endswith(".path")
    return in_mix or key in ("data.path", "data.valid", "data.test")
